"""A program that follows the manual of a release keeps working. tests/releases has what each manual shows."""

import json

import pytest

from tests import interface
from tests.helpers import ROOT


@pytest.fixture(params=sorted((ROOT / "tests/releases").glob("*.json")), ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def breaks(old, new):
    """Return the parameters that make a call which fitted the old ones fail, or mean something else."""
    if old is None:
        return []
    if new is None:
        return old
    # The manual has not shown the name of every parameter.
    old = [item if item["name"] else item | {"name": _name_at(new, index)} for index, item in enumerate(old)]
    old_positional = [item for item in old if item["kind"] in interface.POSITIONAL]
    moved = [item for index, item in enumerate(old_positional) if new[index : index + 1] != [item]]
    lost = [item for item in old if item not in new and "VAR" not in item["kind"]]
    lost += [item for item in old if item["kind"] not in {other["kind"] for other in new}]
    newly_required = [item for item in new if item not in old and item["default"] is None and "VAR" not in item["kind"]]
    return moved + lost + newly_required


def _name_at(parameters, index):
    return parameters[index]["name"] if index < len(parameters) else None


def test_the_comparison_notices_each_kind_of_break():
    def parameters(function):
        return interface.parameters_of(function)

    old = parameters(lambda a, b=1, *, c=2: None)
    assert not breaks(old, parameters(lambda a, b=1, d=0, *, e=3, c=2: None))
    assert breaks(old, parameters(lambda a, d=0, b=1, *, c=2: None))
    assert breaks(old, parameters(lambda a, b=1, *, c=3: None))
    assert breaks(old, parameters(lambda a, b=1: None))
    assert breaks(old, parameters(lambda a, b=1, *, c=2, e: None))


def test_every_name_keeps_its_parameters_members_and_bases(release):
    today = interface.names()
    for name, old in release["names"].items():
        new = today[name]
        assert breaks(old.get("parameters"), new.get("parameters")) == [], name
        assert set(old.get("bases", ())) <= set(new.get("bases", ())), name
        for member, parameters in old.get("members", {}).items():
            assert breaks(parameters, new["members"][member]) == [], f"{name}.{member}"


def test_every_command_keeps_its_arguments_and_flags(release):
    today = interface.commands()
    for command, old in release["commands"].items():
        new = today[command]
        assert new["argument_count"] >= old["argument_count"], command
        assert set(old["flags"]) <= set(new["flags"]), command
        assert new["required_count"] <= old["required_count"], command


def test_every_option_and_variable_is_still_read(release):
    assert set(release["options"]) <= set(interface.options())
    assert set(release["variables"]) <= set(interface.variables())
