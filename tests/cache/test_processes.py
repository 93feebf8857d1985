"""Many processes, killed ones, stopped ones, and Ctrl-C."""

import os
import signal
import time
from pathlib import Path

import pytest

import kilnjit as kj
from kilnjit._build import job_limit
from kilnjit._system import settings
from tests.helpers import Spy, files_under, finish, is_running, run, start, wait_for, write

CALL = "print(kj.inline('int f() { return 42; }').f())"
# Long enough for any machine, and more than NVRTC's front end will do in a minute.
ENDLESS_KERNEL = """
    template <int N, long M> struct Slow { static const long value = Slow<N - 1, 2 * M>::value + Slow<N - 1, 2 * M + 1>::value; };
    template <long M> struct Slow<0, M> { static const long value = M; };
    __global__ void k(long* x) { *x = Slow<24, 1>::value; }
"""


@pytest.fixture
def temp(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temp"))
    return tmp_path / "temp"


@pytest.fixture
def hanging(tmp_path, cache, temp, monkeypatch):
    """The first compile hangs in a grandchild, whose process id this waits for and returns.

    If the variable HANG_UNDER names a program, the grandchild is started through that program.
    """
    mark = tmp_path / "hanging"
    hang = f"$HANG_UNDER sleep 120 & echo $! > {mark}/next; mv {mark}/next {mark}/pid; wait"
    spy = Spy(tmp_path / "spy", before=f"if mkdir {mark}; then {hang}; fi")
    monkeypatch.setenv("CXX", str(spy.path))

    def pid():
        wait_for((mark / "pid").exists)
        return int((mark / "pid").read_text())

    yield pid
    if (mark / "pid").exists() and is_running(pid()):
        os.killpg(os.getpgid(pid()), signal.SIGKILL)


def test_16_cold_processes_compile_once_and_leave_nothing(spy, cache, temp):
    processes = [start("sys.stdin.read()\n" + CALL, stdin=-1) for _ in range(16)]
    for process in processes:
        process.stdin.close()
        process.stdin = None
    assert [finish(process) for process in processes] == [("42", "")] * 16
    assert spy.compiles() == 1
    assert not [*temp.iterdir(), *(cache / "locks").iterdir(), *(cache / "staging").iterdir()]


def test_processes_build_one_kernel_once(cache, temp):
    code = "print(kj.inline('__global__ void k() {}', 'cuda', arch=90).kernel().compile().cached)"
    assert sorted(finish(process)[0] for process in [start(code) for _ in range(4)]) == [
        "False",
        "True",
        "True",
        "True",
    ]
    assert not list(temp.iterdir())


def test_a_waiter_takes_over_from_a_killed_builder_whose_compiler_lives(hanging, temp, monkeypatch):
    # The launcher ends its process group soon after the builder dies, so the survivor needs a group of its own.
    monkeypatch.setenv("HANG_UNDER", "setsid")
    builder = start(CALL)
    orphan = hanging()
    (launcher,) = children(builder.pid)
    waiter = start(CALL, env={"KILNJIT_LOG": "info"})
    assert f"waiting for process {builder.pid}" in waiter.stderr.readline()
    builder.kill()
    builder.wait()
    out, err = finish(waiter)
    assert out == "42"
    assert "stuck" not in err
    wait_for(lambda: not is_running(launcher), 10)
    assert is_running(orphan)
    run("kj.inline('void g() {}').g()")
    assert not list(temp.iterdir())  # The next build swept up.


def test_a_waiter_names_a_stopped_builder_and_then_builds_for_itself(hanging):
    builder = start(CALL)
    compiler = hanging()
    builder.send_signal(signal.SIGSTOP)
    try:
        out, err = finish(start(CALL))
    finally:
        os.kill(compiler, signal.SIGKILL)
        builder.send_signal(signal.SIGCONT)
    assert out == "42" and f"waiting for process {builder.pid} on {os.uname().nodename}" in err
    assert finish(builder)[0] == "42"  # It loses the race to publish, and is none the worse.


@pytest.mark.parametrize("files", [1, 2])
def test_ctrl_c_ends_the_compilers_whole_tree(hanging, project, cache, temp, files):
    paths = [write(project, {f"{index}.cpp": f"void f{index}() {{}}"}) for index in range(files)]
    process = start("import signal; signal.signal(2, signal.default_int_handler); kj.load(sys.argv[1:]).f0()", *paths)
    compiler = hanging()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, -signal.SIGINT)[1]
    wait_for(lambda: not is_running(compiler), 10)
    assert not [*temp.iterdir(), *(cache / "locks").iterdir()]


def test_a_timeout_ends_the_compilers_whole_tree(hanging):
    with pytest.raises(kj.CompileError, match=r"timed out after 1 s"):
        kj.inline("void f() {}", timeout=1).f()
    wait_for(lambda: not is_running(hanging()), 10)


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


@pytest.mark.parametrize("how", ["timeout", "ctrl-c", "kill"])
def test_nvrtc_is_stopped_too(cache, temp, how):
    code = """
        import signal; signal.signal(2, signal.default_int_handler)
        kj.inline("__global__ void k() {}", "cuda", arch=90).kernel().compile()
        print("ready", flush=True)
        kj.inline(sys.argv[1], "cuda", arch=90, timeout=float(sys.argv[2])).kernel().compile()
    """
    process = start(code, ENDLESS_KERNEL, 1 if how == "timeout" else 100)
    assert process.stdout.readline() == "ready\n"
    (worker,) = children(process.pid)
    time.sleep(0.3)
    status = {"timeout": 1, "ctrl-c": -signal.SIGINT, "kill": -signal.SIGKILL}[how]
    if status < 0:
        process.send_signal(-status)
    assert {"timeout": "nvrtc timed out", "ctrl-c": "KeyboardInterrupt", "kill": ""}[how] in finish(process, status)[1]
    wait_for(lambda: not is_running(worker), 10)
    assert len(files_under(cache / "entries")) == 3  # Only the first kernel.


def test_jobs_fit_max_jobs_cores_and_memory(monkeypatch):
    free = job_limit.free_memory()
    assert job_limit.max_compilers(settings.read(), 1) == job_limit.usable_cores()
    assert job_limit.max_compilers(settings.read(), free * 2 // 7, asked=64) == 3
    assert job_limit.max_compilers(settings.read(), free * 2, asked=64) == 1
    monkeypatch.setenv("MAX_JOBS", "5")
    assert [job_limit.max_compilers(settings.read(), 1, asked) for asked in (None, 2, 64)] == [5, 2, 5]
    monkeypatch.setenv("MAX_JOBS", "many")
    with pytest.raises(kj.ArgumentError, match="MAX_JOBS must be"):
        job_limit.max_compilers(settings.read(), 1)


def test_jobs_fit_cgroup_limits(project, in_mounts):
    limits = {"memory.max": str(13 << 30), "memory.current": str(6 << 30), "memory.stat": f"inactive_file {2 << 30}\n"}
    write(project, {**limits, "cpu.max": "100000 100000", "self": "0::/\n", "meminfo": "MemAvailable: 900000000 kB\n"})
    mounts = f"mount --bind {project} /sys/fs/cgroup; mount --bind {project}/self /proc/$$/cgroup; mount --bind {project}/meminfo /proc/meminfo"
    code = "from kilnjit._build import job_limit as jobs; from kilnjit._system import settings; print(jobs.max_compilers(settings.read(), 4 << 30, 64), jobs.usable_cores())"
    assert run(code, prefix=in_mounts(mounts)) == "2 1"
