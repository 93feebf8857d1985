"""Imports go one way."""

import ast

from tests.helpers import ROOT

PACKAGE = ROOT / "src/kilnjit"
# Each layer may import those before it. A module that is not named here is in the first.
LAYERS = [
    set(),
    {"cache", "backends"},
    {"builder", "stable", "preludes", "recipes", "supply", "naming", "program", "reports", "results", "variables", "callables", "library"},
    {"outputs", "batches", "status"},
    {"ascend", "torch", "deploy"},
    {"captures"},
    {"cli", "__main__", "__init__"},
]  # fmt: skip
# Those made only when a variable, an argument or a kind of source asks for what lies above.
ON_DEMAND = {
    ("supply", "deploy"),
    ("batches", "deploy"),
    ("callables", "captures"),
    ("parcels", "torch"),
    ("arrays", "backends"),
}


def imports():
    """Each importer, what it imports, and whether that happens as the importer is imported."""
    for path in PACKAGE.rglob("*.py"):
        tree = ast.parse(path.read_text())
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("kilnjit"):
                for name in node.names:
                    part = f"{node.module}.{name.name}".split(".")[1]
                    yield path.relative_to(PACKAGE).parts[0].removesuffix(".py"), part, node in tree.body


def layer(name):
    return next((index for index, names in enumerate(LAYERS) if name in names), 0)


def test_nothing_imports_from_above_itself():
    upward = {
        (importer, imported, eager) for importer, imported, eager in imports() if layer(imported) > layer(importer)
    }
    assert upward == {(*pair, False) for pair in ON_DEMAND}


def test_the_cache_and_the_back_ends_do_not_know_each_other():
    assert not [pair for *pair, _ in imports() if set(pair) == {"cache", "backends"}]
