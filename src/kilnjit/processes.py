"""The one place that starts processes. It takes argument lists, and never uses a shell."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from kilnjit import log
from kilnjit.errors import InterruptedBuildError, ToolchainError
from kilnjit.settings import Settings

POLL_SECONDS = 0.05

T = TypeVar("T")
R = TypeVar("R")

# Ctrl-C reaches only the main thread. These tell the threads that work for it to stop.
_cancellations: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("cancel", default=())
_running: set[subprocess.Popen[bytes]] = set()
os.register_at_fork(after_in_child=_running.clear)


class Finished(NamedTuple):
    status: int
    output: str
    errors: str


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def check(self, command: Sequence[str]) -> None:
        check_cancelled()
        if time.monotonic() > self._end:
            raise InterruptedBuildError(
                f"{os.path.basename(command[0])} timed out after {self._seconds:g} s and was stopped. "
                "Raise timeout= if the build needs longer.",
                command=command,
            )


def check_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise InterruptedBuildError("the build was cancelled.")


def announce(command: Sequence[str], settings: Settings) -> None:
    (log.say if settings.print_commands else log.debug)(shlex.join(command))


def start(command: Sequence[str], cwd: str, env: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    """Start a process in a group of its own, so that `stop` reaches all that it starts."""
    try:
        process: subprocess.Popen[bytes] = subprocess.Popen(command, cwd=cwd, env=env, process_group=0, **streams)
    except OSError as error:
        raise ToolchainError(f"{command[0]} cannot be run: {error}.") from None
    _running.add(process)
    return process


def stop(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:  # Until it is reaped, its id cannot have gone to another group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    _running.discard(process)


@atexit.register
def _stop_all() -> None:
    for process in list(_running):
        stop(process)


def run(
    command: Sequence[str], settings: Settings, cwd: str = "/", env: Mapping[str, str | None] | None = None
) -> Finished:
    """`env` changes the environment. None removes a variable."""
    announce(command, settings)
    deadline = Deadline(settings.timeout)
    # Files, not pipes: a daemon that a compiler wrapper leaves behind would hold a pipe open.
    with open(os.memfd_create("output"), "rb") as output, open(os.memfd_create("errors"), "rb") as errors:
        changed = {**settings.env, "LC_ALL": "C", **(env or {})}  # kilnjit reads the messages.
        environment = {name: value for name, value in changed.items() if value is not None}
        process = start(command, cwd, environment, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        try:
            _wait(process, lambda: deadline.check(command))
        finally:
            stop(process)
        output.seek(0)
        errors.seek(0)
        return Finished(process.returncode, os.fsdecode(output.read()), os.fsdecode(errors.read()))


def _wait(process: subprocess.Popen[bytes], check: Callable[[], None]) -> None:
    """As Popen.wait with a timeout, but wakes at once where the kernel has pidfds."""
    try:
        handle = os.pidfd_open(process.pid)
    except (OSError, AttributeError):
        while process.poll() is None:
            check()
            time.sleep(0.002)
        return
    try:
        wait_readable(handle, check)
    finally:
        os.close(handle)
    process.wait()


def wait_readable(descriptor: int, check: Callable[[], None]) -> None:
    import select

    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    while not poller.poll(POLL_SECONDS * 1000):
        check()


def in_parallel(work: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """Map over threads. The first failure, or Ctrl-C, stops the processes of all the others."""
    from concurrent.futures import ThreadPoolExecutor, as_completed

    cancel = threading.Event()
    token = _cancellations.set((*_cancellations.get(), cancel))
    try:
        with ThreadPoolExecutor(jobs, thread_name_prefix="kilnjit") as pool:
            try:
                futures = [pool.submit(contextvars.copy_context().run, work, item) for item in items]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                cancel.set()
                pool.shutdown(cancel_futures=True)
                raise
    finally:
        _cancellations.reset(token)
    return [future.result() for future in futures]
