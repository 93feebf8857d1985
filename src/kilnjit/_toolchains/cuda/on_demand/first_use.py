"""Compiles kernels from the device text that a binary carries. See _model/formats/device_text.py."""

from __future__ import annotations

import functools

from kilnjit._cpp import demangling
from kilnjit._model.artifact import Report
from kilnjit._model.formats import device_text, modules
from kilnjit._model.formats.device_text import DeviceStages
from kilnjit._model.formats.modules import DeviceModule
from kilnjit._model.recipe import Recipe
from kilnjit._system import log, parallel
from kilnjit._toolchains.cuda import short_route
from kilnjit._toolchains.cuda.on_demand.device_stages import CannotSplit, DeviceCompiler
from kilnjit._toolchains.cuda.tools import DeviceTools
from kilnjit._toolchains.pruning import pruner
from kilnjit._toolchains.setbacks import BodiesNeeded, FullBuildNeeded, giving_up_on_errors
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import CompileError


def compile(recipe: Recipe, tools: DeviceTools, workspace: Workspace) -> Output:
    """Return the modules for one kernel or for all. There are none if the one kernel cannot be compiled alone."""
    stages, texts = device_text.unpack_body(recipe)
    symbol = recipe.entries[0] if recipe.entries else ""
    if symbol and stages.kernels.get(symbol) is None:
        return Output(modules.pack([]), modules.SUFFIX, Report())
    settings = workspace.settings
    if not (settings.keeps_all_bodies or settings.short_route_problem):  # A retry says nothing.
        what = demangling.without_arguments(symbol) if symbol else f"all {len(stages.kernels)} kernels"
        log.say(f"compiling {what} of {recipe.sources[0].name} for sm_{' and sm_'.join(recipe.target)}")
    for name, content in stages.files.items():
        workspace.write(name, content.encode(errors="surrogateescape"))
    compiler = DeviceCompiler(workspace, tools.root, stages, recipe.target)
    is_pruned = stages.may_prune and not settings.why_full_build
    jobs = [functools.partial(_marked, workspace, name, texts[name], is_pruned) for name in compiler.ptx_names]
    if is_pruned:
        marked = dict(zip(compiler.ptx_names, parallel.side_by_side(*jobs), strict=True))
        with giving_up_on_errors("its pruned source did not compile", BodiesNeeded):
            found = _compile(compiler, stages, marked, symbol)
    else:
        try:
            marked = dict(zip(compiler.ptx_names, parallel.side_by_side(*jobs), strict=True))
            found = _compile(compiler, stages, marked, symbol, is_pruned=False)
        except FullBuildNeeded as problem:
            raise CompileError(f"{recipe.label}: {problem}.") from None
    routes = ((recipe.sources[0].name, "" if is_pruned else "it was not pruned"),)
    return Output(modules.pack(found), modules.SUFFIX, Report(log=workspace.log, routes=routes))


def _marked(workspace: Workspace, name: str, text: bytes, is_pruned: bool) -> bytes:
    options = short_route.pruner_options("device-code") if is_pruned else ["--keep-all"]
    if workspace.settings.keeps_all_bodies:
        options.append("--all-bodies")
    whole = workspace.write(f"{name}.whole.ii", text)
    pruner.run(workspace, [*options, "--mark-kernels"], f"{name}.ii", [whole])
    return workspace.read(f"{name}.ii")


def _compile(
    compiler: DeviceCompiler, stages: DeviceStages, texts: dict[str, bytes], symbol: str, is_pruned: bool = True
) -> list[DeviceModule]:
    try:
        found = [compiler.one_kernel(texts, symbol)] if symbol else compiler.all_kernels(texts)
    except CannotSplit:
        return []
    wanted = {symbol} if symbol else set(stages.kernels)
    if wanted.issubset(name for module in found for name in module.symbols):
        return found
    if is_pruned:
        raise BodiesNeeded("its pruned source lacks a kernel")
    return [] if symbol else found
