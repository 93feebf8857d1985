"""A second load gives the new code or a LoadError. Each test has its own process, which a failure would abort."""

import textwrap

import pytest

from tests.helpers import run

pytestmark = pytest.mark.slow

BUILD = """
import ctypes, torch, kilnjit.torch
from torch.utils import cpp_extension
kilnjit.torch.use_for_cpp_extension()
load_inline = (cpp_extension if sys.argv[1] == "redirected" else kilnjit.torch).load_inline

def build(value, name="edited", **arguments):
    source = sys.argv[2].replace("VALUE", str(value))
    try:
        return load_inline(name, source, is_python_module=False, no_implicit_headers=True, **arguments)
    except kj.LoadError as error:
        print("refused" if "this process has already" in str(error) else error)
"""
CLASS = """
#include <torch/custom_class.h>
struct Box : torch::CustomClassHolder { int64_t get() { return VALUE; } };
static int64_t answer() { return VALUE; }
TORCH_LIBRARY(boxes, m) { m.def("answer", &answer); m.class_<Box>("Box").def(torch::init<>()).def("get", &Box::get); }
"""
FRAGMENT = """
#include <torch/library.h>
static int64_t answer() { return VALUE; }
TORCH_LIBRARY_FRAGMENT(parts, m) { m.def("answer", &answer); }
"""
COUNTER = """
inline int& calls() { static int count; return count; }
int base() { return VALUE; }
extern "C" int next() { return base() + ++calls(); }
"""
both_ways = pytest.mark.parametrize("way", ["direct", "redirected"])


@pytest.fixture
def outputs(tmp_path):
    def of(code, source, way="direct"):
        return run(BUILD + textwrap.dedent(code), way, source, env={"TORCH_EXTENSIONS_DIR": tmp_path}).split()

    return of


def test_a_class_that_is_registered_again_is_refused_and_the_old_build_stays(outputs):
    code = """
        for value in (1, 2):
            build(value)
            print(torch.classes.boxes.Box().get(), torch.ops.boxes.answer())
    """
    assert outputs(code, CLASS) == ["1", "1", "refused", "1", "1"]


@both_ways
def test_an_operator_of_a_fragment_is_replaced_only_by_its_own_extension(outputs, way):
    code = """
        for value, name in ((1, "edited"), (2, "edited"), (2, "another")):
            path = build(value, name)
            if path:
                torch.ops.load_library(path)
            print(torch.ops.parts.answer())
    """
    assert outputs(code, FRAGMENT, way) == ["1", "2", "refused", "2"]


def test_operators_that_a_stripped_library_cannot_give_up_are_not_defined_again(outputs):
    code = """
        for value in (1, 2):
            build(value, extra_ldflags=["-s"])
            print(torch.ops.parts.answer())
    """
    assert outputs(code, FRAGMENT) == ["1", "refused", "1"]


@both_ways
@pytest.mark.parametrize("mode", ["RTLD_LOCAL", "RTLD_GLOBAL"])
def test_the_path_of_a_rebuilt_library_leads_to_its_own_code_and_state(outputs, way, mode):
    code = f"""
        for value in (10, 20, 30, 30):
            print(ctypes.CDLL(build(value), os.{mode}).next())
    """
    assert outputs(code, COUNTER, way) == ["11", "21", "31", "32"]


@both_ways
def test_a_build_that_replaces_its_successor_starts_afresh_at_the_path_that_is_returned(outputs, way):
    # kilnjit knows a registrar by its name, and this one spares the test torch's headers.
    registrar = """
        namespace torch { struct Library { void reset(); char members[64]; }; void Library::reset() {} }
        static torch::Library TORCH_LIBRARY_static_init_counters __attribute__((used));
    """
    code = """
        for value in (10, 20, 10, 20, 10):
            print(ctypes.CDLL(build(value)).next())
    """
    assert outputs(code, registrar + COUNTER, way) == ["11", "21", "11", "21", "11"]
