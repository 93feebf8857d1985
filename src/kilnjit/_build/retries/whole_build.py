"""Runs one build. If needed, restarts it with the fallback compiler (nvcc for NVRTC), less pruning, or new objects."""

from __future__ import annotations

from collections.abc import Callable

from kilnjit._build import job_limit, lookup
from kilnjit._build.compilation import ATTEMPTS, Compilation
from kilnjit._build.lookup import OTHER_LIBRARY, OTHER_MEANING, REFUSED, KeyedRecipe
from kilnjit._cache.store import Store
from kilnjit._cpp import diagnostics
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state, log, parallel
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit._toolchains.setbacks import BodiesNeeded, FullBuildNeeded
from kilnjit.errors import (
    CompileError,
    InterruptedBuildError,
    OtherLibraryError,
    OtherMeaningError,
    SourceChangedError,
    ToolchainError,
)


class Build:
    """Builds a recipe after a cache miss. `obtain` returns the artifacts of related recipes, such as object files."""

    def __init__(self, keyed: KeyedRecipe, store: Store, obtain: Callable[[Recipe, Settings], Artifact]) -> None:
        self._keyed = keyed
        self._recipe = keyed.recipe
        self._store = store
        self._obtain = obtain

    def run(self) -> Artifact:
        """Compile and store. Use the fallback compiler if the first one fails, or if a cached hint says it will."""
        if reason := lookup.fallback_reason(self._keyed, self._store):
            return self._build_with_fallback(reason)
        compilation = Compilation([self._keyed], self._store)
        try:
            self._compile(compilation, self._store.settings)
        except CompileError as error:
            if not self._keyed.toolchain.fallback or isinstance(error, InterruptedBuildError):
                raise
            refusal = error
        else:
            return compilation.publish()[0]
        return self._retry_with_fallback(refusal)

    def _compile(self, compilation: Compilation, settings: Settings) -> None:
        """Compile. If pruning unused header code fails, retry with all function bodies, then without pruning."""
        try:
            return compilation.run(settings, self._consistent_objects(settings))
        except FullBuildNeeded as problem:
            if isinstance(problem, BodiesNeeded) and not settings.keeps_all_bodies:
                log.info(f"{self._recipe.label} is pruned again, keeping all bodies: {problem}")
                settings = settings._replace(keeps_all_bodies=True)
            else:
                log.info(f"{self._recipe.label} takes the full build: {problem}")
                settings = settings._replace(short_route_problem=str(problem))
        self._compile(compilation, settings)

    def _consistent_objects(self, settings: Settings) -> list[Artifact]:
        """Obtain each source's object file, in parallel. Retry if the compiles saw different versions of a header."""
        parts = self._recipe.parts()
        if not parts:
            return []
        jobs = job_limit.for_parts(self._recipe, settings)
        # pybind11's code takes the longest to compile, so start with the source that needs it.
        in_order = sorted(parts, key=lambda part: b"PYBIND11_MODULE" not in part.sources[0].text)
        for _ in range(ATTEMPTS):
            built = parallel.in_parallel(lambda part: self._obtain(part, settings), in_order, jobs)
            by_part = dict(zip(in_order, built, strict=True))
            objects = [by_part[part] for part in parts]
            _, conflict = file_state.merge(part.inputs for part in objects)
            if not conflict:
                return objects
        raise SourceChangedError(resolve(conflict or "", objects[0].links))

    def _retry_with_fallback(self, refusal: CompileError) -> Artifact:
        """Build with the fallback compiler, and cache a hint so that later builds skip the first compiler."""
        toolchain = self._keyed.toolchain
        log.info(f"{toolchain.name} cannot build {self._recipe.label}, so {toolchain.fallback} will try: {refusal}")
        reason = _fallback_reason(refusal)
        try:
            artifact = self._build_with_fallback(reason)
        except ToolchainError as missing:
            refusal.add_note(f"{toolchain.fallback} might build it, but {missing}")
            raise refusal from None
        except CompileError as error:
            if reason != REFUSED:
                error.add_note(f"{toolchain.name} was not used for {refusal}")
            raise
        # Write no hint after a crash (a failure with no error in the log): the first compiler may succeed next time.
        has_crashed = reason == REFUSED and "error" not in refusal.log
        if refusal._inputs is not None and not has_crashed:
            is_in_source = bool(diagnostics.errors(refusal.log)) and not diagnostics.is_in_binding(refusal)
            for_every_variant = reason != REFUSED or is_in_source
            lookup.write_fallback_hint(self._keyed, self._store, reason, refusal._inputs, for_every_variant)
        return artifact

    def _build_with_fallback(self, reason: str) -> Artifact:
        try:
            return self._obtain(self._keyed.fallback_recipe, self._store.settings)
        except CompileError as error:
            if reason != OTHER_LIBRARY or not _blames_users_code(error, self._recipe):
                raise
        # The fallback rejects the source. Go back to the first compiler, whose standard library the source needs.
        alone = self._keyed._replace(toolchain=self._keyed.toolchain._replace(fallback=""))
        compilation = Compilation([alone], self._store)
        compilation.run(self._store.settings)
        return compilation.publish()[0]


def _fallback_reason(refusal: CompileError) -> str:
    if isinstance(refusal, OtherLibraryError):
        return OTHER_LIBRARY
    return OTHER_MEANING if isinstance(refusal, OtherMeaningError) else REFUSED


def _blames_users_code(error: CompileError, recipe: Recipe) -> bool:
    """Say whether an error points at the user's files. A crash, or a fault in the compiler's set-up, does not."""
    if isinstance(error, InterruptedBuildError):
        return False
    places = (*(source.name for source in recipe.sources), *(f"{root}/" for root in recipe.roots))
    return any(line.startswith(places) and "error" in line for line in error.log.splitlines())
