"""A program that was written against a release keeps working. tests/releases has the interface of each."""

import importlib
import json

import pytest

from tests import interface
from tests.helpers import ROOT, run

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(params=sorted((ROOT / "tests/releases").glob("*.json")), ids=lambda path: path.stem)
def release(request):
    return json.loads(request.param.read_text())


def breaks(old, new):
    """Return the parameters that make a call which fitted the old ones fail, or mean something else."""
    if old is None:
        return []
    if new is None:
        return old
    old_positional = [item for item in old if item["kind"] in POSITIONAL]
    moved = [item for index, item in enumerate(old_positional) if new[index : index + 1] != [item]]
    lost = [item for item in old if item not in new]
    newly_required = [item for item in new if item not in old and item["default"] is None and "VAR" not in item["kind"]]
    return moved + lost + newly_required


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


def test_every_name_imports_from_the_module_that_defined_it(release):
    for path, old in release["names"].items():
        public_module, _, name = path.rpartition(".")
        if old["module"]:
            value = getattr(importlib.import_module(public_module), name)
            assert getattr(importlib.import_module(old["module"]), name) is value, path


def test_a_former_module_works_in_each_way_of_importing_it():
    code = """
        import kilnjit.torch
        import kilnjit.deploy.bundles
        from kilnjit import outputs
        from kilnjit.cli import main
        from kilnjit.library import load

        assert load is kj.load
        assert outputs.build is kj.build
        assert kilnjit.deploy.bundles.add_bundle is kj.add_bundle
        assert kilnjit.callables.Kernel is kj.Kernel
        assert kilnjit.torch.extensions.load is kilnjit.torch.load
        sys.argv[1:] = ["--version"]
        main()
    """
    assert run(code).startswith("kilnjit ")


def test_every_command_keeps_its_arguments_and_flags(release):
    today = interface.commands()
    for command, old in release["commands"].items():
        new = today[command]
        assert new["arguments"][: len(old["arguments"])] == old["arguments"], command
        assert set(old["flags"]) <= set(new["flags"]), command
        assert set(new["required"]) <= set(old["required"]), command


def test_every_option_and_variable_is_still_read(release):
    assert set(release["options"]) <= set(interface.options())
    assert set(release["variables"]) <= set(interface.variables())
