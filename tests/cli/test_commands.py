"""`kilnjit doctor` and `kilnjit cache`, as real processes."""

import json
import os
import pty
import subprocess
import sys

import pytest

import kilnjit as kj
from tests.helpers import NO_GPU, Spy, cli, environment, files_under, finish, script, start, write


def test_doctor_says_what_it_chose_and_why(tmp_path, cache):
    nvcc = json.loads(cli("doctor", "--json"))["nvcc"]["detail"].split(" at ")[1].split(",")[0]
    wrapper = script(tmp_path / "my-nvcc", f'exec {nvcc} "$@"')
    found = json.loads(cli("doctor", "--json", env={"CUDACXX": wrapper, "CXX": "g++", **NO_GPU}))
    assert f"{wrapper}, from CUDACXX" in found["nvcc"]["detail"] and "from CXX" in found["c++"]["detail"]
    assert found["toolkits"]["detail"].startswith(f"in order of preference: {wrapper} (CUDACXX), ")
    assert (found["gpu"]["status"], found["target"]["status"]) == ("missing", "missing")
    assert "KILNJIT_ARCH" in found["target"]["detail"] and str(cache) in found["cache"]["detail"]


def test_doctor_fails_on_a_bad_setting_or_no_compiler(cache, tmp_path):
    assert "CUDA_HOME is /nowhere, which does not exist" in cli("doctor", env={"CUDA_HOME": "/nowhere"}, status=1)
    assert "Install g++" in cli("doctor", env={"PATH": tmp_path}, status=1)


def test_wrong_usage_exits_with_2():
    assert "No such command" in cli("banana", status=2)
    assert "must be a size" in cli("cache", "prune", "--size", "big", status=2)


def test_why_and_the_log_name_the_cause_of_each_rebuild(project, cache, tmp_path):
    path = write(project, {"a.cpp": '#include "k.h"\nint f() { return K; }', "inc/k.h": "#define K 1"})
    other = script(tmp_path / "other", 'exec g++ "$@"')
    steps = [
        ({}, [], "it is not in the cache"),
        ({"inc/k.h": "#define K 2"}, [], f"{project}/inc/k.h changed"),
        ({"k.h": "#define K 3"}, [], f"{project}/k.h appeared"),
        ({}, ["-O1"], "flags changed: now -O1"),
        ({"a.cpp": path.read_text() + "\n"}, ["-O1"], f"source {path} changed"),
        ({}, ["-O1", other], "compiler changed: now gcc"),
    ]
    code = "kj.load(sys.argv[1], include_dirs=sys.argv[2], flags=sys.argv[3:4], compiler=(sys.argv[4:] or ['auto'])[0]).f()"
    for files, arguments, cause in steps:
        files and write(project, files)
        assert cause in finish(start(code, path, project / "inc", *arguments, env={"KILNJIT_LOG": "info"}))[1]
        assert cause in json.loads(cli("cache", "why", path, "--json"))[0]["reason"]
    write(project, {"k.h": "#define K 4"})
    assert f"since then: {project}/k.h changed" in cli("cache", "why", "--limit", "1")


def test_debug_logging_adds_commands(cache):
    code = "kj.inline('void f() {}').f()"
    assert "-shared" in finish(start(code, env={"KILNJIT_LOG": "debug"}))[1]


def test_list_verify_prune_and_clear(cache):
    assert json.loads(cli("cache", "list", "--json")) == [] and not cache.exists()
    paths = [kj.inline("void f() {}", name=name).f.compile().path for name in ("old", "new")]
    assert [entry["label"] for entry in json.loads(cli("cache", "list", "--json"))] == ["new.cpp", "old.cpp"]
    assert "old.cpp" not in cli("cache", "list", "new.cpp") and "2 entries, 0 damaged" in cli("cache", "verify")
    paths[0].write_bytes(b"x" * paths[0].stat().st_size)
    assert f"{paths[0].parent}: binary.so fails its checksum" in cli("cache", "verify", status=1)
    size = sum(path.stat().st_size for path in files_under(cache))
    assert json.loads(cli("cache", "prune", "--size", size - 1000, "--json"))["entries"] == 1
    assert [path.exists() for path in paths] == [False, True]

    mine = dict.fromkeys(("notes.txt", "notes/mine", "entries/mine/data", "locks/mine", "staging/mine/data"), "keep")
    write(cache, mine)
    cli("cache", "clear")
    assert files_under(cache) == sorted(cache / name for name in mine)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_build_shows_progress_only_on_a_terminal(tmp_path, cache, terminal):
    reader, writer = pty.openpty() if terminal else os.pipe()
    env = environment({"CXX": Spy(tmp_path / "spy", before="sleep 3").path, "TERM": "xterm"})
    code = "import kilnjit; kilnjit.inline('void f() {}', name='slow').f()"
    subprocess.run([sys.executable, "-c", code], env=env, stderr=writer, check=True)
    os.write(writer, b"end")
    shown = os.read(reader, 1 << 16)
    os.close(reader)
    os.close(writer)
    assert b"building slow.cpp" in shown if terminal else shown == b"end"


@pytest.mark.parametrize("command", ["prebuild", "check", "replay", "inspect"])
def test_a_command_that_fails_still_prints_json(command, tmp_path):
    arguments = [sys.executable, "-m", "kilnjit", command, tmp_path / "missing.cpp", "--json"]
    finished = subprocess.run(arguments, capture_output=True, text=True)
    assert finished.returncode != 0
    printed = json.loads(finished.stdout)
    assert printed["ok"] is False
    assert "missing.cpp" in printed["message"]
