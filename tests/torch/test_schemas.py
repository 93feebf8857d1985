"""A torch operator takes the calls that its Op or Function takes, and torch's caches know what it promises."""

import itertools
import sys

import pytest
import torch

import kilnjit as kj
from kilnjit.torch import custom_op
from tests.helpers import run, write

SOURCE = """
#include <cstdint>
#include <cstring>
#include <string>
namespace modes { enum class Mode { plain, doubled = 7 }; }
using Seed = std::uint64_t;
constexpr const char* kStyle = "fancy";
void seeded(const float* x, long* y, std::uint64_t seed) { *y = seed >> 32; }
void aliased(const float* x, long* y, Seed seed = ~Seed(0)) { *y = seed >> 32; }
void capped(const float* x, long* y, std::size_t cap = -1, long low = -9223372036854775807L) { *y = cap >> 32; }
void styled(const float* x, long* y, int times = 3, const char* a = "plain", const char* b = kStyle, const int* p = 0) {
  *y = times * 100 + (a ? std::strlen(a) : 0) * 10 + (b ? std::strlen(b) : 0) + (p ? *p : 0);
}
void moded(const float* x, long* y, modes::Mode mode = modes::Mode::doubled) { *y = long(mode); }
void named(const float* x, long* y, std::string name = "a, \\"b\\"", bool twice = true) { *y = name.size() << twice; }
"""
CALLS = [
    ("seeded", (2**63 + 5,), {}, 2**31),
    ("seeded", (), {"seed": 2**32}, 1),
    ("aliased", (2**64 - 1,), {}, 2**32 - 1),
    ("aliased", (), {}, 2**32 - 1),
    ("capped", (), {}, 2**32 - 1),
    ("styled", (), {}, 355),
    ("styled", (2, None), {}, 205),
    ("styled", (None,), {"b": None}, 350),
    ("styled", (), {"p": torch.tensor(1, dtype=torch.int32)}, 356),
    ("moded", (), {}, 7),
    ("moded", ("plain",), {}, 0),
    ("moded", (), {"mode": "doubled"}, 7),
    ("moded", (7,), {}, 7),
    ("named", (), {"twice": False}, 6),
    ("named", ("abc",), {}, 6),
]
_names = (f"kilnjit_schemas::op{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def lib():
    return kj.inline(SOURCE)


def skip_unless_torch_passes_on(values):
    """Older versions of torch refuse an int of 2**63 or more for any operator."""
    try:
        for value in values:
            if isinstance(value, int):
                torch.ops.aten.full([], value, dtype=torch.float64)
    except RuntimeError:
        pytest.skip("needs a torch whose operators take an unsigned 64-bit int")


@pytest.mark.parametrize(("name", "args", "keywords", "wanted"), CALLS)
def test_a_torch_operator_takes_the_calls_of_its_op(lib, name, args, keywords, wanted):
    skip_unless_torch_passes_on(args)
    op, x = kj.op(lib[name], "x[1] -> y[]"), torch.ones(1)
    outputs = {"y": lambda: torch.empty((), dtype=torch.int64)}
    operators = [custom_op(next(_names), op), custom_op(next(_names), lib[name], outputs=outputs)]
    assert op(x, *args, **keywords).item() == wanted
    for operator in operators:
        torch._dynamo.reset()
        compiled = torch.compile(lambda x, f=operator: f(x, *args, **keywords), backend="aot_eager", fullgraph=True)
        assert operator(x, *args, **keywords).item() == wanted
        assert compiled(x).item() == wanted


def operators_of_both_forms(parameter, body=""):
    headers = "#include <kilnjit/tensor.h>\n#include <span>\n#include <string>\n"
    function = kj.inline(f"{headers}void f(float* y, {parameter}) {{ {body} }}", std=20).f
    return custom_op(next(_names), kj.op(function, "y[n]")), custom_op(next(_names), function)


@pytest.mark.parametrize(
    ("parameter", "wanted"),
    [
        ("char const* __restrict__ a", "str? a"),
        ("const std::string& a", "str a"),
        ("const float** a", "Tensor(a1!)? a"),
        ("const float* const* a", "Tensor? a"),
        ("kilnjit::Tensor<const char, 1> a", "Tensor a"),
        ("std::span<float> a", "Tensor(a1!) a"),
    ],
)
def test_an_op_and_a_function_give_a_cpp_type_the_same_schema_type(parameter, wanted):
    for operator in operators_of_both_forms(parameter):
        assert str(operator._opoverload._schema).endswith(f", {wanted}) -> ()")


@pytest.mark.parametrize("type", ["std::span<const float>", "kilnjit::Tensor<const float, 1>"])
def test_an_ops_array_with_a_cpp_default_may_be_left_out(type):
    operator, _ = operators_of_both_forms(f"{type} a = {{}}", "*y = 5;")
    y = torch.zeros(1)
    operator(y)
    assert y.item() == 5


def test_a_span_of_a_function_takes_a_strided_tensor():
    _, operator = operators_of_both_forms("std::span<float> a", "a[1] = a.size();")
    x = torch.zeros(4)
    operator(torch.zeros(1), x[::2])
    assert x.tolist() == [0, 0, 2, 0]


@pytest.mark.filterwarnings("ignore:Warning only once for all operators")
@pytest.mark.parametrize("is_declared", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_kernel_from_torch_library_impl_takes_over(lib, is_declared, mode):
    name, x = next(_names), torch.ones(1)
    if is_declared:
        operator = custom_op(name, kj.op(lib.seeded, "x[1] -> y[]"))
    else:
        operator = custom_op(name, lib.seeded, outputs={"y": lambda: torch.empty((), dtype=torch.int64)})
    library = torch.library.Library("kilnjit_schemas", "IMPL")
    torch.library.impl(name, "cpu", lambda x, seed: torch.tensor(-1), lib=library)
    with mode():
        assert operator(x, 0).item() == -1
        library._destroy()
        assert operator(x, 0).item() == 0


def test_an_input_that_only_a_tensor_map_writes_is_mutated_if_it_is_declared_so():
    source = "#include <cuda.h>\n__global__ void k(const __grid_constant__ CUtensorMap map) {}"
    op = kj.op(
        kj.inline(source, "cuda").kernel(), "mutable c[n]", tensor_maps={"map": {"of": "c", "box": 4}}, grid=1, block=1
    )
    assert str(custom_op(next(_names), op)._opoverload._schema).endswith("(Tensor(a0!) c) -> ()")


# The program prints the key under which torch's disk caches would store one graph, after each definition.
KEYS = """
    import torch
    from kilnjit.torch import custom_op
    from tests.torch.test_schemas import DEFINITIONS

    for index in sys.argv[2:]:
        DEFINITIONS[int(index)](sys.argv[1])
        from torch._inductor.codecache import compiled_fx_graph_hash
        print(compiled_fx_graph_hash(torch.fx.symbolic_trace(lambda x: x), [], {}, [])[0])
"""


def declared(source, shapes="x[n] -> y[n]", header="", **keywords):
    def define(folder):
        path = write(folder, {"f.cpp": f'#include "f.h"\n{source}', "f.h": '#include "g.h"', "g.h": header})
        custom_op("cached::f", kj.op(kj.load(path).f, shapes, **keywords))

    return define


def with_outputs(size):
    function = kj.inline("void f(const float* x, float* y) {}").f
    return lambda folder: custom_op("cached::f", function, outputs={"y": lambda x: x.new_empty(size)})


DEFINITIONS = [
    declared("void f(const float* x, float* y, int n) {}"),
    declared("void f(const float* x, float* y, int n) { *y = 1; }"),
    declared("void f(const float* x, int* y, int n) {}"),
    declared("void f(float* x, float* y, int n) {}"),
    declared("void f(const float* x, float* y, int n) {}", "x[n] -> y[2 * n]"),
    declared("void f(const float* x, float* y, int n) {}", "x[n] -> y[m]", values={"m": 2}),
    declared("void f(const float* x, float* y, int n) {}", "x[n] -> y[m]", values={"m": 3}),
    declared("void f(const float* x, Out* y, int n) {}", header="using Out = int;"),
    declared("void f(const float* x, Out* y, int n) {}", header="using Out = long;"),
    declared("void f(const float* x, float* y, int n) {}", "x[n] -> y[constant('k')]", header="const int k = 1;"),
    declared("void f(const float* x, float* y, int n) {}", "x[n] -> y[constant('k')]", header="const int k = 2;"),
    with_outputs(2),
    with_outputs(3),
]


def test_torchs_cache_keys_change_with_what_an_operator_promises_and_not_with_its_body(tmp_path):
    keys = run(KEYS, tmp_path, *range(len(DEFINITIONS))).split()
    assert keys[0] == keys[1]
    assert len(set(keys)) == len(DEFINITIONS) - 1
    assert run(KEYS, tmp_path, 7, 11).split() == [keys[7], keys[11]]


@pytest.mark.slow
def test_a_compiled_graph_is_not_reused_after_an_edit_to_an_operator(tmp_path):
    code = """
        import torch
        from kilnjit.torch import custom_op
        source = f"void f(const float* x, {sys.argv[1]}* y) {{ *y = 2; }}"
        operator = custom_op("cached::f", kj.op(kj.inline(source).f, "x[] -> y[]"))
        print(torch.compile(lambda x: operator(x) + 1, fullgraph=True)(torch.ones(())).item())
    """
    env = {"TORCHINDUCTOR_CACHE_DIR": tmp_path, "CONDA_PREFIX": sys.prefix}  # conda-forge's Inductor needs the second.
    assert [run(code, type, env=env) for type in ("float", "int")] == ["3.0", "3"]
