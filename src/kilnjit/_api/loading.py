"""Loads the shared libraries and cubins that were built from a Program (a set of sources and options)."""

from __future__ import annotations

from collections.abc import Callable

from kilnjit import _devices
from kilnjit._api.binary import Binary
from kilnjit._api.program import Program
from kilnjit._model import template_args
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.recipe import Recipe
from kilnjit._system import log
from kilnjit._variables.instance import Instance
from kilnjit.errors import Error, InterruptedBuildError, MissingSymbolError


def load_function(program: Program, binary: Binary, entry: EntryPoint) -> tuple[Binary, EntryPoint, Instance]:
    """Load a host function. If its binary has an undefined symbol, load a rebuild without the unreachable code."""

    def recipe_of_one() -> Recipe:
        from kilnjit._cpp import glue

        name = template_args.join_name(entry.name, "", entry.overload)
        return binary.recipe._replace(entries=(name,), entry_source=glue.source_of(entry, binary.recipe))

    has_others = len(binary.artifact.report.entries) > 1
    loaded, instance = _load_host_code(program, binary, recipe_of_one if has_others else None)
    if loaded is not binary:
        entry = loaded.entry(entry.name, entry.overload)
    return loaded, entry, instance


def _load_host_code(
    program: Program, binary: Binary, of_one: Callable[[], Recipe] | None = None
) -> tuple[Binary, Instance]:
    def load_smaller(recipe: Recipe) -> tuple[Binary, Instance]:
        smaller = program.derived_binary(recipe, binary)
        return smaller, _load(program, smaller)

    try:
        return binary, _load(program, binary)
    except MissingSymbolError as missing:
        from kilnjit._build.retries import missing_symbols

        return missing_symbols.load_less(missing, binary.recipe, of_one, load_smaller)


def _load(program: Program, binary: Binary) -> Instance:
    if binary.instance is None:
        binary.instance = program.state.load(binary.recipe, binary.artifact, binary.options.meaning)
    return binary.instance


def load_kernels(program: Program, binary: Binary, device: int) -> Instance:
    if binary.instance is None and _may_run_from_host_code(program, binary):
        within = _kernels_in_host_code(program, binary, device)
        with program.state.lock.held():
            binary.instance = binary.instance or within
    return _load(program, binary)


def _may_run_from_host_code(program: Program, binary: Binary) -> bool:
    """Say whether to launch the kernels embedded in the host functions' shared library, instead of loading a cubin.

    A cubin would have a second copy of the `__device__` variables, and the two copies would need keeping in sync.
    """
    has_state = any(variable.is_state for variable in binary.artifact.report.variables)
    cubin_holds_variables = any(not instance.is_host_code for instance in program.state.with_variables[:1])
    if not has_state or cubin_holds_variables or binary.recipe.entries:
        return False
    from kilnjit._api import name_errors

    return name_errors.has_host_functions(program.sources)


def _kernels_in_host_code(program: Program, binary: Binary, device: int) -> Instance | None:
    try:
        host, instance = _load_host_code(program, program.binary(False, 0, (), device))
    except InterruptedBuildError:
        raise
    except Error as error:
        log.info(f"the host code of {binary.recipe.label} failed to build or load, so only its kernels load: {error}")
        return None
    if host.recipe.target != binary.recipe.target:
        return None
    platform = _devices.for_recipe(binary.recipe)
    kernels = platform.kernels_within(instance.library, host.artifact, binary.artifact, binary.recipe)
    if kernels is None:
        return None
    within = Instance(binary.recipe, binary.artifact, kernels)
    within.within = instance
    within.meaning = instance.meaning
    return within
