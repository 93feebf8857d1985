"""Compiles kernels from the device text that a binary carries. See _model/formats/device_text.py."""

from __future__ import annotations

import re

from kilnjit._cpp import demangling
from kilnjit._model.artifact import Report
from kilnjit._model.formats import device_text, modules
from kilnjit._model.formats.modules import DeviceModule
from kilnjit._model.recipe import LINK, Recipe
from kilnjit._system import log
from kilnjit._toolchains.cuda import short_route
from kilnjit._toolchains.cuda.on_demand.device_stages import CannotSplit, DeviceCompiler
from kilnjit._toolchains.cuda.tools import DeviceTools
from kilnjit._toolchains.pruning import pruner
from kilnjit._toolchains.setbacks import BodiesNeeded
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import CompileError, InterruptedBuildError


def compile(recipe: Recipe, tools: DeviceTools, workspace: Workspace) -> Output:
    """Return the modules for one kernel or for all. There are none if the one kernel cannot be compiled alone."""
    stages, texts = device_text.unpack_body(recipe)
    symbol = recipe.entries[0] if recipe.entries else ""
    if symbol and stages.kernels.get(symbol) is None:
        return Output(modules.pack([]), modules.SUFFIX, Report())
    settings = workspace.settings
    source = recipe.sources[0].name
    is_retry = settings.keeps_all_bodies or settings.short_route_problem
    if not is_retry:
        what = demangling.without_arguments(symbol) if symbol else "all the kernels"
        log.say(f"compiling {what} of {source} for sm_{' and sm_'.join(recipe.target)}")
    for name, content in stages.files.items():
        workspace.write(name, content.encode(errors="surrogateescape"))

    compiler = DeviceCompiler(workspace, tools.root, stages, recipe.target)
    try:
        found = _compile(compiler, workspace, texts, symbol)
    except InterruptedBuildError:
        raise
    except CompileError as error:
        if not compiler.is_pruned:
            raise _with_plain_paths(error) from None
        raise BodiesNeeded("its pruned source did not compile") from None
    wanted = {symbol} if symbol else set(stages.kernels)
    is_complete = wanted.issubset(name for module in found for name in module.symbols)
    if found and not is_complete and compiler.is_pruned:
        raise BodiesNeeded("its pruned source lacks a kernel")
    if symbol and not is_complete:
        found = []
    routes = ((source, "" if compiler.is_pruned else "it was not pruned"),)
    return Output(modules.pack(found), modules.SUFFIX, Report(log=workspace.log, routes=routes))


def _compile(
    compiler: DeviceCompiler, workspace: Workspace, texts: dict[str, bytes], symbol: str
) -> list[DeviceModule]:
    options = short_route.pruner_options("device-code") if compiler.is_pruned else ["--keep-all"]
    if workspace.settings.keeps_all_bodies:
        options.append("--all-bodies")
    marked = {}
    for name in compiler.ptx_names:
        whole = workspace.write(f"{name}.whole.ii", texts[name])
        workspace.run(pruner.command([*options, "--mark-kernels"], f"{name}.ii", [whole]))
        marked[name] = workspace.read(f"{name}.ii")
    try:
        return [compiler.one_kernel(marked, symbol)] if symbol else compiler.all_kernels(marked)
    except CannotSplit:
        return []


def _with_plain_paths(error: CompileError) -> CompileError:
    """Remove the names of the install's links, such as `_kj0/`. The folders that they stood for are gone."""
    return CompileError(re.sub(f"{LINK}/", "", str(error)), command=error.command, log=error.log)
