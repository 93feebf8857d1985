"""What a user sees in a notebook: help, signatures, completions, tracebacks and warnings."""

import inspect
import pydoc
import traceback

import pytest

import kilnjit as kj
from tests.helpers import write

CUDA = """
template <class T> __global__ void scale(T* x, int block, float by = 1e-3f, int width = 2 * sizeof(T)) {}
__global__ void clear(float*, int lambda) {}
void launch(float* x, bool wait = true, cudaStream_t stream = 0) {}
"""


def test_signatures_and_help_take_no_compile(monkeypatch):
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    lib = kj.inline(CUDA, "cuda")
    assert str(inspect.signature(lib.launch)) == "(x: float*, wait: bool = True, stream: cudaStream_t = None)"
    assert str(inspect.signature(lib.kernel("scale")["float"])).startswith(
        "(x: T*, block_: int, /, by: float = 0.001, width: int = 2 * sizeof(T), *, grid, block, smem=0,"
    )
    assert str(inspect.signature(lib.kernel("clear"))).startswith("(arg0: float*, lambda_: int, /, *, grid")
    assert "void launch(float* x, bool wait = true, cudaStream_t stream = 0)" in pydoc.render_doc(lib.launch)
    assert kj.Function.__doc__.startswith("A host function.")


def test_a_signature_has_the_defaults_of_a_header(project):
    source = write(project, {"f.cpp": '#include "f.h"\nint f(int count) { return count; }', "f.h": "int f(int = 3);"})
    assert str(inspect.signature(kj.load(source).f)) == "(count: int = 3)"


def test_help_lists_the_overloads_that_a_signature_cannot():
    function = kj.inline("int f(int a) { return 1; }\nint f(float b) { return 2; }").f
    assert str(inspect.signature(function)) == "(*args, **kwargs)"
    assert function.__doc__.splitlines()[:2] == ["int f(int a)", "int f(float b)"]


def test_dir_lists_the_kernels():
    assert dir(kj.inline(CUDA, "cuda")) == ["clear", "kernel", "launch", "scale"]


@pytest.mark.parametrize("use", [lambda lib: lib.f(), lambda lib: lib.f.compile(), lambda lib: kj.constant(lib, "1")])
def test_a_typo_is_shown_once_with_no_frames_of_kilnjits(use):
    with pytest.raises(kj.CompileError) as raised:
        use(kj.inline("int f() { return 1 + oops; }"))
    assert {frame.filename for frame in traceback.extract_tb(raised.tb)} == {__file__}
    assert str(raised.value).count("return 1 + oops;") == 1
    assert raised.value.__context__ is None or raised.value.__suppress_context__


def test_the_debug_log_keeps_the_frames(monkeypatch, caplog):
    caplog.set_level("DEBUG", "kilnjit")  # The variable sets that level too, and only this restores it afterwards.
    monkeypatch.setenv("KILNJIT_LOG", "debug")
    with pytest.raises(kj.CompileError) as raised:
        kj.inline("int f() { return oops; }").f()
    assert len(traceback.extract_tb(raised.tb)) > 3


@pytest.mark.parametrize(("flags", "count"), [(["-Wall"], 1), (["-Wno-unused", "-Wl,-O1"], 0), ([], 0)])
def test_warnings_are_shown_once_if_the_flags_ask_for_them(capsys, flags, count):
    lib = kj.inline('#warning "always"\nint f() { int idle; return 1; }\nint g() { return 2; }', flags=flags)
    assert lib.f() + lib.g() == 3
    printed = capsys.readouterr().err
    assert printed.count("warning: unused variable 'idle'") == count
    assert bool(printed) == bool(count)
