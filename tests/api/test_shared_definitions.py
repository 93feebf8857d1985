"""The binaries of one library act as one program: constructors run once, and stored addresses keep their meaning."""

import platform

import pytest

import kilnjit as kj
from tests.helpers import HOST_COMPILERS, run

# Each of these defines `store()`, which keeps an address, and `matches()`, which says whether it finds that one.
ADDRESSES = {
    "of a constant": """
        static const int none = 0; static const int* head;
        void store() { head = &none; } static bool matches() { return head == &none; }""",
    "of a template's constant": """
        template <class T> const void* tag() { static const char t = 0; return &t; } static const void* held;
        void store() { held = tag<int>(); } static bool matches() { return held == tag<int>(); }""",
    "of a function": """
        int relu(int x) { return x > 0 ? x : 0; } static int (*activation)(int);
        void store() { activation = relu; } static bool matches() { return activation == relu; }""",
    "of a type's description": """
        namespace { struct Base { virtual ~Base() {} }; struct Derived : Base {}; } static Base* held;
        void store() { held = new Derived; } static bool matches() { return dynamic_cast<Derived*>(held); }""",
}
TABLES = """
    #include <vector>
    template <int N> const std::vector<int> table = {N, N + 1};
    template <int N> int last() { return table<N>.back() + EXTRA; }
"""


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
@pytest.mark.parametrize("source", ADDRESSES.values(), ids=ADDRESSES)
def test_a_variant_recognises_an_address_that_another_binary_stored(source, compiler):
    lib = kj.inline(source + "template <int N> bool check() { return matches(); }", compiler=compiler)
    lib.store()
    assert lib.check[1]()


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_constructors_and_destructors_run_once_for_a_library(compiler):
    code = f"""
        lib = kj.inline('''
            #include <cstdio>
            static int calls;
            __attribute__((noinline)) void report() {{ printf("%d calls", calls); }}
            static struct Guard {{ Guard() {{ printf("start, "); }} ~Guard() {{ report(); }} }} guard;
            template <int N> void count() {{ ++calls; }}''', compiler={compiler!r})
        lib.count[1](), lib.count[2](), lib.count[3]()
    """
    assert run(code) == "start, 3 calls"


def test_a_constructor_that_sets_no_variable_runs_once():
    code = """
        lib = kj.inline('''
            #include <cstdio>
            __attribute__((constructor)) static void greet() { printf("hello"); }
            template <int N> void idle() {}''')
        lib.idle[1](), lib.idle[2]()
    """
    assert run(code) == "hello"


@pytest.mark.parametrize("compiler", HOST_COMPILERS)
def test_each_variable_of_a_template_is_constructed(compiler):
    lib = kj.inline(TABLES, defines={"EXTRA": 0}, compiler=compiler)
    assert (lib.last[1](), lib.last[5]()) == (2, 6)


def test_a_variable_is_refused_if_it_would_be_constructed_twice():
    lib = kj.inline('#include <string>\nstatic std::string text = "abc";' + TABLES, defines={"EXTRA": "text.size()"})
    assert lib.last[1]() == 5
    with pytest.raises(kj.LoadError, match="cannot be run without that of text"):
        lib.last[5]()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names a feature of x86-64")
def test_a_function_with_several_versions_builds_beside_a_static_variable():
    source = """
        static int k = 1;
        void set() { k = 5; }
        __attribute__((target_clones("avx2", "default"))) int get() { return k; }
        template <int N> int times() { return N * k; }
        template <int N> int pure() { return N; }
    """
    lib = kj.inline(source)
    lib.set()
    assert (lib.get(), lib.pure[3]()) == (5, 3)
    with pytest.raises(kj.LoadError, match="target_clones"):
        lib.times[2]()
