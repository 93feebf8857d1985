"""The remote cache: an S3 server on loopback, and a shared folder."""

import contextlib
import re
import socket
import urllib.parse

import pytest

from tests.helpers import Spy, files_under, finish, start, write

pytestmark = pytest.mark.slow

USE = """
    print(kj.load("ops.cpp").f(), kj.inline("#include <cstdio>\\n#include <vector>\\n__global__ void k() {}", "cuda", arch=80).kernel().compile().cached if sys.argv[1:] else "")
"""
SECRET = "a-dummy-secret"


@pytest.fixture
def machine(project, tmp_path):
    """Runs the program with an empty cache. Gives what it printed, its warnings, and how many sources it compiled."""
    write(project, {"ops.cpp": '#include "base.h"\nint f() { return BASE; }', "base.h": "#define BASE 1"})
    spy, caches = Spy(tmp_path / "spy"), (tmp_path / f"cache{number}" for number in range(100))

    def use(*args, **env):
        said, errors = finish(
            start(USE, *args, cwd=project, env={"CXX": spy.path, "KILNJIT_CACHE_DIR": next(caches), **env})
        )
        assert SECRET not in errors
        return said, [line for line in errors.splitlines() if "RuntimeWarning: kilnjit" in line], spy.compiles()

    return use


def s3_at(port):
    return {
        "KILNJIT_REMOTE": "s3://kernels/team",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "FSSPEC_S3_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "KILNJIT_LOG": "debug",
    }


@pytest.fixture
def s3():
    import http.client

    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    connection = http.client.HTTPConnection(*server.get_host_and_port())
    connection.request("PUT", "/kernels")
    assert connection.getresponse().status == 200
    yield s3_at(server.get_host_and_port()[1])
    server.stop()


def test_a_second_machine_compiles_nothing_through_s3(machine, s3, project, tmp_path):
    said, warnings, compiles = machine("kernel", **s3)
    assert (said, warnings) == ("1 False", []) and compiles
    record = tmp_path / "run.jsonl"
    assert machine("kernel", **s3, KILNJIT_COMPILE="forbid", KILNJIT_RECORD=record) == ("1 True", [], 0)  # nvcc's, too.
    assert SECRET not in record.read_text()
    write(project, {"base.h": "#define BASE 2"})
    assert [machine(**s3, KILNJIT_REMOTE_READONLY=1), machine(**s3), machine(**s3)] == [
        ("2", [], 1),
        ("2", [], 1),
        ("2", [], 0),
    ]


@pytest.mark.parametrize("listening", [True, False])
def test_a_silent_or_dead_remote_costs_one_warning(machine, listening):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen(16)
        said, warnings, _ = machine("kernel", **s3_at(server.getsockname()[1]), KILNJIT_REMOTE_TIMEOUT=6)
        assert said == "1 False" and len(warnings) == 1 and "cannot be read" in warnings[0]
        if listening:
            server.setblocking(False)
            requests = []
            with contextlib.suppress(BlockingIOError):
                while True:
                    requests.append(server.accept()[0].recv(1000).partition(b"\r")[0])
            assert len([request for request in requests if request]) == 1, requests


def test_damaged_unsigned_and_altered_entries_are_refused(machine, tmp_path):
    plain = {"KILNJIT_REMOTE": tmp_path / "shared"}
    signed = plain | {"KILNJIT_REMOTE_KEY": SECRET}

    def refusal(env):
        said, warnings, compiles = machine(**env, KILNJIT_REMOTE_READONLY=1)
        assert (said, len(warnings), compiles) == ("1", 1, 1)
        return warnings[0]

    assert [machine(**plain), machine(**plain)] == [("1", [], 1), ("1", [], 0)]
    assert "not signed" in refusal(signed)
    machine(**signed)  # Its own build replaces the unsigned one.
    assert [machine(**signed), machine(**plain)] == [("1", [], 0)] * 2
    assert "not signed" in refusal(signed | {"KILNJIT_REMOTE_KEY": "another"})
    (entry,) = files_under(tmp_path / "shared")
    assert SECRET.encode() not in entry.read_bytes()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert "fails its checksum" in refusal(plain) and "fails its checksum" in refusal(signed)


def test_a_password_in_the_url_is_not_repeated(machine):
    _, (warning,), _ = machine(KILNJIT_REMOTE=f"nosuchscheme://user:{SECRET}@127.0.0.1/x?sig={SECRET}")
    assert "nosuchscheme://127.0.0.1/x" in warning


def test_a_miss_asks_about_its_own_key_alone(machine, s3, caplog):
    with caplog.at_level("INFO", "werkzeug"):
        machine(**s3, KILNJIT_REMOTE_READONLY="1")
    (request,) = [record.getMessage() for record in caplog.records if record.name == "werkzeug"]
    assert re.search(r"prefix=team/[0-9a-f]{8}-[0-9a-f]{32}/", urllib.parse.unquote(request))
