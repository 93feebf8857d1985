"""Retries one stage of a compile. The toolchain raises a Setback, and `_adjust` decides what to change next.

*Pruning* removes unused code to speed up a compile. A *worker* is a compiler process that serves many compiles.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from kilnjit._build.retries import debug_names, glue_repair
from kilnjit._cpp import diagnostics
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.recipe import Recipe
from kilnjit._system import log
from kilnjit._toolchains.setbacks import Adjustments, FullBuildNeeded, Reason, Setback
from kilnjit._toolchains.workspace import CompileUnit, Preprocess, Workspace
from kilnjit.errors import CompileError

T = TypeVar("T")

_MAX_ATTEMPTS = 64  # A safety limit, reached only if a header keeps changing or workers keep exiting.
_MAX_PRUNINGS = 3


class WorkspaceRetries:
    """Implements the `Retries` protocol of `_toolchains/workspace.py`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def repeat(self, attempt: Callable[[Adjustments], T], adjustments: Adjustments | None = None) -> T:
        workspace = self._workspace
        adjustments = adjustments or Adjustments()
        earlier_log = workspace.log
        earlier_commands = list(workspace.commands)
        setbacks: list[Setback] = []
        while len(setbacks) < _MAX_ATTEMPTS:
            try:
                return attempt(adjustments)
            except Setback as setback:
                setbacks.append(setback)
            if final_error := _adjust(adjustments, setbacks, workspace.recipe.label):
                raise final_error
            log.debug(f"a stage of {workspace.recipe.label} runs again: {setbacks[-1]}")
            workspace.log = earlier_log
            workspace.commands[:] = earlier_commands
        raise CompileError(f"{workspace.recipe.label} was not built in {_MAX_ATTEMPTS} attempts: {setbacks[-1]}.")

    def compile_with_glue(
        self, recipe: Recipe, compile: CompileUnit[T], preprocess: Preprocess | None, as_cpp20: CompileUnit[T] | None
    ) -> T:
        return glue_repair.compile_with_glue(self._workspace, recipe, compile, preprocess, as_cpp20)

    def with_debug_names(self, entries: Sequence[EntryPoint], compile: Callable[[str, str], bytes]) -> list[EntryPoint]:
        return debug_names.added_to(entries, self._workspace, compile)


def _adjust(adjustments: Adjustments, setbacks: Sequence[Setback], label: str) -> CompileError | None:
    """Update `adjustments` for the latest setback. Return None to retry, or else the error to raise."""
    setback = setbacks[-1]
    match setback.reason:
        case Reason.FAR_FLAGS_NEEDED:
            adjustments.far_flags = True
        case Reason.FAR_FLAGS_REFUSED:
            adjustments.far_flags = False
        case Reason.STATICS_ARE_SHARED:
            adjustments.shared_statics = setback.details
        case Reason.LIBRARIES_IN_WHEELS:
            adjustments.wheel_libraries += tuple(setback.details)
        case Reason.NAMES_WERE_PRUNED:  # A retry restores those declarations, so a repeated error is not from pruning.
            messages = [diagnostics.errors(each.error.log)[0].message for each in setbacks if each.error]
            if messages[-1] in messages[-2:-1]:
                return setback.error
            if len(messages) == _MAX_PRUNINGS:
                raise FullBuildNeeded("its pruned source gave a different error at each attempt")
        case Reason.KERNELS_NOT_PRUNABLE:
            log.info(f"{label} takes the full build: {setback.details}")
            adjustments.prunes_kernels = False
        case Reason.KERNELS_NOT_DEFERRABLE:
            adjustments.why_all_kernels = str(setback.details)
        case Reason.MODULE_NEEDS_HEADERS:
            adjustments.skips_headers = False
        case Reason.MODULE_NEEDS_TEMPLATES:
            adjustments.rewrites_module = False
        case Reason.INTEGER_TYPES_DIFFER:
            if adjustments.uses_own_integers:
                return setback.error
            adjustments.uses_own_integers = True
            # The next attempt has different headers, so earlier setbacks may not recur. Undo their workarounds.
            adjustments.needs_new_worker = False
            adjustments.uses_pch = True
            adjustments.trims_ptx = True
        case Reason.WORKER_CRASHED:  # An earlier compile may have corrupted the worker, so try one fresh worker.
            if adjustments.needs_new_worker:
                return setback.error
            adjustments.needs_new_worker = True
            adjustments.uses_pch = False
        case Reason.WORKER_RETIRED | Reason.PCH_IS_STALE:  # The worker has exited, so a retry gets a new one.
            pass
        case Reason.PCH_NOT_MADE:
            adjustments.uses_pch = False
        case Reason.TRIMMED_PTX_REFUSED:
            adjustments.trims_ptx = False
    return None
