"""What a back end is. Each is a folder with the same few modules, imported when needed:

__init__.py   TYPES, its names for the dtypes of template arguments
targets.py    choose(arch, settings, device) and parse(text, origin) -> the target. The host has none
toolchain.py  find(recipe, settings, recall) -> Toolchain
doctor.py     checks(settings, recall) -> its lines of `kilnjit doctor`
compiler.py   compile(recipe, toolchain, workspace, objects) -> Output, and command(...) for the same as one command
loader.py     Module(artifact, recipe), whose plan(entry, dtypes) is what the call core needs

`objects` are the parts to link if the recipe has several sources, and otherwise its precompiled header, if any.
None of them knows the cache.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kilnjit import languages
from kilnjit.errors import ToolchainError

if TYPE_CHECKING:
    from kilnjit.artifact import Artifact, Report
    from kilnjit.backends.workspace import Workspace
    from kilnjit.recipe import Recipe
    from kilnjit.settings import Settings

# recall(question, probe) is probe()'s answer, remembered while the files that probe() lists stay the same.
Recall = Callable[[object, Callable[[], tuple[Any, Sequence[str]]]], Any]


class Toolchain(NamedTuple):
    name: str
    identity: dict[str, str]  # Its share of the key.
    anchors: dict[str, str]  # Its own folders, by link name, so that they can move too.
    tools: Any  # The back end's own.
    files: Sequence[str] = ()  # The programs and scripts whose content is in `identity`.
    fallback: str = ""  # The `compiler` to try if this one fails.


class Output(NamedTuple):
    binary: bytes
    suffix: str
    report: Report
    ptx: bytes | None = None


class Check(NamedTuple):
    name: str
    run: Callable[[], str]  # Says what it found, or raises an Error.
    required: bool  # What the user has asked for by name must work. The rest may be absent.


def types(backend: str) -> dict[str, str]:
    return dict(importlib.import_module(f"kilnjit.backends.{backend}").TYPES)


def module(backend: str, name: str) -> Any:
    return importlib.import_module(f"kilnjit.backends.{backend}.{name}")


def parse_target(text: str, origin: str) -> tuple[str, tuple[str, ...]]:
    """The back end that knows this target, and its name for it."""
    refusals = []
    for backend in (name for name in languages.backends() if name != "host"):
        try:
            return backend, module(backend, "targets").parse(text, origin)
        except ToolchainError as error:
            refusals.append(error)
    raise refusals[0]


def find_toolchain(recipe: Recipe, settings: Settings, recall: Recall) -> Toolchain:
    toolchain: Toolchain = module(recipe.backend, "toolchain").find(recipe, settings, recall)
    return toolchain._replace(anchors=toolchain.anchors | dict(recipe.framework.anchors if recipe.framework else ()))


def compile(recipe: Recipe, toolchain: Toolchain, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    output: Output = module(recipe.backend, "compiler").compile(recipe, toolchain, workspace, objects)
    return output
