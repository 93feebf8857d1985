"""A schema is separate from the class that it stores, so these tests notice when a new field would be lost."""

import json

import pytest

from kilnjit._model.artifact import Declared, EntryPoint, Report, Variable, VariableUse
from kilnjit._model.formats import json_data, report, validation
from kilnjit._model.formats.recipe import StoredRecipe
from kilnjit._model.recipe import Framework, Recipe, Source
from kilnjit._model.signature import Default, Signature, Type


def full(kind, /, **fields):
    """Make a named tuple in which no field has its default."""
    assert fields.keys() == set(kind._fields)
    assert all(fields[name] != default for name, default in kind._field_defaults.items())
    return kind(**fields)


def through_text(data):
    return json.loads(json.dumps(data))


def test_every_field_of_a_recipe_is_stored():
    lists = "entries roots flags host_flags cpp_flags link_flags run_paths preprocessor files target features".split()
    recipe = full(
        Recipe,
        modes=("on demand",),
        attachment=b"device text",
        backend="cuda",
        kind="shared",
        sources=(full(Source, path="_kj0/a.cu", lang="cuda", text=b"\xff text"),),
        entry_source=1,
        std="c++20",
        compiler="nvcc",
        framework=full(Framework, abi="torch", links=(("_kjtorch", "/t"),), preprocessor=("-DA",), link_flags=("-lb",)),
        **{name: (name,) for name in lists},
    )
    data = through_text(json_data.of(StoredRecipe.of(recipe)))
    assert validation.load(StoredRecipe, data).to_recipe() == recipe._replace(attachment=b"")  # A binary holds that.


@pytest.mark.parametrize(
    "name, value",
    [("backend", None), ("home", "0"), ("home", True), ("flags", "-O2"), ("flags", [2]), ("framework", [])],
)
def test_a_stored_value_of_another_type_is_refused_by_name_and_not_converted(name, value):
    with pytest.raises(ValueError, match=rf"storedrecipe\.{name}"):
        validation.load(StoredRecipe, {"backend": "host", "kind": "shared", "sources": [], name: value})


def test_every_field_of_a_report_is_stored():
    element = Type("integer", "int", "int32", 4, 4)
    sizes = {"size": 4, "align": 16, "rank": 2, "extent": 8, "map_use": "loads"}
    type = full(Type, kind="tensor", text="T", dtype="f", const=True, elements=(element,), is_reference=True, **sizes)
    default = full(Default, position=1, text="1 + 1", packed=b"\2", symbol="d")
    signature = Signature(name="f", result=type, types=(type, type), names=("x", None), defaults=(default,))
    assert Signature._fields[5:] == ("fields", "struct_sizes")  # Only a plan has these, and no plan is stored.
    original = full(
        Report,
        entries=(
            full(
                EntryPoint,
                declared=Declared(("T",), ("int",), ("", "1 + 1")),
                name="f",
                overload="int",
                symbol="s",
                signature=signature,
                problem="none",
                tag="t",
            ),
        ),
        variables=(full(Variable, name="v", symbol="_Z1v", is_state=True),),
        variable_uses=(full(VariableUse, kernel="k()", variable="v", unit="u", access=1, holds_addresses=True),),
        kernels={"s": {"registers": 8}},
        command=("nvcc",),
        log="warning",
        routes=(("a.cu", ""), ("b.cpp", "the reason for a full build")),
    )
    assert report.from_json(through_text(report.to_json(original))) == original
