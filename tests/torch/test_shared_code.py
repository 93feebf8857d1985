"""What extensions with torch's real headers share: the support objects, the binding of functions, and compiled code."""

import ctypes
import os
import warnings
from pathlib import Path

import pytest
import torch

from kilnjit.torch import load, load_inline
from tests.helpers import write

pytestmark = pytest.mark.slow

DEFINITIONS = """
std::vector<at::Tensor> mixed(at::Tensor a, const at::Tensor& b, std::optional<at::Tensor> c, float scale, int count,
                              bool negate, double shift, std::string text, std::vector<int64_t> sizes) {
  return {(negate ? -a : a) * scale + b * count + shift + double(text.size()), c.value_or(a).reshape(sizes)};
}
void fill(at::Tensor& x, int64_t value) {
  if (value == 0) TORCH_WARN("zero");
  TORCH_CHECK_INDEX(value >= 0, "negative");
  x.fill_(value);
}
"""
DECLARATIONS = """
std::vector<torch::Tensor> mixed(torch::Tensor a, const torch::Tensor& b, c10::optional<torch::Tensor> c, float scale,
                                 int count, bool negate, double shift, std::string text, std::vector<int64_t> sizes);
void fill(torch::Tensor& x, int64_t value);
"""
BY_HAND = """
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("mixed", torch::wrap_pybind_function(&mixed), "mixed");
  m.def("fill", torch::wrap_pybind_function(&fill), "fill");
}
"""


def stages(label):
    return len(list(Path(os.environ["KILNJIT_CACHE_DIR"]).glob(f"entries/{label}/*/*")))


def outcome(function, *args, **keywords):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = repr(function(*args, **keywords))
        except Exception as error:
            result = f"{type(error).__name__}: {error}"
    return result, [str(warning.message).partition(" (")[0] for warning in caught]


def behaviour(module):
    x = torch.arange(4.0)
    rest = (True, 0.25, "text", (2, 2))
    return [
        module.mixed.__doc__,
        module.fill.__doc__,
        outcome(module.mixed, x, x, None, 2, 3, *rest),
        outcome(module.mixed, x, x, x + 1, 0.5, 3, *rest),
        outcome(module.mixed, x, x, None, 0.5, 3.5, *rest),
        outcome(module.mixed, x, x, None, 0.5, 1 << 40, *rest),
        outcome(module.fill, x, value=1),
        outcome(module.fill, None, 1),
        outcome(module.fill, x, -1),
        outcome(module.fill, x, 0),
        x.tolist(),
    ]


def test_generated_bindings_behave_as_pybind11s_own(tmp_path):
    expected = behaviour(load_inline("by_hand", DEFINITIONS + BY_HAND))
    assert expected[-3][0] == "IndexError: negative"
    assert expected[-2][1] == ["zero"]

    with_definitions = load_inline("with_definitions", DEFINITIONS, functions=["mixed", "fill"])
    assert b"argument_loaderIJN2at6Tensor" not in Path(with_definitions.__file__).read_bytes()
    assert behaviour(with_definitions) == expected

    source = write(tmp_path, {"definitions.cpp": "#include <torch/extension.h>\n" + DEFINITIONS})
    library = load("definitions", source, is_python_module=False)
    compiled = stages("host-code")
    declared = load_inline("declared", DECLARATIONS, functions=["mixed", "fill"], extra_ldflags=[library])
    assert stages("host-code") == compiled
    assert behaviour(declared) == expected


def test_a_type_that_has_no_converter_is_bound_by_pybind11():
    module = load_inline("sizes", "int64_t last(at::IntArrayRef all) { return all.back(); }", functions=["last"])
    assert module.last((2, 3)) == 3


OWN_CASTER = """
#include <torch/extension.h>
namespace pybind11::detail {
template <> struct type_caster<std::vector<int>> {
  PYBIND11_TYPE_CASTER(std::vector<int>, const_name("anything"));
  bool load(handle, bool) { value = {7}; return true; }
};
}
"""


@pytest.mark.parametrize("is_forced", [False, True])
def test_the_users_own_caster_is_used(tmp_path, is_forced):
    header = write(tmp_path, {"caster.h": OWN_CASTER})
    source = "int first(std::vector<int> all) { return all[0]; }"
    flags = [f"-include {header}"] if is_forced else []
    module = load_inline("own_caster", ["" if is_forced else OWN_CASTER, source], functions="first", extra_cflags=flags)
    assert module.first([1]) == 7


def test_the_same_source_under_a_new_name_is_not_compiled_again():
    source = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("answer", [] { return 41; }); }'
    first = load_inline("first_name", source)
    compiled = stages("host-code")
    second = load_inline("second_name", source)
    assert stages("host-code") == compiled
    assert (first.answer.__module__, second.answer.__module__, second.answer()) == ("first_name", "second_name", 41)


def test_a_name_that_the_users_code_shows_is_the_real_one():
    source = 'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.attr("text") = C10_STRINGIZE(TORCH_EXTENSION_NAME); }'
    assert [load_inline(name, source).text for name in ("one_name", "another")] == ["one_name", "another"]


@pytest.mark.parametrize("expression", ["__func__", "[] { return __PRETTY_FUNCTION__; }()", "typeid(Local).name()"])
def test_the_function_of_a_module_has_its_real_name_where_the_user_can_see_it(expression):
    source = f'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ struct Local {{}}; m.attr("text") = {expression}; }}'
    assert "pybind11_init_seen" in load_inline("seen", source).text


@pytest.mark.parametrize(("head", "flags"), [("#define STRIP_ERROR_MESSAGES", []), ("", ["-DSTRIP_ERROR_MESSAGES"])])
def test_a_macro_reaches_the_functions_that_a_support_object_has(head, flags):
    # The check that fails is in a function that `at::empty` calls, so the user's unit need not have its text.
    source = f"""{head}
        #include <torch/types.h>
        extern "C" int is_stripped() {{
          try {{
            at::empty({{1}}, at::TensorOptions().requires_grad(true));
          }} catch (const c10::Error& error) {{
            return std::string(error.what_without_backtrace()).find("CHECK FAILED") != std::string::npos;
          }}
          return false;
        }}"""
    path = load_inline("stripped", source, extra_cflags=flags, is_python_module=False, no_implicit_headers=True)
    assert ctypes.CDLL(path).is_stripped() == 1
