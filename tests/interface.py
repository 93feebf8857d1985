"""Describes the public interface of the kilnjit that is installed.

At each release, `python -m tests.interface > tests/releases/NAME.json` records the part of it that the manual shows.
Later versions must keep that part.
"""

import ast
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
READERS = ("get", "switch", "number", "seconds", "words", "folders", "is_set")  # See _system/settings.py.
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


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
    if inspect.isclass(value):
        bases = [base.__name__ for base in value.__mro__[1:] if issubclass(base, Exception)]
        return {"members": members_of(value), "bases": bases}
    return {"parameters": parameters_of(value)}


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
            "argument_count": len(command.params) - len(options),
            "flags": sorted(flag for item in options for flag in item.opts),
            "required_count": sum(item.required for item in command.params),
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
    """Return the KILNJIT_ variables that the source passes to a function that reads the environment."""
    found = set()
    for path in Path(kilnjit.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(
                    func=ast.Attribute(attr=reader) | ast.Name(id=reader), args=[ast.Constant(str(name)), *_]
                ):
                    if reader in READERS and name.startswith("KILNJIT_"):
                        found.add(name)
    return sorted(found)


def shown_in(manual, interface):
    """Return the part of an interface that the code in a manual's text shows."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.S))
    words = set(re.findall(r"\w+", code)) | set(re.findall(r"(?<![\w-])--?[\w-]+", code))

    def shown_parameters(parameters):
        """A parameter whose name is not shown keeps only its position."""
        if parameters is None:
            return None
        kept = [item for item in parameters if item["name"] in words or item["kind"] != "KEYWORD_ONLY"]
        return [item if item["name"] in words and "KEYWORD" in item["kind"] else item | {"name": None} for item in kept]

    def shown_name(description):
        if "members" not in description:
            return {"parameters": shown_parameters(description["parameters"])}
        members = {name: shown_parameters(item) for name, item in description["members"].items() if name in words}
        return {"members": members, "bases": [base for base in description["bases"] if base in words]}

    return {
        "names": {name: shown_name(item) for name, item in interface["names"].items() if name.split(".")[-1] in words},
        "commands": {
            command: item | {"flags": [flag for flag in item["flags"] if flag in words]}
            for command, item in interface["commands"].items()
            if command.split()[-1] in words
        },
        "options": [name for name in interface["options"] if name in words],
        "variables": [name for name in interface["variables"] if name in words],
    }


if __name__ == "__main__":
    pages = [Path("README.md"), *(page for page in Path("docs").glob("*.md") if page.stem != "architecture")]
    today = {"names": names(), "commands": commands(), "options": options(), "variables": variables()}
    print(json.dumps(shown_in("\n".join(page.read_text() for page in pages), today), indent=1))
