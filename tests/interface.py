"""Describes the public interface of the kilnjit that is installed.

At each release, `python -m tests.interface > tests/releases/NAME.json` records what later versions must keep.
"""

import dataclasses
import importlib
import inspect
import json
import re
from importlib.metadata import entry_points
from pathlib import Path

import typer

import kilnjit

PUBLIC_MODULES = ("kilnjit", "kilnjit.ascend", "kilnjit.torch")


def parameters_of(function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        {
            "name": item.name,
            "kind": item.kind.name,
            "default": None if item.default is item.empty else repr(item.default),
        }
        for item in parameters
    ]


def members_of(kind):
    """Return a class's public attributes, each with its parameters if it is a method."""
    names = [name for name in dir(kind) if not name.startswith("_") and not hasattr(Exception, name)]
    members = {name: parameters_of(getattr(kind, name)) for name in names}
    if dataclasses.is_dataclass(kind):
        members |= {field.name: None for field in dataclasses.fields(kind) if not field.name.startswith("_")}
    return members


def describe(value):
    description = {"module": getattr(value, "__module__", None)}
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
        return description | {"members": members_of(value), "bases": bases}
    return description | {"parameters": parameters_of(value)}


def names():
    modules = map(importlib.import_module, PUBLIC_MODULES)
    return {
        f"{module.__name__}.{name}": describe(getattr(module, name)) for module in modules for name in module.__all__
    }


def commands():
    (script,) = entry_points(group="console_scripts", name="kilnjit")
    found = {}

    def visit(path, command):
        options = [item for item in command.params if item.param_type_name == "option"]
        found[path] = {
            "arguments": [item.name for item in command.params if item not in options],
            "flags": sorted(flag for item in options for flag in item.opts),
            "required": sorted(item.name for item in command.params if item.required),
        }
        for name, subcommand in getattr(command, "commands", {}).items():
            visit(f"{path} {name}", subcommand)

    visit("kilnjit", typer.main.get_command(importlib.import_module(script.module).app))
    return found


def options():
    """Return the keywords of `load`, as its refusal of an unknown one lists them."""
    try:
        kilnjit.inline("", xxxxxxxx=1)
    except kilnjit.ArgumentError as error:
        return str(error).partition("The options are ")[2].rstrip(".").split(", ")
    raise AssertionError("an unknown option was accepted")


def variables():
    """Return the KILNJIT_ variables that the source reads by their whole names."""
    texts = (path.read_text() for path in Path(kilnjit.__file__).parent.rglob("*.py"))
    return sorted(
        {name for text in texts for name in re.findall(r'(?:get|switch|number|folders|is_set)\("(KILNJIT_\w+)"', text)}
    )


if __name__ == "__main__":
    print(
        json.dumps({"names": names(), "commands": commands(), "options": options(), "variables": variables()}, indent=1)
    )
