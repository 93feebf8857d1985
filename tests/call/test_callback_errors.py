"""A callback's exception fails the call that has run the callback, and no later one."""

import ctypes
import subprocess
import sys
import threading

import pytest

import kilnjit as kj

SOURCE = """
#include <atomic>
#include <thread>
static std::atomic<int (*)(int)> hook;
static std::atomic<bool> is_waiting;
void set_hook(int (*f)(int)) { hook = f; }
long hook_address() { return (long)hook.load(); }
void use(const float* x, float* y, long n) { while (n--) y[n] = hook.load()(1); }
int on_worker() { int result; std::thread([&] { result = hook.load()(1); }).join(); return result; }
void use_on_worker(const float* x, float* y, long n) { while (n--) y[n] = on_worker(); }
int wait_for_hook() { is_waiting = true; while (!hook) std::this_thread::yield(); return hook.load()(1); }
bool waits() { return is_waiting; }
int unrelated() { return 5; }
"""


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE, flags=["-pthread"])


def fail(x):
    raise KeyError("from the hook")


@pytest.mark.parametrize("name", ["use", "use_on_worker"])
def test_a_jax_operator_fails(lib, name):
    jnp = pytest.importorskip("jax.numpy")
    lib.set_hook(fail)
    with pytest.raises(Exception, match="callback, which raised KeyError: 'from the hook'"):
        kj.op(lib[name], "x[n] -> y[n]")(jnp.ones(2)).tolist()
    assert lib.unrelated() == 5


def test_a_hook_that_another_thread_has_set_fails_the_call_that_runs_it(lib):
    setter = threading.Thread(target=lib.set_hook, args=[fail])
    setter.start()
    setter.join()
    with pytest.raises(KeyError, match="from the hook"):
        lib.on_worker()
    assert lib.unrelated() == 5


def test_an_exception_outside_any_call_is_reported_at_once(lib, monkeypatch):
    reported = []
    monkeypatch.setattr(threading, "excepthook", lambda details: reported.append(details.exc_type))
    lib.set_hook(fail)
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(lib.hook_address())(1) == 0
    assert reported == [KeyError]
    assert lib.unrelated() == 5


def test_a_call_that_began_before_the_first_callback_fails_too():
    code = f"""
import concurrent.futures, kilnjit as kj
lib = kj.inline({SOURCE!r}, flags=["-pthread"])
future = concurrent.futures.ThreadPoolExecutor().submit(lib.wait_for_hook)
while not lib.waits():
    pass
lib.set_hook(lambda x: 1 // 0)
print(type(future.exception()).__name__)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.strip() == "ZeroDivisionError"
