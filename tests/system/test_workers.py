"""Workers answer, are reused, and end when they should."""

import os
import sys

import pytest

from kilnjit._system import workers
from tests.helpers import wait_for

ECHO = """
import sys
for line in sys.stdin.buffer:
    if line == b"exit\\n":
        sys.exit("as asked")
    sys.stdout.buffer.write(len(line).to_bytes(8) + line)
    sys.stdout.flush()
"""


@pytest.fixture
def launch():
    def launch():
        worker = workers.WorkerProcess()
        worker.launch([sys.executable, "-S", "-c", ECHO], "/", os.environ)
        return worker

    yield launch
    workers.end_all()


def ask(worker, line):
    worker.send(line)
    return worker.receive(lambda: None)


def test_a_reply_that_is_larger_than_a_pipe_arrives_whole(launch):
    line = b"x" * (1 << 20) + b"\n"
    assert ask(launch(), line) == line


def test_a_worker_that_dies_gives_its_status_and_what_it_printed(launch):
    worker = launch()
    with pytest.raises(workers.Crashed, match="status 1"):
        ask(worker, b"exit\n")
    assert worker.printed_since(0) == "as asked\n"


def test_a_pool_keeps_only_its_newest_workers(launch):
    pool = workers.Pool(max_idle=1)
    with pool.using(launch()) as newest, pool.using(launch()) as oldest:
        pass
    assert not oldest.is_running
    assert pool.take(lambda worker: False) is None
    assert pool.take(lambda worker: True) is newest


def test_a_worker_is_ended_after_its_idle_time_or_an_error(launch):
    pool = workers.Pool(max_idle=2)
    with pool.using(launch(), idle_seconds=0.01) as idle:
        pass
    wait_for(lambda: not idle.is_running)
    with pytest.raises(KeyError), pool.using(launch()) as interrupted:
        raise KeyError
    assert not interrupted.is_running


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_leaves_its_parents_workers_alone(launch):
    pool = workers.Pool(max_idle=1)
    with pool.using(launch()) as worker:
        pass
    if (child := os.fork()) == 0:
        workers.end_all()
        os._exit(pool.take(lambda worker: True) is not None)
    assert os.waitpid(child, 0)[1] == 0
    assert ask(worker, b"still here\n") == b"still here\n"
