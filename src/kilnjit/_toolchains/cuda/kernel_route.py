"""Builds a source's kernels by running nvcc's stages directly, on text from which unused code has been pruned.

The source is preprocessed exactly as nvcc would do it, so every macro has its usual value. The pruner then keeps all of
the user's declarations, and the body of each function that device code could reach.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from kilnjit._cpp import glue
from kilnjit._model import queries
from kilnjit._system import parallel
from kilnjit._toolchains.cuda import nvcc_stages
from kilnjit._toolchains.cuda.nvcc_stages import Command
from kilnjit._toolchains.cuda.tools import Nvcc
from kilnjit._toolchains.pruning import libraries, route
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.setbacks import FullBuildNeeded
from kilnjit._toolchains.workspace import Workspace

# NVIDIA's front end generates code that uses these names, so the pruner must keep their declarations.
_IMPLICIT_NAMES = """
    dim3 uint3 size_t threadIdx blockIdx blockDim gridDim warpSize cudaStream_t cudaError_t cudaSuccess malloc free
    memcpy memset printf vprintf __cudaPushCallConfiguration
""".split()
_NAMES_FILE = "generated.names"


def compile(workspace: Workspace, nvcc: Nvcc, command: Sequence[str], source: str) -> None:
    """Produce the same output as this nvcc command. Raise FullBuildNeeded if nvcc itself has to be run."""
    _check_suitable(workspace, command)
    stages = nvcc_stages.ask(workspace, command)
    if stages.cudafe or stages.compile_host or len(stages.preprocess) != len(stages.cicc):
        raise FullBuildNeeded("nvcc has unusual stages for these flags")
    units = [_unit(workspace, nvcc, stage, source) for stage in stages.preprocess]
    libraries.write_patterns(workspace, nvcc.host, units[0].command)
    workspace.write(_NAMES_FILE, "\n".join(_IMPLICIT_NAMES).encode())

    def run_stages() -> None:
        # The first cicc run writes the module id file, so it must finish before the runs for other targets start.
        for commands in (stages.cicc[:1], stages.cicc[1:], stages.ptxas, stages.fatbinary):
            jobs = [functools.partial(workspace.run, stage, variables=stages.variables) for stage in commands]
            parallel.side_by_side(*jobs)
        if not workspace.recipe.is_relocatable:
            nvcc_stages.check_calls(workspace, stages)

    parallel.side_by_side(*(unit.prepare for unit in units))
    route.compile_units(workspace, units, run_stages)


def _check_suitable(workspace: Workspace, command: Sequence[str]) -> None:
    recipe = workspace.recipe
    if reason := workspace.settings.why_full_build:
        raise FullBuildNeeded(reason)
    if not queries.of(recipe) and any(re.match(r"--?Werror", word) for word in command):
        raise FullBuildNeeded("pruning unused code can cause a warning, and -Werror would make that an error")
    if not (recipe.entries or glue.plain_requests(recipe.sources[0], kernels=True)):
        raise FullBuildNeeded("the source's only kernels may be templates that its host code instantiates")


def _unit(workspace: Workspace, nvcc: Nvcc, stage: Command, source: str) -> Unit:
    flags = nvcc_stages.only_flags(stage, source)
    route.check_compiler(nvcc.host, flags)
    recipe = workspace.recipe
    users_flags = (*recipe.flags, *recipe.host_flags)
    # -isystem moves the toolkit's headers later in the search order, so use it only if no user folder can shadow them.
    if not (workspace.settings.folders("CPATH") or any("isystem" in flag for flag in users_flags)):
        flags = nvcc_stages.with_toolkit_as_system(flags)
    output = nvcc_stages.value_of(stage, "-o")
    # Keep only the requested kernels, except in a device link, where another file may need any function.
    wants_only_named = queries.of(recipe) or (recipe.entries and not recipe.is_relocatable)
    options = ["--globals", _NAMES_FILE, "--for", "named-kernels" if wants_only_named else "kernels"]
    return Unit(workspace, [*nvcc.host.command, *flags], source, output, options)
