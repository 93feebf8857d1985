"""The comparison of host code finds what pruning could change. A macro drops the declarations here, on purpose."""

import subprocess

import pytest

from tests.helpers import write
from tests.torch.extensions import differential, host_code, runner

LIBRARY = """
namespace library {
struct Half { operator float() const { return 1; } };
inline int round(float) { return 1; }
#ifndef DROP_OVERLOAD
inline int round(Half) { return 2; }
#endif
template <class T> struct Digits { static constexpr int value = 24; };
#ifndef DROP_SPECIALISATION
template <> struct Digits<Half> { static constexpr int value = 11; };
#endif
struct Shape { virtual int sides() const { return 0; } };
struct Square : Shape {
#ifndef DROP_OVERRIDE
  int sides() const override { return 4; }
#endif
};
inline int enrol(const char* name) { static int count; return ++count; }
#if defined(SWAP_INITIALISERS)
static int second = enrol("second"), first = enrol("first");
#elif defined(DROP_INITIALISER)
static int first = enrol("first");
#else
static int first = enrol("first"), second = enrol("second");
#endif
#ifndef DROP_UNREACHED
static int unreached() { return [] { return 3; }(); }
#endif
inline int rounded() { return round(Half{}); }
}
"""
# Each of these reaches the overload in another way.
CALLERS = {
    "directly": "int user() { return round(library::Half{}); }",
    "through the library": "int user() { return library::rounded(); }",
    "in a lambda": "int user() { return [] { return round(library::Half{}); }(); }",
    "in a handler": "int user() { try { throw 1; } catch (int) { return round(library::Half{}); } }",
    "in a switch": "int user(int n) { switch (n) { case 0: return 9; case 1: return 7; case 2: return 5; case 3: return 8;"
    " case 4: return round(library::Half{}); case 5: return 2; } return 0; }",
    "through a pointer in data": "static int call() { return round(library::Half{}); } int (*user)() = call;",
    "through a vtable": "namespace { struct Own : library::Shape { int sides() const override { return round(library::Half{}); } }; }"
    " library::Shape* user() { return new Own; }",
    "in an initialiser": "static int user = round(library::Half{});",
}


@pytest.fixture
def compare(tmp_path):
    """Gives a function that compares a source's plain build with its build under some flags."""

    def compare(source, *flags, bound_functions=()):
        path = write(tmp_path, {"source.cpp": LIBRARY + source})
        libraries = tmp_path / "whole.so", tmp_path / "changed.so"
        for library, extra in zip(libraries, ((), flags), strict=True):
            subprocess.run(["g++", "-shared", "-fPIC", "-w", *extra, path, "-o", library], check=True)
        return "\n".join(host_code.differences(*libraries, bound_functions))

    return compare


@pytest.mark.parametrize("way", CALLERS)
def test_a_dropped_overload_is_found(compare, way):
    report = compare(CALLERS[way], "-DDROP_OVERLOAD")
    assert "library::round(library::Half)" in report
    assert "library::round(float)" in report


@pytest.mark.parametrize("way", CALLERS)
def test_unreached_code_and_the_binding_of_symbols_do_not_count(compare, way):
    assert compare(CALLERS[way], "-DDROP_UNREACHED", "-Wl,-Bsymbolic", "-fno-gnu-unique", "-fno-plt") == ""


def test_a_jump_table_is_not_read_as_a_string(tmp_path):
    path = write(tmp_path, {"source.cpp": LIBRARY + CALLERS["in a switch"]})
    subprocess.run(["g++", "-shared", "-fPIC", "-w", path, "-o", tmp_path / "switch.so"], check=True)
    build = host_code.Build(tmp_path / "switch.so")
    (function,) = build.by_name["user(int)"]
    assert {step.kind for step in build.steps(function)} == {"number", "symbol"}


CLEAN_UP = """
#ifndef PROMISE
#define PROMISE noexcept
#endif
#pragma GCC optimize("stack-protector-all")
struct Guard { ~Guard() {} };
void callee() PROMISE;
void user() { Guard guard; callee(); }
"""


def test_a_clean_up_and_its_check_of_the_stack_do_not_count(compare):
    assert compare(CLEAN_UP, "-DPROMISE=") == ""


def test_a_dropped_specialisation_is_found_by_its_constant(compare):
    report = compare("int user() { return library::Digits<library::Half>::value; }", "-DDROP_SPECIALISATION")
    assert "-0xb\n+0x18" in report


def test_a_dropped_override_is_found_in_the_vtable(compare):
    report = compare("library::Shape* user() { return new library::Square; }", "-DDROP_OVERRIDE")
    assert "-library::Square::sides() const\n+library::Shape::sides() const" in report


def test_a_dropped_initialiser_is_found(compare):
    report = compare("", "-DDROP_INITIALISER")
    assert report.startswith("the steps of the initialisers differ")
    assert "-'second'" in report


def test_another_order_of_initialisers_is_found(compare):
    assert compare("", "-DSWAP_INITIALISERS").startswith("the steps of the initialisers differ")


def test_a_dropped_function_of_the_users_is_found(compare):
    assert compare("#ifndef DROP\nvoid user() {}\n#endif", "-DDROP") == "only the full build defines user()"


MODULE = """
static int bound() { return round(library::Half{}); }
static int BINDING() { return bound() + OFFSET; }
extern "C" int ENTRY() { return BINDING(); }
"""
NAMED = "#ifndef ENTRY\n#define ENTRY PyInit_own\n#define BINDING pybind11_init_own\n#endif\n"
NEUTRAL = ["-DENTRY=PyInit_kilnjit_module", "-DBINDING=pybind11_init_kilnjit_module", "-fvisibility=hidden"]
FORWARDER = '#ifdef FORWARD\nextern "C" [[gnu::visibility("default")]] int PyInit_own() { return ENTRY(); }\n#endif\n'


def test_a_module_under_the_neutral_name_is_compared_with_the_named_one(compare):
    source = NAMED + "#define OFFSET 2\n" + MODULE + FORWARDER
    assert compare(source, *NEUTRAL, "-DFORWARD") == ""
    assert "library::round(float)" in compare(source, *NEUTRAL, "-DFORWARD", "-DDROP_OVERLOAD")
    assert compare(source, *NEUTRAL) == "only the full build defines PyInit_own"


def test_a_generated_binding_may_differ_but_not_the_function_that_it_binds(compare):
    source = NAMED + "#ifndef OFFSET\n#define OFFSET 2\n#endif\n" + MODULE
    assert "+0x3" in compare(source, "-DOFFSET=3")
    assert compare(source, "-DOFFSET=3", bound_functions=["bound"]) == ""
    assert "library::round(float)" in compare(source, "-DDROP_OVERLOAD", bound_functions=["bound"])


@pytest.mark.slow
def test_the_differential_test_fails_when_the_short_route_lacks_an_overload(tmp_path):
    path = write(tmp_path, {"source.cpp": LIBRARY + CALLERS["through the library"]})

    def build(loader, *flags):
        keywords = {
            "name": "rounding",
            "sources": [str(path)],
            "extra_cflags": ["-O2", *flags],
            "is_python_module": False,
        }
        call = runner.Call("load", keywords)
        return call, runner.build(call, loader, tmp_path, optimise=False)

    call, theirs = build("torch")
    differential.assert_same_program(call, theirs, build("kilnjit")[1])
    with pytest.raises(AssertionError, match=r"library::round\(library::Half\)"):
        differential.assert_same_program(call, theirs, build("kilnjit", "-DDROP_OVERLOAD")[1])
