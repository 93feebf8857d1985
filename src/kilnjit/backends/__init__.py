"""What a back end is. Each is a folder with the same few modules, imported when needed:

targets.py    choose(arch, settings, device) -> the target, where there is a device to build for
toolchain.py  find(recipe, settings, recall) -> Toolchain
compiler.py   compile(recipe, toolchain, workspace, objects) -> Output, and command(...) for the same as one command
loader.py     Module(artifact, recipe), whose plan(entry, dtypes) is what the call core needs

`objects` are the parts to link if the recipe has several sources, and otherwise its precompiled header, if any.
None of them knows the cache.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple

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
    fallback: str = ""  # The `compiler` to try if this one fails.


class Output(NamedTuple):
    binary: bytes
    suffix: str
    report: Report
    read: Set[str]  # Files whose content mattered.
    probed: Set[str]  # Paths where it mattered only whether a file was there.
    ptx: bytes | None = None


def module(backend: str, name: str) -> Any:
    return importlib.import_module(f"kilnjit.backends.{backend}.{name}")


def find_toolchain(recipe: Recipe, settings: Settings, recall: Recall) -> Toolchain:
    toolchain: Toolchain = module(recipe.backend, "toolchain").find(recipe, settings, recall)
    return toolchain._replace(anchors=toolchain.anchors | dict(recipe.framework.anchors if recipe.framework else ()))


def compile(recipe: Recipe, toolchain: Toolchain, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    output: Output = module(recipe.backend, "compiler").compile(recipe, toolchain, workspace, objects)
    return output
