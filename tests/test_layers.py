"""Imports go only downward and never in a circle. Those inside functions and those for type checking count too."""

import ast
import graphlib
import importlib
import re
from typing import NamedTuple

import pytest

from tests.helpers import ROOT, run

SOURCE = ROOT / "src"
# Each of these may import only those before it. `kilnjit` is the root's own `__init__.py`.
LAYERS = """
    errors _core _system _model _cpp _toolchains _devices _call _cache _build _variables _api _sandbox _op _tune _jax
    _operator _deploy _kernel_server _packages ascend torch _cli kilnjit __main__
""".split()
# These are about one vendor's framework or tools by their nature.
PUBLIC_FOR_A_VENDOR = ("ascend", "torch", "_packages")
VENDOR_FOLDER = r"kilnjit\._(?:toolchains|devices)\.(?:cuda|ascend|triton)\b"
DEVICE_WORD = r"(?i)(cuda|gpu|npu|ascend|triton|cubin|fatbin|managed|sm)(_\w+)?"
NATIVE = {path.relative_to(ROOT / "native").as_posix(): path.read_text() for path in ROOT.glob("native/**/*.[ch]*")}


class Import(NamedTuple):
    importer: str
    imported: str
    is_statement_in_function: bool


def module_name(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
MODULES = {*TREES, "kilnjit._core"}


def modules_named_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert node.level == 0, "relative imports would escape these tests"
        submodules = [f"{node.module}.{alias.name}" for alias in node.names]
        return [name if name in MODULES else node.module for name in submodules]
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "importlib.import_module":
        return [name.value for name in node.args if isinstance(name, ast.Constant)]
    return []


def imports_of(module):
    functions = [node for node in ast.walk(TREES[module]) if isinstance(node, ast.FunctionDef)]
    in_functions = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(TREES[module]):
        is_statement = isinstance(node, ast.stmt)  # The other kind of import is a call of importlib.import_module.
        for name in modules_named_by(node):
            if name.partition(".")[0] == "kilnjit":
                yield Import(module, name, is_statement and node in in_functions)


IMPORTS = [found for module in TREES for found in imports_of(module)]


def layer(module):
    return module.removeprefix("kilnjit.").partition(".")[0]


def is_general(module):
    return not re.match(VENDOR_FOLDER, module) and layer(module) not in PUBLIC_FOR_A_VENDOR


def decisions_by_device(tree):
    """Yield each comparison, `case`, look-up or prefix test that names a device, or a kind of binary for one."""
    for node in ast.walk(tree):
        is_test = isinstance(node, ast.Call) and re.search(r"\.(get|startswith|endswith)$", ast.unparse(node.func))
        if is_test or isinstance(node, ast.Compare | ast.MatchValue | ast.Subscript):
            texts = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant)]
            if any(isinstance(text, str) and re.fullmatch(DEVICE_WORD, text.lstrip(".")) for text in texts):
                yield ast.unparse(node)


def test_the_layers_are_all_that_the_root_has():
    assert {layer(module) for module in MODULES} == set(LAYERS)
    assert len(list((SOURCE / "kilnjit").glob("*.py*"))) <= 8


def test_nothing_imports_from_above_itself():
    assert [item for item in IMPORTS if LAYERS.index(layer(item.imported)) > LAYERS.index(layer(item.importer))] == []


def test_no_imports_form_a_circle():
    graph = {module: {item.imported for item in IMPORTS if item.importer == module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES


def test_the_cache_knows_no_toolchain_and_no_device():
    from_cache = {layer(item.imported) for item in IMPORTS if layer(item.importer) == "_cache"}
    assert from_cache and from_cache.isdisjoint(("_toolchains", "_devices"))


def test_general_code_imports_nothing_from_a_vendors_folder():
    found = {item[:2] for item in IMPORTS if is_general(item.importer) and re.match(VENDOR_FOLDER, item.imported)}
    assert found == {
        # These read what other libraries make: __cuda_array_interface__, torch_npu's tensors, and a cudaError_t.
        ("kilnjit._call.exporters", "kilnjit._devices.cuda.driver"),
        ("kilnjit._call.exporters", "kilnjit._devices.ascend.torch_npu"),
        ("kilnjit._devices.host.loader", "kilnjit._devices.cuda.driver"),
    }


@pytest.mark.parametrize(
    "code",
    [
        'if recipe.kind == "cubin": pass',
        'if "cuda" != name: pass',
        'x = memory in ("npu", "host")',
        'x = target == "npu_host"',
        'x = path.endswith(".fatbin")',
        'x = _devices.get("cuda")',
        'x = handlers["gpu"]',
        'match kind:\n case "gpu": pass',
    ],
)
def test_the_search_finds_each_way_to_decide_by_a_device(code):
    assert list(decisions_by_device(ast.parse(code)))


def test_general_code_decides_nothing_by_a_devices_name():
    found = [f"{name}: {text}" for name in filter(is_general, TREES) for text in decisions_by_device(TREES[name])]
    assert found == ["kilnjit._call.exporters: stream.device.type == 'cuda'"]  # It reads one of torch's streams.


def test_only_cudas_folder_of_the_core_sees_its_driver():
    outside = {file: text for file, text in NATIVE.items() if not file.startswith("core/cuda/")}
    assert [file for file, text in outside.items() if re.search(r'"core/cuda/(?!table\.h)|libcuda', text)] == []
    assert [file for file, text in outside.items() if file.startswith("core/") and "cuda/table.h" in text] == []


def test_the_core_imports_only_listed_modules_from_the_call_layer_or_below():
    assert [file for file, text in NATIVE.items() if "PyImport_Import" in text] == ["python/python.h"]
    assert [file for file, text in NATIVE.items() if re.search(r'(Module( \w+)?|imported\()\{"', text)] == [
        "python/modules.h"
    ]
    listed = dict(re.findall(r'Module (\w+)\{"(kilnjit[\w.]+)"', NATIVE["python/modules.h"]))
    assert listed and all(LAYERS.index(layer(module)) <= LAYERS.index("_call") for module in listed.values())
    for constant, name in re.findall(r'imported\(modules::(\w+), "(\w+)"', "".join(NATIVE.values())):
        assert constant not in listed or hasattr(importlib.import_module(listed[constant]), name)


def test_no_two_classes_share_a_name():
    names = [node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)]
    # The public Signature is what `compile()` shows of the model's.
    assert {name for name in names if names.count(name) > 1} == {"Signature"}


def test_the_native_core_knows_nothing_of_python():
    texts = {file: text for file, text in NATIVE.items() if file.startswith("core/")}
    assert texts
    assert [file for file, text in texts.items() if re.search(r'#include\s*[<"](Python\.h|python/)', text)] == []


def test_an_import_is_inside_a_function_only_where_that_spares_a_warm_start(cache, toolkit, stand_in):
    """The importer must be among the modules that some warm start needs, and what it imports must not be."""
    warm_start = """
        {}
        print(*(name for name in sys.modules if name.startswith("kilnjit")))
    """
    programs = [
        'kj.inline("int one(const char* text) { return 1; }").one(b"")',
        'kj.op(kj.inline("void copy(const float* x, float* y) { *y = *x; }").copy, "x[] -> y[]")',
        'kj.inline("__global__ void k() {}", "cuda", arch=90).kernel("k")._program.resolve("k", True)',
        'kj.inline("int one() { return 1; }", "cuda", arch=90).one()',
        'kj.inline("__global__ void k() {}", "cuda").kernel("k")(grid=1, block=1)',
        'kj.op(kj.inline("template <int N> void f(float* y) { *y = 1; }").f, "y[] ->", tune={"N": [1, 2]})',
        'kj._devices.get("ascend")  # As a call on the simulator does.',
        'kj.inline("int one() { return 1; }", "ascend", arch="dav-2201").one._program.resolve("one", False)',
    ]
    with_driver = {"LD_LIBRARY_PATH": stand_in.folder}
    loaded = []
    for program in programs:
        run(warm_start.format(program), env=with_driver)
        loaded.append(set(run(warm_start.format(program), env=with_driver).split()))

    def spares_a_warm_start(item):
        return any(item.importer in modules and item.imported not in modules for modules in loaded)

    in_functions = [item for item in IMPORTS if item.is_statement_in_function]
    needless = [f"{item.importer}: {item.imported}" for item in in_functions if not spares_a_warm_start(item)]
    assert not needless, "\n".join(needless)
