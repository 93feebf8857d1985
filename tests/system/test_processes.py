"""Threads, forks, signals and exit cause no hang, crash or orphan."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest

import kilnjit as kj
from kilnjit._cpp import diagnostics
from tests.helpers import finish, is_running, run, start, wait_for, write


@pytest.mark.parametrize("module", ["kilnjit._cpp.glue", "kilnjit._devices.host.platform"])
def test_a_child_that_is_forked_while_a_thread_makes_its_first_call_can_call_too(cache, module):
    code = f"""
        import faulthandler, threading
        reached, forked, parent = threading.Event(), threading.Event(), os.getpid()

        class Slow:  # It holds the thread up in the middle of one of kilnjit's imports, until the fork.
            def find_spec(self, name, path, target=None):
                spec = sys.meta_path[1:] and next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path[1:])), None)
                if name == "{module}" and os.getpid() == parent:
                    execute = spec.loader.exec_module
                    spec.loader.exec_module = lambda module: (reached.set(), forked.wait(), execute(module))
                return spec

        sys.meta_path.insert(0, Slow())
        lib = kj.inline("int f() {{ return 1; }}")
        thread = threading.Thread(target=lib.f)
        thread.start()
        assert reached.wait(60)
        if (child := os.fork()) == 0:
            faulthandler.dump_traceback_later(60, exit=True)
            os._exit(lib.f() - 1)
        forked.set()
        print(os.waitpid(child, 0)[1])
    """
    assert run(code) == "0"


def test_a_fork_does_not_deadlock_with_a_thread_that_imports_under_loggings_lock(project, cache):
    code = f"""
        import faulthandler, logging, threading
        faulthandler.dump_traceback_later(60, exit=True)
        kj.inline("int f() {{ return 1; }}").f()
        # basicConfig holds logging's lock while it imports the codec, and logging's fork hook waits for that lock.
        threading.Thread(target=lambda: logging.basicConfig(filename="{project}/log", encoding="cp1252")).start()
        if (child := os.fork()) == 0:
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert run(code) == "0"


@pytest.mark.parametrize(
    "when",
    ["threading.Thread(target=lambda: (threading.main_thread().join(), work())).start()", "atexit.register(work)"],
)
def test_a_build_of_several_files_works_after_the_main_thread_has_ended(project, cache, when):
    write(project, {"a.cpp": "int g(); int f() { return g(); }", "b.cpp": "int g() { return 5; }"})
    code = f"""
        import atexit, threading
        def work():
            kj.precompile([kj.inline("template <int N> int f() {{ return N; }}").f[n] for n in range(3)], jobs=2)
            print(kj.load(["a.cpp", "b.cpp"]).f())
        {when}
    """
    assert run(code, cwd=project) == "5"


def test_daemon_threads_that_are_in_calls_do_not_crash_the_exit():
    code = """
        import threading, time
        nap = kj.inline("#include <unistd.h>\\nvoid nap(const char* text) { usleep(200); }").nap
        def work():
            while True:
                nap(bytearray(8))
        nap("")
        for _ in range(8):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.05)
        print("done")
    """
    assert [run(code) for _ in range(5)] == ["done"] * 5


def test_errors_are_not_lost_while_sigchld_is_ignored(cache):
    code = """
        import signal
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        for lib in (kj.inline("int f() { return nope; }").f, kj.inline("__global__ void k() { nope; }", "cuda", arch=90).kernel()):
            try:
                lib.compile()
            except kj.CompileError as error:
                print("nope" in str(error))
    """
    assert run(code).split() == ["True", "True"]


def working_under(folder):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if (process / "cwd").readlink().is_relative_to(folder):
                found.append(int(process.name))
        except OSError:
            continue
    return found


@pytest.mark.parametrize("lang", ["c++", "cuda"])
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_compiler_outlives_a_program_that_is_killed(project, tmp_path, cache, how, lang):
    os.mkfifo(project / "slow.h")
    (tmp_path / "scratch").mkdir()
    code = f"""
        lib = kj.inline('#include "slow.h"\\n', "{lang}", include_dirs=sys.argv[1], arch=90)
        (lib.kernel("f") if "{lang}" == "cuda" else lib.f).compile()
    """
    program = start(code, project, env={"TMPDIR": tmp_path / "scratch"})
    with open(project / "slow.h", "w"):  # This returns once the compiler has opened it, and then keeps it waiting.
        compilers = working_under(tmp_path / "scratch")
        assert compilers
        program.send_signal(how)
        finish(program, -how)
        wait_for(lambda: not any(map(is_running, compilers)), 10)


def test_a_compiler_that_a_signal_without_a_name_killed_is_reported():
    number = signal.SIGRTMIN + 2
    assert f"g++ was killed by signal {number} while" in str(diagnostics.failure(["g++"], -number, "", "add.cpp"))


def test_threads_can_check_the_same_headers_at_once(project, cache):
    write(project, {f"{index}.h": "" for index in range(300)})
    includes = "".join(f'#include "{index}.h"\n' for index in range(300))
    source = write(project, {"k.cpp": includes + "template <int N> int f() { return N; }"})
    interval = sys.getswitchinterval()
    time.sleep(2.1)  # Until their stamps are trusted.
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(10):
            variants = [*map(kj.load(source).f.__getitem__, range(8))]
            kj.precompile(variants, jobs=4)
            assert [variant() for variant in variants] == [*range(8)]
    finally:
        sys.setswitchinterval(interval)


def test_nvcc_takes_a_host_compiler_of_two_words_with_nowhere_to_run_a_script(tmp_path, cache, in_mounts):
    (tmp_path / "noexec").mkdir()
    prefix = in_mounts(f"mount -t tmpfs -o noexec none {tmp_path}/noexec")
    code = "print(kj.inline('int f() { return 2; }', 'cuda', arch=90).f())"
    env = {"TMPDIR": tmp_path / "noexec", "CXX": "env g++", "PYTHONWARNINGS": "error"}
    assert run(code, prefix=prefix, env=env) == "2"
