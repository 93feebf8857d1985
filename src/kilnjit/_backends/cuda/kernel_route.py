"""Builds a source's kernels with nvcc's own programs, but without the bodies and the headers that they do not use.

The text is preprocessed exactly as nvcc would do it, so every macro has its usual value. The pruner then keeps all of
the user's declarations, and the body of each function that device code could reach.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from kilnjit._backends.cuda import nvcc_steps
from kilnjit._backends.cuda.nvcc_steps import Command
from kilnjit._backends.cuda.tools import Nvcc
from kilnjit._backends.pruning import libraries, route
from kilnjit._backends.pruning.unit import Unit
from kilnjit._backends.workspace import FullBuildNeeded, Workspace
from kilnjit._bindings import glue
from kilnjit._recipe import queries
from kilnjit._system import log, parallel

# NVIDIA's front end uses these names in the code that it generates.
_IMPLICIT_NAMES = """
    dim3 uint3 size_t threadIdx blockIdx blockDim gridDim warpSize cudaStream_t cudaError_t cudaSuccess malloc free
    memcpy memset printf vprintf __cudaPushCallConfiguration
""".split()
_NAMES_FILE = "generated.names"


def try_compile(workspace: Workspace, nvcc: Nvcc, command: Sequence[str], source: str) -> bool:
    """Write what this nvcc command would. Return False if the full command must be run instead."""
    recipe = workspace.recipe
    if recipe.kind != "cubin" or recipe.entries is None:
        return False
    try:
        _compile(workspace, nvcc, command, source)
    except FullBuildNeeded as problem:
        log.info(f"{recipe.label} takes the full build: {problem}")
        workspace.log = ""
        workspace.commands.clear()
        return False
    return True


def _compile(workspace: Workspace, nvcc: Nvcc, command: Sequence[str], source: str) -> None:
    _check_suitable(workspace, command)
    variables, steps = nvcc_steps.list_steps(workspace, command)
    if steps["cudafe++"] or steps["-c"] or len(steps["-E"]) != len(steps["cicc"]):
        raise FullBuildNeeded("nvcc has unusual steps for these flags")
    units = [_unit(workspace, nvcc, step, source) for step in steps["-E"]]
    libraries.write_patterns(workspace, nvcc.host, units[0].command)
    workspace.write(_NAMES_FILE, "\n".join(_IMPLICIT_NAMES).encode())

    def run_steps() -> None:
        # The first run of cicc writes the module's id, which the runs for other targets read.
        for stage in (steps["cicc"][:1], steps["cicc"][1:], steps["ptxas"], steps["fatbinary"]):
            jobs = [functools.partial(workspace.run, step, variables=variables) for step in stage]
            parallel.side_by_side(*jobs)
        if not workspace.recipe.is_relocatable:
            nvcc_steps.check_calls(workspace, steps["cicc"], steps["ptxas"])

    parallel.side_by_side(*(unit.prepare for unit in units))
    route.compile_units(workspace, units, run_steps)


def _check_suitable(workspace: Workspace, command: Sequence[str]) -> None:
    recipe = workspace.recipe
    if reason := workspace.settings.why_full_build:
        raise FullBuildNeeded(reason)
    if not queries.of(recipe) and any(re.match(r"--?Werror", word) for word in command):
        raise FullBuildNeeded("dropping code can lead to a warning, which its flags make an error")
    if not (recipe.entries or glue.plain_requests(recipe.sources[0], kernels=True)):
        raise FullBuildNeeded("its only kernels may be templates that its host code instantiates")


def _unit(workspace: Workspace, nvcc: Nvcc, step: Command, source: str) -> Unit:
    flags = nvcc_steps.only_flags(step, source)
    route.check_compiler(nvcc.host, flags)
    # Making the toolkit a system folder puts it later in the search, which must not let another folder hide it.
    if not (workspace.settings.folders("CPATH") or any("isystem" in flag for flag in _users_flags(workspace))):
        flags = nvcc_steps.with_toolkit_as_system(flags)
    output = nvcc_steps.value_of(step, "-o")
    recipe = workspace.recipe
    # The glue names what was asked for. In a device link, another file may need any function.
    wants_only_named = queries.of(recipe) or (recipe.entries and not recipe.is_relocatable)
    options = ["--globals", _NAMES_FILE, "--for", "named-kernels" if wants_only_named else "kernels"]
    return Unit(workspace, [*nvcc.host.command, *flags], source, output, options)


def _users_flags(workspace: Workspace) -> list[str]:
    return [*workspace.recipe.flags, *workspace.recipe.host_flags]
