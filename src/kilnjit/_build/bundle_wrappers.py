"""Records compiler wrapper scripts in a bundle of prebuilt binaries, so that editing one makes the bundle stale.

When a bundle is loaded, only the wrappers of compilers installed on this machine are compared. No compiler is run.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains.host import toolchain as host
from kilnjit._toolchains.host import wrappers

_VARIABLES = ("CC", "CXX", "CUDACXX", "NVCC_CCBIN")
# A wrapper's interpreter reads files in these folders. Those files differ on every machine, so they are ignored.
_SYSTEM_FOLDERS = ("/bin/", "/etc/", "/lib", "/usr/bin/", "/usr/lib", "/usr/share/")


def present(recipe: Recipe, settings: Settings) -> dict[str, wrappers.Wrappers]:
    """Return the wrappers of each installed compiler, keyed by the variable or option that selects the compiler."""
    commands = {name: host.command_in(name, settings) for name in _VARIABLES}
    if recipe.framework:
        commands["PYTORCH_NVCC"] = host.command_in("PYTORCH_NVCC", settings)
    if "/" in recipe.compiler:
        commands["compiler="] = [recipe.compiler]
    return {
        name: wrappers.read(command, settings)
        for name, command in commands.items()
        if command and settings.which(command[0])
    }


def describe(recipe: Recipe, artifact: Artifact, settings: Settings) -> dict[str, Any]:
    """Describe the wrappers for storing in a bundle. Scripts may hold secrets, so only digests are stored."""
    configuration = {
        path: state.removeprefix(file_state.TOOL)
        for path, state in artifact.inputs.items()
        if state.startswith(file_state.TOOL) and path.startswith("/") and not path.startswith(_SYSTEM_FOLDERS)
    }
    found = present(recipe, settings)
    return {
        name: _describe_one(wrapped) | {"files": configuration} for name, wrapped in found.items() if wrapped.scripts
    }


def change(recorded: Mapping[str, Any], found: Mapping[str, wrappers.Wrappers]) -> str:
    """Describe a difference between the `recorded` and `found` wrappers that could change the code, or return ""."""
    for name, wrapped in found.items():
        old = recorded.get(name, {"flags": "", "scripts": {}})
        new = _describe_one(wrapped)
        for path in wrapped.scripts:
            script = os.path.basename(path)
            if old["scripts"].get(script) not in (None, new["scripts"][script]):
                return f"{path} changed"
        if new["flags"] != old["flags"]:
            return f"the flags that {name} adds through a wrapper changed"
        if wrapped.scripts and new["scripts"] == old["scripts"]:
            for variable, value in new["variables"].items():
                if old["variables"].get(variable) != value:
                    return f"the variable {variable}, which the wrapper in {name} reads, changed"
            for path, state in old["files"].items():
                if file_state.digest_file(path) not in (state, file_state.ABSENT):
                    return f"{path} changed"
    return ""


def _describe_one(wrapped: wrappers.Wrappers) -> dict[str, Any]:
    flags = wrapped._replace(command=()).code_flags()
    return {
        "scripts": {os.path.basename(path): digest_of(text) for path, text in wrapped.scripts.items()},
        "flags": digest_of(flags) if flags else "",
        # Treat all absolute paths as equal: $HOME, say, may differ between machines and still hold the same files.
        "variables": {name: digest_of("/" if value[:1] == "/" else value) for name, value in wrapped.variables.items()},
    }
