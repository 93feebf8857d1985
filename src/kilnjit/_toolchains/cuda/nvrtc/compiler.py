"""Compiles kernels with NVRTC, and reuses one precompiled header (PCH) for all instantiations of a template."""

from __future__ import annotations

import functools
import os
import re

from kilnjit._model.recipe import Recipe
from kilnjit._system.hashing import digest, digest_of
from kilnjit._toolchains.cuda.nvrtc import differences, host_code, options, worker_pool
from kilnjit._toolchains.cuda.nvrtc.attempt import Attempt, DeviceCode, NvrtcUnit
from kilnjit._toolchains.cuda.tools import Nvrtc
from kilnjit._toolchains.setbacks import Adjustments, Reason, Setback
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import CompileError, InterruptedBuildError, OtherLibraryError, OtherMeaningError

# An error that mentions one of these types may mean that the source relies on NVRTC's int64_t being `long long`.
_INTEGER_ERROR = r"int(64|ptr|max|_fast\d+|_least64)_t\b|\blong\b|<error-type>"
# A source with no includes needs kilnjit_as_nvcc.h only if it uses one of these names, or could form one with ##.
_NEEDS_AS_NVCC = rb"\b(NULL|atan2|copysign|fdim|fma|fmax|fmin|fmod|hypot|nextafter|pow|remainder)\b|##"
# Errors that kilnjit's headers raise on purpose where NVRTC would differ from nvcc. Each captures the offending name.
_PLANTED_ERRORS = (
    r"kilnjit_differs::(pow)",
    r'alias template "(std::array)"',
    r'function "(\w+)" matches the argument list:(?:\n .*)*?IfFloatAndInteger',
)


def compile(recipe: Recipe, nvrtc: Nvrtc, workspace: Workspace, head: str, bindings: str) -> DeviceCode:
    """Compile the recipe's only source. Raise OtherMeaningError if nvcc's result would behave differently."""
    must_match_nvcc = workspace.has_fallback
    if must_match_nvcc and nvrtc.nvcc_macros and (obstacle := host_code.find(recipe.sources[0].text)):
        message = f"{recipe.sources[0].name}(1): error: it has {obstacle}, which NVRTC cannot build"
        raise CompileError(message, log=message)
    unit = _make_unit(recipe, nvrtc, workspace, head, bindings)
    if must_match_nvcc:
        result = _compile_as_nvcc(unit, nvrtc, workspace)
    else:
        result = workspace.retries.repeat(functools.partial(_attempt, unit, nvrtc, workspace))
    workspace.expect_reads([f"{options.STDLIB}/kilnjit_marker.h"])
    return result


def _compile_as_nvcc(unit: NvrtcUnit, nvrtc: Nvrtc, workspace: Workspace) -> DeviceCode:
    """Compile the unit with NVRTC. Raise OtherMeaningError if the source may behave differently under nvcc."""
    result = None
    cause = ""
    adjustments = Adjustments()
    try:
        result = workspace.retries.repeat(functools.partial(_attempt, unit, nvrtc, workspace), adjustments)
        if adjustments.uses_own_integers and nvrtc.nvcc_macros:
            cause = "it compiles only with NVRTC's own int64_t, which is long long"
    except CompileError as error:
        cause = _cause_of_planted_error(error.log)
        if not cause:
            raise
    difference = differences.find(workspace, unit.flags, nvrtc.nvcc_macros)
    if cause and not difference:
        difference = differences.NvrtcDifference(cause, is_valid_alone=True)
    if difference:
        error_type = OtherLibraryError if difference.is_valid_alone else OtherMeaningError
        raise error_type(f"{workspace.recipe.label}: {difference.text}. compiler='nvrtc' accepts NVRTC's meaning.")
    assert result is not None
    return result


def _cause_of_planted_error(log: str) -> str:
    """Explain an error that kilnjit's own headers have caused, or return "" if the log has no such error."""
    if assertion := re.search(r'"kilnjit_differs: (.*?)"', log):
        return f"it uses {assertion[1]}, which differs under NVRTC"
    for pattern in _PLANTED_ERRORS:
        if name := re.search(pattern, log):
            return f"it uses {name[1]} in a way that differs under NVRTC"
    return ""


def _make_unit(recipe: Recipe, nvrtc: Nvrtc, workspace: Workspace, head: str, bindings: str) -> NvrtcUnit:
    (source,) = recipe.sources
    flags = options.for_recipe(recipe, nvrtc, workspace)
    other_flags = [flag for flag in flags if not flag.startswith("-I")]
    users_part_of_bindings = re.sub(r"#include <kilnjit/detail/bind_(std|defaults)\.h>", "", bindings)
    all_text = source.text + os.fsencode(" ".join([users_part_of_bindings, *other_flags]))

    # kilnjit_prelude.h costs a third of a small kernel's compile time, so skip it for a source without includes.
    # Using the CUDA runtime or offsetof counts as an include, because kilnjit_prelude.h declares them.
    has_extra_headers = head.count("#include") > 2  # `head` always has two includes: bind.h and the user's source.
    has_includes = has_extra_headers or bool(re.search(rb"include|import|embed|\bcuda[A-Z]|offsetof", all_text))
    if has_includes and any(os.path.exists(f"{folder}/crt/host_defines.h") for folder in nvrtc.includes):
        head = "#include <kilnjit_prelude.h>\n" + head
    if workspace.has_fallback:
        major, minor = nvrtc.version
        flags.append(f"-DCUDART_VERSION={major * 1000 + minor * 10}")  # nvcc defines this in every source.
        if has_includes or re.search(_NEEDS_AS_NVCC, all_text):
            head = "#include <kilnjit_as_nvcc.h>\n" + head
    head = "#include <kilnjit_marker.h>\n" + head
    if not has_includes and not re.search(rb"\b(tex|surf|CU|cuda)", all_text):
        flags.append("--minimal")  # Skips texture and runtime declarations, saving a sixth of a small compile.

    is_variant = any("<" in entry for entry in recipe.entries or ())
    is_plain_cubin = recipe.is_device_code and not recipe.is_relocatable
    use_pch = has_includes and is_variant
    return NvrtcUnit(flags, head, bindings, has_includes, use_pch, may_drop_variables=is_plain_cubin)


def _attempt(unit: NvrtcUnit, nvrtc: Nvrtc, workspace: Workspace, how: Adjustments) -> DeviceCode:
    if not how.uses_own_integers:  # Give NVRTC the integer types of nvcc.
        target_flag, *other_flags = unit.flags
        unit = unit._replace(flags=[target_flag, f"-I{options.STDLIB}/integers", *other_flags])
    unit = unit._replace(use_pch=unit.use_pch and how.uses_pch)
    unit = unit._replace(may_drop_variables=unit.may_drop_variables and how.trims_ptx)
    (source,) = workspace.recipe.sources
    pch_key = digest_of([unit.head, unit.flags, digest(source.text), workspace.links]) if unit.use_pch else None
    try:
        with worker_pool.borrow(nvrtc.library, workspace.settings, pch_key, how.needs_new_worker) as worker:
            outcome = Attempt(worker, workspace).run(unit)
    except InterruptedBuildError:
        raise
    except CompileError as crash:
        raise Setback(Reason.WORKER_CRASHED, crash) from None
    if isinstance(outcome, DeviceCode):
        return outcome
    if isinstance(outcome, Reason):
        raise Setback(outcome)
    if unit.has_includes and re.search(_INTEGER_ERROR, outcome.log):
        raise Setback(Reason.INTEGER_TYPES_DIFFER, outcome)
    raise outcome
