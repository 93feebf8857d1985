"""A kernel is compiled when it is first used, once, and for the devices that are there."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.helpers import is_running, wait_for, write
from tests.packages.programs import FORBID, SM_90, SOURCES, TWO_TARGETS, command_for, execute, hiding, toolkit

ONE = "fill of small.cu for sm_90"


def test_only_the_used_kernel_is_compiled_and_one_line_says_so(build, runtime, cache):
    run = runtime.run(build("small.cu"), "one", "one")
    assert run.errors == f"kilnjit: compiling {ONE}\n"
    assert all(list(use.kernels) == [use.symbol] for use in run.uses)

    assert runtime.run(build("small.cu"), "one", env=FORBID).errors == ""


def test_a_library_holds_no_device_code_and_loads_without_kilnjit(build, logged, tmp_path):
    library = build("small.cu").path
    assert b".nv_fatbin" not in library.read_bytes()
    run = logged.python("import ctypes, sys; ctypes.CDLL(sys.argv[1])", library, env=hiding(tmp_path, "kilnjit"))
    assert run.errors == ""


def test_processes_share_one_compile(build, logged, cache):
    processes = [logged.start(command_for(build("small.cu").path, "one")) for _ in range(3)]
    runs = [process.finish() for process in processes]
    assert [line for run in runs for line in run.compiled] == [ONE]
    assert [len(run.launches) for run in runs] == [1, 1, 1]


def test_threads_share_each_compile_while_the_gil_is_held(build, runtime, cache):
    run = runtime.start(command_for(build("kernels.cu").path, "threads", flags=["--hold-gil"])).finish()
    assert sorted(line.split(" of ")[0] for line in run.compiled) == ["plain", "scaled"]
    if runtime.stand_in:
        assert len(run.launches) == 4
        assert len({use.module for use in run.launches}) == 2


@pytest.mark.parametrize("case", ["scaled_float", "file_local", "anonymous", "unmangled", "lambdas"])
def test_a_kernel_is_compiled_alone_to_the_ordinary_builds_code(build, logged, case):
    run = logged.run(build("kernels.cu"), case)
    ordinary = logged.run(build("kernels.cu", kernels=None), case)
    assert [use.code for use in run.launches] == [use.code for use in ordinary.launches] != []
    assert not any("unused" in symbol for use in run.uses for symbol in use.kernels)


@pytest.mark.parametrize("case", ["looks_up", "prints", "asserts", "sums"])
def test_local_tables_strings_and_the_math_library_do_not_need_the_whole_source(build, logged, case):
    """An instruction finds such a constant's address in a table of its module, so the operands may differ."""
    (use,) = logged.run(build("kernels.cu"), case).launches
    (ordinary,) = logged.run(build("kernels.cu", kernels=None), case).launches
    assert use.operations == ordinary.operations
    assert list(use.kernels) == [use.symbol]


@pytest.mark.gpu
def test_every_kind_of_kernel_gives_its_result(build, real, cache):
    cases = "scaled_float file_local anonymous unmangled lambdas sums looks_up prints asserts".split()
    run = real.run(build("kernels.cu"), *cases)
    assert "the kernel says 12" in run.out
    assert not any(line.startswith("all ") for line in run.compiled)


@pytest.mark.parametrize("cases", [["captured"], ["scaled_int", "captured"]], ids=["first", "after-another"])
def test_a_first_launch_can_be_captured_in_a_graph(build, runtime, cases):
    run = runtime.run(build("kernels.cu"), *cases)
    assert not runtime.stand_in or "plain" in run.launches[-1].symbol


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--default-stream=per-thread", "-lineinfo", "-G", "--use_fast_math", "-w"])
def test_a_kernel_is_compiled_with_its_librarys_flags(build, runtime, cache, flag):
    flags = (*SM_90, flag)
    run = runtime.run(build("kernels.cu", flags=flags), "scaled_float", "sums")
    assert [line.split(" of ")[0] for line in run.compiled] == ["scaled", "sums"]
    if runtime.stand_in:
        ordinary = runtime.run(build("kernels.cu", flags=flags, kernels=None), "scaled_float", "sums")
        for uses in zip(run.launches, ordinary.launches, strict=True):
            ours, theirs = (use.operations for use in uses)
            if flag == "-G":  # Nothing is optimised, so the gate around the body leaves a few more jumps.
                assert len(ours) >= len(theirs)
            else:
                assert ours == theirs
            assert [use.call.endswith("_ptsz") for use in uses] == ["per-thread" in flag] * 2


@pytest.mark.slow
def test_a_cpp14_source_is_compiled_whole_at_its_first_use(build, runtime, cache):
    run = runtime.run(build("small.cu", flags=(*SM_90, "-std=c++14")), "one", "two")
    assert run.compiled == ["all the kernels of small.cu for sm_90"]


@pytest.mark.parametrize(
    ("devices", "targets"),
    [("90", ["sm_90"]), ("86", ["sm_80"]), ("90,80", ["sm_90", "sm_80"])],
)
def test_a_kernel_is_compiled_for_the_listed_targets_that_the_devices_run(build, logged, cache, devices, targets):
    library = build("small.cu", flags=TWO_TARGETS)
    run = logged.run(library, "every_device", devices=devices)
    assert run.compiled == [f"fill of small.cu for {' and '.join(sorted(targets))}"]
    assert [use.target for use in run.launches] == targets


def test_a_device_that_the_library_does_not_list_is_named(build, logged):
    run = logged.run(build("small.cu", flags=TWO_TARGETS), "one", devices="120", may_fail=True)
    assert "small.cu was built for sm_80, sm_90, and cannot run on sm_120" in run.errors
    assert (run.failed, run.uses) == (["one"], [])


@pytest.mark.slow
def test_ptx_serves_a_later_device(build, runtime):
    run = runtime.run(build("small.cu", flags=("-gencode=arch=compute_80,code=compute_80",)), "one", "two")
    assert all((use.target, list(use.kernels)) == ("compute_80", [use.symbol]) for use in run.uses)


@pytest.mark.parametrize(("device", "target"), [("86", "sm_80"), ("89", "sm_80"), ("90", "compute_86")])
def test_older_machine_code_comes_before_newer_ptx(build, logged, device, target):
    flags = ("-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_86,code=compute_86")
    (use,) = logged.run(build("small.cu", flags=flags), "one", devices=device).launches
    assert use.target == target


def test_without_a_device_the_runtime_gives_its_own_error(build, logged, cache):
    run = logged.run(build("small.cu"), "one", devices="", may_fail=True)
    assert run.errors == "one: cudaGetLastError() gave 100\n"  # cudaErrorNoDevice


def test_a_program_that_is_not_python_finds_kilnjit_on_path(build, runtime, tmp_path):
    """It links the static runtime, as nvcc does by default."""
    main = write(tmp_path, {"main.cpp": 'extern "C" int run_two(); int main() { return run_two(); }'})
    folder = runtime.stand_in.parent if runtime.stand_in else toolkit().cudart.parent
    libraries = [folder / "libcudart_static.a", "-ldl", "-lrt", "-pthread"]
    execute("g++", main, *build("small.cu").objects, *libraries, "-o", tmp_path / "main")
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "LD_PRELOAD": None}
    run = runtime.start([tmp_path / "main"], env=env).finish()
    assert not runtime.stand_in or len(run.launches) == 1


def test_a_kernel_that_does_not_compile_raises_an_error_with_its_line(build, runtime):
    lines = (SOURCES / "troubles.cu").read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if "static_assert" in text)
    run = runtime.run(build("troubles.cu"), "refused", "allowed", may_fail=True)
    assert run.failed == ["refused"]
    assert "refused threw: kilnjit has no code for picky" in run.errors
    assert re.search(rf"troubles\.cu[:(]{line}\b", run.errors), run.errors
    assert "two is not allowed" in run.errors


def started_by(leader):
    """Return the name and the parent of each process in a session, or below one that is, by its id."""
    found = {}
    everything = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            head, _, tail = path.read_text().rpartition(")")
            _, parent, _, session = tail.split()[:4]
            everything[int(path.parent.name)] = head.partition("(")[2], int(parent), int(session)
    while new := {
        pid: (name, parent)
        for pid, (name, parent, session) in everything.items()
        if pid not in found and (session == leader or parent in found)
    }:
        found |= new
    return found


@pytest.fixture
def paused(build, logged, cache):
    """Start a program that uses a kernel twice, and pause its first compile. Give it, its server's id and cicc's."""
    running = logged.start(command_for(build("troubles.cu").path, "laborious", "laborious"))
    processes = {}

    def compilers():
        processes.update(started_by(running.process.pid))
        return [pid for pid, (name, _) in processes.items() if name == "cicc"]

    wait_for(compilers)
    compiler = server = compilers()[0]
    os.kill(compiler, signal.SIGSTOP)
    while processes[server][1] in processes:
        server = processes[server][1]
    yield running, server, compiler
    for pid in filter(is_running, (running.process.pid, server, compiler)):
        os.kill(pid, signal.SIGKILL)


def test_a_killed_compiler_raises_an_error_and_the_next_launch_works(paused):
    running, _, compiler = paused
    os.kill(compiler, signal.SIGKILL)
    run = running.finish(may_fail=True)
    assert run.failed == ["laborious"]
    assert "killed" in run.errors
    assert len(run.launches) == 1


def test_a_killed_server_raises_an_error_and_the_next_launch_works(paused):
    running, server, compiler = paused
    os.kill(server, signal.SIGKILL)
    wait_for(lambda: not is_running(compiler))
    run = running.finish(may_fail=True)
    assert run.failed == ["laborious"]
    assert "kilnjit was killed while it compiled" in run.errors
    assert len(run.launches) == 1


def test_a_killed_program_leaves_no_compiler_and_the_next_one_works(paused, build, logged):
    running, server, compiler = paused
    running.process.kill()
    wait_for(lambda: not is_running(compiler) and not is_running(server))
    running.process.communicate()
    assert logged.run(build("troubles.cu"), "laborious").compiled == ["laborious of troubles.cu for sm_90"]


def test_a_program_keeps_its_own_descriptors(build, logged, tmp_path):
    program = """
import ctypes, os, sys
library, libc = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
os.close(1)
assert library.run_one() == 0
assert libc.write(1, b"stray", 5) == -1
os.open(os.devnull, os.O_WRONLY)
os.closerange(3, 64)
kept = open(sys.argv[2], "w")
assert library.run_two() == 0
kept.write("mine")
kept.close()
"""
    logged.python(program, build("small.cu").path, tmp_path / "file")
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize("case", ["BY_ATTRIBUTE", "BY_TYPE", "BY_TEMPLATE", "STATIC_IN_ASSEMBLY"])
def test_dynamic_shared_memory_keeps_the_alignment_that_another_kernel_asks_for(build, logged, case):
    flags = (*SM_90, f"-D{case}")
    (use,) = logged.run(build("aligned.cu", flags=flags), "mixed").launches
    (ordinary,) = logged.run(build("aligned.cu", flags=flags, kernels=None), "mixed").launches
    assert use.code == ordinary.code


def test_dynamic_shared_memory_of_plain_numbers_does_not_need_the_whole_source(build, logged):
    (use,) = logged.run(build("aligned.cu"), "mixed").launches
    (ordinary,) = logged.run(build("aligned.cu", kernels=None), "mixed").launches
    assert use.code == ordinary.code
    assert list(use.kernels) == [use.symbol]
