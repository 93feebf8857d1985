"""Imports go only downward and never in a circle. Those inside functions and those for type checking count too."""

import ast
import graphlib
import re
from typing import NamedTuple

from tests.helpers import ROOT, run

SOURCE = ROOT / "src"
# Each of these may import only those before it. `kilnjit` is the root's own `__init__.py`.
LAYERS = """
    errors _core _system _call _recipe _formats _bindings _backends _cache _build _variables _capture _deploy _api _replay
    _tune _op _check ascend torch _cli kilnjit __main__
""".split()
PUBLIC_API = ("_api", "ascend", "torch")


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


def backend_of(module):
    match = re.match(r"kilnjit\._backends\.(cuda|ascend)\b", module)
    return match and match[1]


def test_the_layers_are_all_that_the_root_has():
    assert {layer(module) for module in MODULES} == set(LAYERS)
    assert len(list((SOURCE / "kilnjit").glob("*.py*"))) <= 8


def test_nothing_imports_from_above_itself():
    assert [item for item in IMPORTS if LAYERS.index(layer(item.imported)) > LAYERS.index(layer(item.importer))] == []


def test_no_imports_form_a_circle():
    graph = {module: {item.imported for item in IMPORTS if item.importer == module} for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES


def test_the_cache_knows_no_back_end():
    assert [item for item in IMPORTS if (layer(item.importer), layer(item.imported)) == ("_cache", "_backends")] == []


def test_only_the_public_api_imports_from_the_folder_of_a_device_back_end():
    from_outside = [item for item in IMPORTS if backend_of(item.imported) not in (None, backend_of(item.importer))]
    assert from_outside
    assert [item for item in from_outside if layer(item.importer) not in PUBLIC_API] == []


def test_only_a_device_back_end_and_the_public_api_compare_with_its_name():
    def comparisons(module):
        for node in ast.walk(TREES[module]):
            if isinstance(node, ast.Compare) and re.search(r"(backend|lang)\b.*'(cuda|ascend)'", ast.unparse(node)):
                yield module, ast.unparse(node)

    others = [module for module in TREES if not backend_of(module) and layer(module) not in PUBLIC_API]
    assert [found for module in others for found in comparisons(module)] == []


def test_the_native_core_knows_nothing_of_python():
    texts = {path.name: path.read_text() for path in (ROOT / "native/core").iterdir()}
    assert texts
    assert [file for file, text in texts.items() if re.search(r'#include\s*[<"](Python\.h|python/)', text)] == []


def test_an_import_is_inside_a_function_only_where_that_spares_a_warm_start(cache, toolkit):
    """The importer must be among the modules that some warm start needs, and what it imports must not be."""
    warm_start = """
        {}
        print(*(name for name in sys.modules if name.startswith("kilnjit")))
    """
    programs = [
        'kj.inline("int one(const char* text) { return 1; }").one(b"")',
        'kj.op(kj.inline("void copy(const float* x, float* y) { *y = *x; }").copy, "x[] -> y[]")',
        'kj.inline("__global__ void k() {}", "cuda", arch=90).kernel("k")._program.resolve("k", True)',
        'kj.inline("int one() { return 1; }", "ascend", arch="dav-2201").one._program.resolve("one", False)',
    ]
    loaded = []
    for program in programs:
        run(warm_start.format(program))
        loaded.append(set(run(warm_start.format(program)).split()))

    def spares_a_warm_start(item):
        return any(item.importer in modules and item.imported not in modules for modules in loaded)

    in_functions = [item for item in IMPORTS if item.is_statement_in_function]
    needless = [f"{item.importer}: {item.imported}" for item in in_functions if not spares_a_warm_start(item)]
    assert not needless, "\n".join(needless)
