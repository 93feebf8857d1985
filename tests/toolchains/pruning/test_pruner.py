"""A pruned program does what the whole one does. Most cases would still compile if the wrong thing were dropped."""

import subprocess

import pytest

from kilnjit._toolchains.pruning.pruner import PROGRAM
from tests.helpers import write

# Each case has a library, and an expression of the user's that must equal 1.
TRAPS = {
    "an overload": ("int f(long) { return 0; } inline int f(int) { return 1; }", "f(3)"),
    "an overload that needs a conversion": (
        "struct Wide { Wide(int) {} }; inline int f(...) { return 0; } inline int f(Wide) { return 1; }",
        "f(3)",
    ),
    "an overload for a braced list": (
        "struct Pair { int a, b; }; template <class T = int> int f(T) { return 0; } inline int f(Pair) { return 1; }",
        "f({1, 2})",
    ),
    "argument-dependent look-up": (
        "template <class T> int f(T) { return 0; } namespace n { struct S {}; inline int f(S) { return 1; } }",
        "f(n::S{})",
    ),
    "a function that a template finds later": (
        """namespace a { template <class T> int f(T, long) { return 0; }
                         template <class T> int g(T t) { return f(t, 1); } }
           namespace b { struct S {}; inline int f(S, int) { return 1; } }""",
        "a::g(b::S{})",
    ),
    "a specialization": (
        "template <class T> struct V { enum { v = 0 }; }; struct S {}; template <> struct V<S> { enum { v = 1 }; };",
        "V<S>::v",
    ),
    "a partial specialization": (
        "template <class T> constexpr int v = 0; template <class T> constexpr int v<T*> = 1;",
        "v<int*>",
    ),
    "a specialization for an alias": (
        """struct S {}; using Alias = S; template <class T> int f() { return 0; }
           template <> inline int f<Alias>() { return 1; }""",
        "f<S>()",
    ),
    "a member that is only detected": (
        """struct S { void mark(); }; template <class T> auto f(T t, int) -> decltype(t.mark(), 1) { return 1; }
           template <class T> int f(T, long) { return 0; }""",
        "f(S{}, 0)",
    ),
    "a member that hides another": (
        "struct A { int f() { return 0; } }; struct B : A { int f() { return 1; } };",
        "B{}.f()",
    ),
    "an override that does not say so": (
        """struct A { virtual int f() { return 0; } int g() { return f(); } };
           struct B : A { int f() { return 1; } };""",
        "B{}.g()",
    ),
    "an unused virtual function, which has a place in the object": (
        "struct S { virtual void unused() {} char unnamed[8]; };",
        "sizeof(S) == 16",
    ),
    "an operator": (
        """struct S { operator int() const { return 0; } }; inline int operator+(S, S) { return 1; }""",
        "S{} + S{}",
    ),
    "a hidden friend": (
        "template <class T> int f(T) { return 0; } struct S { friend int f(S) { return 1; } };",
        "f(S{})",
    ),
    "a variable that registers something": (
        "inline int count = 0; struct Registrar { Registrar(int n) { count += n; } }; static Registrar registrar(1);",
        "count",
    ),
    "a constructor function": (
        "static int count; __attribute__((constructor)) static void start() { count = 1; }",
        "count",
    ),
    "a name that hides one from a using-directive": (
        """namespace a { inline int f() { return 0; } }
           namespace b { using namespace a; inline int f() { return 1; } }""",
        "b::f()",
    ),
    "an inline namespace": (
        """namespace a { inline int f(long) { return 0; } inline namespace v2 { inline int f(int) { return 1; } } }""",
        "a::f(1)",
    ),
    "a pasted name": ("inline int f_1() { return 1; }\n#define F(n) f_##n()\n", "F(1)"),
    "a loop over a range": (
        "namespace n { struct R { int a[1] = {1}; }; inline int* begin(R& r) { return r.a; }"
        "inline int* end(R& r) { return r.a + 1; } }",
        "[] { n::R range; for (int item : range) return item; return 0; }()",
    ),
    "an operator that is chosen through a conversion": (
        """namespace n { struct S {}; struct Wide { Wide(S) {} }; inline int operator+(Wide, int) { return 1; }
           struct Any { template <class T> Any(T) {} }; inline int operator+(Any, long) { return 0; } }""",
        "n::S{} + 1",
    ),
    "an operator whose mere existence is detected": (
        """namespace n { struct S {}; struct Wide { Wide(S) {} }; int operator<<(Wide, int); }
           template <class T> auto f(T t, int) -> decltype(t << 1) { return 1; }
           template <class T> int f(T, long) { return 0; }""",
        "f(n::S{}, 0)",
    ),
    "an overload that makes a detected call ambiguous": (
        """namespace n { struct S {}; struct A { A(S); }; struct B { B(S); }; int g(A); int g(B); }
           template <class T> auto f(T t, int) -> decltype(g(t)) { return 0; }
           template <class T> int f(T, long) { return 1; }""",
        "f(n::S{}, 0) * sizeof(n::A)",
    ),
    "an overload for an argument that converts to anything": (
        """struct Any { template <class T> operator T&() const { static T t; return t; } }; struct Closed {};
           inline int f(Closed&) { return 1; } inline int f(...) { return 0; }""",
        "f(Any{})",
    ),
    "an overload whose template argument is given": (
        """template <class T> struct Box { Box(T) {} }; template <class T> int f(Box<T>) { return 1; }
           template <class T> int f(...) { return 0; }""",
        "f<int>(3)",
    ),
    "an overload for a nested class": (
        """struct Outer { struct Inner { Inner(int) {} }; }; inline int f(Outer::Inner) { return 1; }
           inline int f(...) { return 0; }""",
        "f(3)",
    ),
    "a function whose address is taken": (
        "struct Closed {}; inline int f(Closed&) { return 0; }",
        "sizeof(&f) == sizeof(void*)",
    ),
    "a generic function that another library finds": (
        """namespace a { template <class T> int f(T, long) { return 0; }
                         template <class T> int g(T t) { return f(t, 1); } }
           namespace b { struct S {}; template <class T, class U> int f(T, U) { return 1; } }""",
        "a::g(b::S{})",
    ),
    "a using-declaration in a method of the same name": (
        """namespace a { inline int f(long) { return 0; } }
           namespace b { struct S { operator long() const { return 0; } }; inline int f(S) { return 1; } }
           template <class T> struct Box { T x; int f() const { using a::f; return f(x); } };""",
        "Box<b::S>{}.f()",
    ),
    "a method that hides one with other parameters": (
        """struct A { int g(); }; struct B : A { int g(int); };
           template <class T> auto f(T t, int) -> decltype(t.g()) { return 0; }
           template <class T> int f(T, long) { return 1; }""",
        "f(B{}, 0)",
    ),
    "a using-declaration of an operator in a function": (
        "namespace n { template <class T> int operator*(T, T) { return 1; } } struct S {};",
        "[] { using n::operator*; return S{} * S{}; }()",
    ),
    **{
        f"a registration: {form}": (
            "inline int count; constexpr int kId = 1;"
            "namespace n { struct Entry { Entry(int) { ++count; } Entry(const char*, int) { ++count; } };" + form + "}",
            "count",
        )
        for form in (
            "static const Entry entry = 1;",
            'static Entry entry = {"name", 1};',
            "inline Entry entry(kId);",
            "static const bool done = [] { ++count; return true; }();",
            "struct Automatic { struct Inner { static inline int done = ++count; }; };",
        )
    },
    "a packing pragma": ("#pragma pack(push, 1)\nstruct S { char c; int i; };\n#pragma pack(pop)\n", "sizeof(S) == 5"),
}
STANDARD_HEADERS = "algorithm chrono complex functional iostream map memory regex sstream tuple variant vector".split()
STANDARD_PROGRAM = """
int main() {
  using namespace std::literals;
  std::map<std::string, std::variant<int, std::complex<double>>> values{{"b"s, 2}, {"a"s, 1.0 + 2.0i}};
  std::ostringstream text;
  for (const auto& [name, value] : values) std::visit([&](auto item) { text << item << ' '; }, value);
  std::vector<std::unique_ptr<int>> numbers;
  for (int number : {3, 1, 2}) numbers.push_back(std::make_unique<int>(number));
  std::sort(numbers.begin(), numbers.end(), [](auto& a, auto& b) { return *a < *b; });
  std::function<long()> later = [] { return (1s + 5ms).count(); };
  std::cout << text.str() << *numbers[0] << ' ' << later() << ' ' << std::abs(-2.5);
}
"""


def pruned(folder, library, user_code, *options, standard="c++17"):
    write(folder, {"system/library.h": library, "main.cpp": f"#include <library.h>\n{user_code}\n"})
    preprocess = ["g++", f"-std={standard}", "-isystem", "system", "-dD", "-E", "main.cpp", "-o", "whole.ii"]
    subprocess.run(preprocess, cwd=folder, check=True)
    write(folder, {"libraries": "system/\n/usr/\n"})
    subprocess.run([PROGRAM, "--libraries", "libraries", *options, "pruned.ii", "whole.ii"], cwd=folder, check=True)
    return (folder / "pruned.ii").read_text()


def links(folder, standard="c++17"):
    command = ["g++", f"-std={standard}", "pruned.ii", "-o", "program"]
    errors = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    assert "undefined reference" in errors or not errors
    return not errors


def run_pruned(folder, standard="c++17"):
    assert links(folder, standard)
    return subprocess.run([folder / "program"], capture_output=True, text=True)


@pytest.mark.parametrize("trap", TRAPS)
def test_what_decides_the_result_is_kept(tmp_path, trap):
    library, expression = TRAPS[trap]
    sources = library + "\ninline void never_named() {}", f"int main() {{ return {expression}; }}"
    text = pruned(tmp_path, *sources)
    if not links(tmp_path):  # The guess of which functions are called may be wrong, but never in silence.
        text = pruned(tmp_path, *sources, "--all-bodies")
    assert "never_named" not in text
    assert run_pruned(tmp_path).returncode == 1


@pytest.mark.parametrize("standard", ["c++17", "c++20"])
def test_the_standard_library_shrinks_and_still_works(tmp_path, standard):
    library = "".join(f"#include <{header}>\n" for header in STANDARD_HEADERS)
    text = pruned(tmp_path, library, STANDARD_PROGRAM, standard=standard)
    assert "regex_traits" not in text
    assert run_pruned(tmp_path, standard).stdout == "(1,2) 2 1 1005 2.5"


def test_the_users_own_code_is_kept_even_if_nothing_uses_it(tmp_path):
    assert "users_own" in pruned(tmp_path, "", "inline void users_own() {}")


def test_an_unused_method_is_dropped_unless_it_is_asked_for(tmp_path):
    library = "struct S { void used() {} void spare() {} };"
    user_code = "void f() { S().used(); }"
    assert "spare" not in pruned(tmp_path, library, user_code)
    assert "spare" in pruned(tmp_path, library, user_code, "--keep", "spare")


def test_an_overload_that_no_argument_can_reach_is_dropped(tmp_path):
    library = "struct Spare {}; inline void f(int) {} inline void f(const Spare&) {}"
    assert "Spare" not in pruned(tmp_path, library, "void g() { f(1); }")
    assert "Spare" in pruned(tmp_path, library, "void g() { f(1); }", "--keep", "f")


CONVERTIBLE = """namespace n {
struct S {};
struct Data { char bytes[64]; };
struct Wide { Wide(S); Data data; };
int operator+(const Wide&, int);
}"""


def test_the_class_of_an_unlikely_overload_keeps_only_its_constructors(tmp_path):
    text = pruned(tmp_path, CONVERTIBLE, "n::S s;")
    assert "Wide(S)" in text
    assert "Data" not in text


def test_a_value_of_such_a_class_does_not_link_even_if_its_functions_exist(tmp_path):
    # The definitions stand for a library's binary. It has the whole class, which is larger.
    definitions = """
        void construct(void*, n::S) asm("_ZN1n4WideC1ENS_1SE");
        void construct(void*, n::S) {}
        int add(const void*, int) asm("_ZN1nplERKNS_4WideEi");
        int add(const void*, int) { return 1; }
        int main() { return n::S{} + 1; }"""
    pruned(tmp_path, CONVERTIBLE, definitions)
    assert not links(tmp_path)
    pruned(tmp_path, CONVERTIBLE, definitions, "--all-bodies")
    assert run_pruned(tmp_path).returncode == 1


def test_a_header_outside_the_libraries_stays_whole(tmp_path):
    write(tmp_path, {"other/other.h": "#pragma GCC system_header\ninline void in_other() {}\n"})
    text = pruned(tmp_path, '#include "../other/other.h"\ninline void in_library() {}', "")
    assert "in_other" in text
    assert "in_library" not in text


@pytest.mark.parametrize(
    ("headers", "macros", "is_supported"),
    [('"system/../config.h"', "LEVEL", True), ("", "", False)],
    ids=["that the support unit has read", "that it has not"],
)
def test_a_support_unit_serves_a_library_only_if_both_include_the_same_outside_header(
    tmp_path, headers, macros, is_supported
):
    library = '#include "../config.h"\ninline int level() { return LEVEL; }'
    write(tmp_path, {"config.h": "#define LEVEL 41\n"})
    pruned(tmp_path, library, "int f() { return level(); }")
    command = [PROGRAM, "--libraries", "libraries", "--make-support", "system/", "support.ii", "whole.ii"]
    functions = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    write(tmp_path, {"s.functions": functions, "s.headers": headers, "s.macros": macros})
    text = pruned(tmp_path, library, "int f() { return level(); }", "--support", "s")
    assert ("return 41" not in text) == is_supported


def test_what_a_pragma_names_or_declares_is_kept(tmp_path):
    library = "inline void spare() {}\ninline int threads() { return 2; }"
    user_code = "static int mine;\n#pragma omp threadprivate(mine)\n#include <cmath>\n"
    user_code += "void f() {\n#pragma omp parallel num_threads(threads())\n{}\n}"
    text = pruned(tmp_path, library, user_code)
    assert "threadprivate(mine)" in text
    assert "return 2" in text


def test_a_built_in_keeps_the_declaration_that_renames_its_function(tmp_path):
    library = 'extern "C" float expf(float) asm("other_expf");'
    assert "other_expf" in pruned(tmp_path, library, "float f(float x) { return __builtin_expf(x); }")


def test_kernels_keep_every_declaration_of_the_users_but_only_the_bodies_that_they_reach(tmp_path):
    user_code = """
        struct Log { void say() { in_method(); } };
        int on_host(int) { return in_function(); }
        __attribute__((device)) int reached() { return in_reached(); }
        __attribute__((global)) void k() { reached(); }"""
    text = pruned(tmp_path, "", user_code, "--for", "kernels")
    assert [name for name in ("say", "on_host", "in_reached") if name not in text] == []
    assert [name for name in ("in_method", "in_function") if name in text] == []


def test_kept_code_keeps_its_file_and_line(tmp_path):
    pruned(
        tmp_path, "inline void spare() {}\n\n\ntemplate <class T> void f(T t) { t.absent(); }", "\nvoid g() { f(1); }"
    )
    errors = subprocess.run(["g++", "-fsyntax-only", "pruned.ii"], cwd=tmp_path, capture_output=True, text=True).stderr
    assert "library.h:4:" in errors
    assert "main.cpp:3:" in errors


def test_text_that_cannot_be_read_as_tokens_is_refused(tmp_path):
    write(tmp_path, {"whole.ii": 'const char* text = "open;\n'})
    finished = subprocess.run([PROGRAM, "pruned.ii", "whole.ii"], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 1
    assert finished.stderr == "kilnjit-pruner: a quotation is not closed\n"
