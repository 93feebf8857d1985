"""The fingerprint of Python functions that goes into the keys of torch.compile's caches."""

import json
import sys

import pytest

from kilnjit.torch._reached_state import ReachedState, fingerprint
from tests.helpers import write

MODULE = """
import enum, functools, time, torch, numpy as np
t, scale, dtype, axes, mode = time.time_ns(), np.float32(2), torch.half, {"a", "b"}, enum.Enum("Mode", "A B").A
weights = torch.rand(3)

@functools.cache
def helper(): return scale + 1

def make(big):
    if big: table = 1
    @torch.no_grad()
    def reference(x): return [x.t().to(dtype) * helper() * weights for _ in axes] if mode else table + reference(x)
    return reference
reference = make(False)
"""


def test_a_functions_identity_changes_with_what_it_computes_and_nothing_else():
    def identity(text):
        exec(text, module := {"__name__": "users"})
        return json.dumps(ReachedState(module["reference"]).code)

    assert identity(MODULE) == identity("\n\n" + MODULE)
    edits = [
        ("32(2)", "32(3)"),
        ("scale + 1", "scale - 1"),
        ("torch.half", "torch.float"),
        ('"b"', '"c"'),
        (").A", ").B"),
    ]
    assert len({identity(MODULE), *(identity(MODULE.replace(*edit)) for edit in edits)}) == 1 + len(edits)


@pytest.mark.parametrize(
    "text",
    [
        "class C:\n    w = [VALUE]\ndef reference(x): return C.w[0]",
        "class C:\n    w = np.full(1, VALUE)\ndef reference(x): return C.w[0]",
        "class C:\n    @functools.cached_property\n    def w(self): return VALUE\ndef reference(x): return C().w",
        "class C:\n    @staticmethod\n    @functools.cache\n    def w(): return VALUE\ndef reference(x): return C.w()",
        "class E(enum.Enum):\n    A = 0\n    def w(self): return VALUE\ndef reference(x, e=E.A): return e.w()",
        "class P(typing.NamedTuple):\n    def w(self): return VALUE\ndef reference(x, p=P()): return p.w()",
        "def reference(x): return reference.w\nreference.w = VALUE",
        "w = np.vectorize(lambda v: VALUE)\ndef reference(x): return w(x)",
        "sibling.K = VALUE\ndef reference(x): return sibling.w()",
        "sibling.K = VALUE\nw = sibling.w\ndef reference(x): return w()",
    ],
)
def test_a_functions_state_has_all_that_it_reaches_in_the_users_modules(project, monkeypatch, text):
    write(project, {"sibling.py": "def w(): return K"})
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "sibling", raising=False)

    def identity(value):
        imports = "import enum, functools, typing, sibling, numpy as np\n"
        exec(imports + text.replace("VALUE", value), module := {"__name__": "users"})
        found = ReachedState(module["reference"])
        assert not found.unreadable
        return json.dumps([found.code, found.state])

    assert identity("1") == identity("1") != identity("2")


@pytest.mark.parametrize(
    ("line", "is_unreadable"), [("import tests", True), ("from . import a", True), ("import numpy", False)]
)
def test_a_function_that_imports_the_users_code_cannot_be_compared(line, is_unreadable):
    exec(f"def reference(x):\n    {line}", module := {"__name__": "users"})
    assert bool(ReachedState(module["reference"]).unreadable) == is_unreadable


def test_a_module_that_was_loaded_by_its_path_counts_as_the_users():
    def state(value):
        exec(f"K = {value}\ndef w(): return K", helper := {"__name__": "in_no_table_of_modules"})
        exec("def reference(x): return w()", module := {"__name__": "users", "w": helper["w"]})
        return fingerprint(module["reference"])

    assert state(1) == state(1) != state(2)
