import random

import pytest

from kilnjit._cpp import scan
from tests import workloads


def found(source):
    return [
        (item.name, *(parameter.name for parameter in item.parameters)) for item in scan.declarations(source.encode())
    ]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "API __launch_bounds__(A + B, 1) void\nf(const __grid_constant__ Map m, unsigned, const T) {}",
            [("f", "m", None, None)],
        ),
        (
            "namespace a::b { inline namespace v { int f(int x = g(1, 2), std::map<int, int> y = {}) {} } }",
            [("a::b::f", "x", "y")],
        ),
        (
            'extern "C" { void f(void); }\nvoid g(float (*rows)[4], int v[3], long long) {}',
            [("f",), ("g", "rows", "v", None)],
        ),
        ("// void a() {\nauto s = R\"x(} void b() {)x\"; char c = '{'; int n = 1'000; void f(int n) {}", [("f", "n")]),
        (
            "struct S { void m(int a) {} };\nTEST(a, b) { }\nint x = g(1);\n[[nodiscard]] S* f(S* s) noexcept(true) {}",
            [("f", "s")],
        ),
        (
            "void f(int a) {\n#if A\n if (a) {\n#else\n if (!a) {\n#endif\n }\n}\nvoid g(int b) {}",
            [("f", "a"), ("g", "b")],
        ),
        ("#if A\nvoid f(int a, int b)\n#else\nvoid f(int b, int a)\n#endif\n{}", [("f", None, None)]),
        ("#if 0\n } don't {{ \n#endif\ntemplate <class T, int N = (1 > 2)> T f(T a) {}", [("f", "a")]),
        ("void f(int a,\n#if A\n int b, int c\n#else\n int c, int b\n#endif\n) {}", [("f", None, None, None, None)]),
    ],
)
def test_functions_and_their_parameters_are_found(source, expected):
    assert found(source) == expected


@pytest.mark.workload
def test_no_damage_to_a_source_makes_the_scan_fail():
    text = (workloads.folder("deep_gemm") / "deep_gemm/impls/smxx_layout.cuh").read_bytes()
    assert ("deep_gemm::transpose_fp32", "sf", "out", "mn") in found(text.decode())
    rng = random.Random(2)
    for _ in range(300):
        pieces = [text[start : start + rng.randrange(300)] for start in rng.sample(range(len(text)), 6)]
        for item in scan.declarations(rng.choice([b"", b"{", b"(", b"<", b"\n#else\n", b"[["]).join(pieces)):
            assert item.name
