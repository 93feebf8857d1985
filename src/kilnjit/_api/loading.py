"""Loads a program's binaries, so that its functions and kernels share their variables wherever they can."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit import _backends
from kilnjit._api.binary import Binary
from kilnjit._api.program import Program
from kilnjit._recipe import template_args
from kilnjit._recipe.artifact import EntryPoint
from kilnjit._recipe.recipe import DROP_UNREACHABLE, Recipe
from kilnjit._system import counters, log
from kilnjit.errors import Error, InterruptedBuildError, MissingSymbolError, NotPrebuiltError

if TYPE_CHECKING:
    from kilnjit._backends.protocol import LoadedKernels, LoadedLibrary

# With these flags, the linker can drop each function and variable that the glue does not reach.
_SEPARABLE_FLAGS = ("-ffunction-sections", "-fdata-sections", "-fvisibility=hidden")


def load_function(program: Program, binary: Binary, entry: EntryPoint) -> tuple[Binary, EntryPoint, LoadedLibrary]:
    """Load a host function. If its library lacks a symbol, load it from a binary that has only the code it needs."""
    try:
        loaded, library = _load_host_code(program, binary)
    except MissingSymbolError as missing:
        if len(binary.artifact.report.entries) == 1:
            raise
        loaded, library = _load_reachable(program, binary, _recipe_of_one(binary.recipe, entry), missing)
    if loaded is not binary:
        by_name = {(other.name, other.overload): other for other in loaded.artifact.report.entries}
        entry = by_name[entry.name, entry.overload]
    return loaded, entry, library


def _load_host_code(program: Program, binary: Binary) -> tuple[Binary, LoadedLibrary]:
    """Load a library. If it lacks a symbol, load it without the code that no bound function reaches, such as `main`."""
    try:
        return binary, _load_library(program, binary)
    except MissingSymbolError as missing:
        return _load_reachable(program, binary, binary.recipe, missing)


def _load_reachable(
    program: Program, whole: Binary, recipe: Recipe, missing: MissingSymbolError
) -> tuple[Binary, LoadedLibrary]:
    recipe = recipe._replace(
        host_flags=(*recipe.host_flags, *_SEPARABLE_FLAGS), link_flags=(*recipe.link_flags, DROP_UNREACHABLE)
    )
    try:
        binary = program.derived_binary(recipe, whole)
    except NotPrebuiltError:
        raise missing from None
    return binary, _load_library(program, binary)


def _recipe_of_one(recipe: Recipe, entry: EntryPoint) -> Recipe:
    from kilnjit._bindings import glue

    name = template_args.join_name(entry.name, "", entry.overload)
    return recipe._replace(entries=(name,), entry_source=glue.source_of(entry, recipe))


def _load_library(program: Program, binary: Binary) -> LoadedLibrary:
    with program.load_lock.held():
        if binary.library is None:
            library = _backends.get(binary.recipe.backend).load_library(binary.artifact, binary.recipe)
            counters.loads.append(None)
            binary.library = library
            _warn_of_split_state(program, binary)
    return binary.library


def load_kernels(program: Program, binary: Binary, device: int) -> LoadedKernels:
    if binary.kernels is not None:
        return binary.kernels
    shared = _kernels_in_host_code(program, binary, device) if binary.state else None
    with program.load_lock.held():
        if binary.kernels is None:
            binary.is_within_host_code = shared is not None
            _warn_of_split_state(program, binary)
            binary.kernels = shared or _backends.get(binary.recipe.backend).load_kernels(binary.artifact, binary.recipe)
            counters.loads.append(None)
    return binary.kernels


def _kernels_in_host_code(program: Program, binary: Binary, device: int) -> LoadedKernels | None:
    """Return the host library's copy of the kernels, if the sources have host functions that could use their state."""
    from kilnjit._api import name_errors

    if not name_errors.has_host_functions(program.sources):
        return None
    try:
        host, library = _load_host_code(program, program.binary(False, 0, (), device, lambda: None))
    except InterruptedBuildError:
        raise
    except Error as error:  # A host function that is loaded later, after all, gets the warning about split state.
        log.info(f"the kernels of {binary.recipe.label} are loaded without its host code: {error}")
        return None
    if host.recipe.target != binary.recipe.target:
        return None
    return _backends.get(binary.recipe.backend).kernels_within(library, host.artifact, binary.artifact, binary.recipe)


def _warn_of_split_state(program: Program, binary: Binary) -> None:
    """Warn, once, if another loaded binary of the same source has a copy of one of this binary's variables."""
    if program.has_warned_of_split_state or not binary.state:
        return
    recipe = binary.recipe
    duplicated: set[str] = set()
    for other in program.binaries():
        if other is binary or not other.is_loaded or other.recipe.target != recipe.target:
            continue
        if recipe.sources[0] in other.recipe.sources or other.recipe.sources[0] in recipe.sources:
            duplicated |= other.state & binary.state
    if duplicated:
        program.has_warned_of_split_state = True
        names = ", ".join(sorted(duplicated)[:5])
        log.warn(
            f"{recipe.label} is built as a binary of its own, so it has its own copy of {names}. "
            "Pass such state as an argument, or reach it only through plain functions of the source file itself.",
        )
