"""Obtains a recipe's artifact: finds it, or else applies the compile policy, claims the key, compiles and stores."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kilnjit._build import lookup
from kilnjit._build.lookup import OTHER_LIBRARY, OTHER_MEANING, REFUSED, KeyedRecipe
from kilnjit._build.policy import CompilePolicy
from kilnjit._cache.store import Store
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import counters, file_state, log
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit.errors import (
    CompileError,
    InterruptedBuildError,
    NotPrebuiltError,
    OtherLibraryError,
    OtherMeaningError,
    SourceChangedError,
    ToolchainError,
)

if TYPE_CHECKING:
    from kilnjit._build.compilation import Compilation


def obtain(
    recipe: Recipe, settings: Settings, check_request: Callable[[], None] | None = None, *, use_bundles: bool = True
) -> Artifact:
    """Return the recipe's artifact, and compile only if nothing else can supply it.

    `check_request` is called before a compile. It raises an error if it can tell that the request is a mistake.
    """
    with _recording(recipe, settings):
        # 1. Find it. Bundles come first because they need no compiler, whereas a cache key includes the compiler.
        bundle_misses: list[str] = []
        if use_bundles:
            artifact, bundle_misses = lookup.in_bundles(recipe, settings)
            if artifact:
                return _count_hit(artifact)
        policy = CompilePolicy(recipe, settings, bundle_misses, check_request)
        store = Store(settings)
        try:
            keyed = lookup.key_recipe(recipe, store)
        except ToolchainError as error:
            raise policy.explain_missing_compiler(error) from None
        if artifact := lookup.in_cache(keyed, store):
            return _count_hit(artifact)
        if artifact := lookup.in_remote(keyed, store):
            return artifact

        from kilnjit._build.compilation import Compilation
        from kilnjit._system import progress

        # 2. Apply the compile policy, which may warn or refuse.
        policy.check(lambda: lookup.why_missing(keyed, store))

        # 3. Claim the key. The process that held the claim before may have built the artifact meanwhile.
        with progress.showing(f"building {recipe.label}"), store.claim(keyed.key.name, recipe.label):
            if artifact := lookup.in_cache(keyed, store):
                return _count_hit(artifact)

            # 4. Compile. The fallback compiler is used if a hint calls for it, or if the first compiler refuses.
            if reason := lookup.fallback_reason(keyed, store):
                return _build_with_fallback(keyed, store, reason)
            compilation = Compilation([keyed], store)
            try:
                _compile(compilation, recipe, settings)
            except CompileError as error:
                if not keyed.toolchain.fallback or isinstance(error, InterruptedBuildError):
                    raise
                refusal = error
            else:
                # 5. Store it.
                return compilation.publish()[0]
            return _retry_with_fallback(keyed, store, refusal)


def find(recipe: Recipe, settings: Settings) -> Artifact | None:
    """Return the recipe's artifact if a bundle or the local cache has it."""
    artifact, _ = lookup.in_bundles(recipe, settings)
    if artifact is None:
        store = Store(settings)
        with contextlib.suppress(ToolchainError):
            artifact = lookup.in_cache(lookup.key_recipe(recipe, store), store)
    if artifact is None:
        return None
    _record(recipe, settings)
    return _count_hit(artifact)


def obtain_unconditionally(recipe: Recipe, settings: Settings) -> Artifact:
    """Obtain what no program has asked for directly, such as one object of a library or an entry of a new bundle.

    Bundles, the compile policy and the record are about a program's own requests, so none of them applies.
    """
    return obtain(recipe, settings.without("KILNJIT_COMPILE", "KILNJIT_RECORD"), use_bundles=False)


def _count_hit(artifact: Artifact) -> Artifact:
    counters.hits.add()
    return artifact


@contextlib.contextmanager
def _recording(recipe: Recipe, settings: Settings) -> Iterator[None]:
    """Add the recipe to the record if it is obtained, or if its compile is forbidden: the next bundle needs both."""
    try:
        yield
    except NotPrebuiltError:
        _record(recipe, settings)
        raise
    _record(recipe, settings)


def _record(recipe: Recipe, settings: Settings) -> None:
    if path := settings.get("KILNJIT_RECORD"):
        from kilnjit._build import record_writer

        record_writer.add_recipe(path, recipe)


def _compile(compilation: Compilation, recipe: Recipe, settings: Settings) -> None:
    """Compile the recipe. If the short route fails with it, prune less, and in the end take the full build."""
    from kilnjit._toolchains.workspace import BodiesNeeded, FullBuildNeeded

    try:
        compilation.run(settings, _obtain_consistent_parts(recipe, settings))
        return
    except FullBuildNeeded as problem:
        if isinstance(problem, BodiesNeeded) and not settings.keeps_all_bodies:
            log.info(f"{recipe.label} is pruned again, keeping all bodies: {problem}")
            settings = settings._replace(keeps_all_bodies=True)
        else:
            log.info(f"{recipe.label} takes the full build: {problem}")
            settings = settings._replace(short_route_problem=str(problem))
    _compile(compilation, recipe, settings)


def _obtain_consistent_parts(recipe: Recipe, settings: Settings) -> list[Artifact]:
    """Obtain the objects of several sources, in parallel. Most recipes with a single source have none.

    This tries again if an edit has left the objects with different versions of a header.
    """
    from kilnjit._build import compilation, job_limit
    from kilnjit._system import parallel

    if not recipe.parts():
        return []
    jobs = job_limit.for_parts(recipe, settings)
    for _ in range(compilation.ATTEMPTS):
        objects = parallel.in_parallel(lambda part: obtain_unconditionally(part, settings), recipe.parts(), jobs)
        _, conflict = file_state.merge(part.inputs for part in objects)
        if not conflict:
            return objects
    raise SourceChangedError(resolve(conflict or "", objects[0].links))


def _retry_with_fallback(keyed: KeyedRecipe, store: Store, refusal: CompileError) -> Artifact:
    """Build what the first compiler has refused with the fallback compiler, and leave a hint for later builds."""
    from kilnjit._cpp import repair

    toolchain = keyed.toolchain
    log.info(f"{toolchain.name} cannot build {keyed.recipe.label}, so {toolchain.fallback} will try: {refusal}")
    reason = _fallback_reason(refusal)
    try:
        artifact = _build_with_fallback(keyed, store, reason)
    except ToolchainError as missing:
        refusal.add_note(f"{toolchain.fallback} might build it, but {missing}")
        raise refusal from None
    except CompileError as error:
        if reason != REFUSED:
            error.add_note(f"{toolchain.name} was not used for {refusal}")
        raise
    # No hint is left after a crash, since the compiler may well succeed next time. A crash logs no error.
    has_crashed = reason == REFUSED and "error" not in refusal.log
    if refusal._inputs is not None and not has_crashed:
        for_every_variant = reason != REFUSED or repair.is_in_the_source(refusal)
        lookup.write_fallback_hint(keyed, store, reason, refusal._inputs, for_every_variant)
    return artifact


def _fallback_reason(refusal: CompileError) -> str:
    if isinstance(refusal, OtherLibraryError):
        return OTHER_LIBRARY
    return OTHER_MEANING if isinstance(refusal, OtherMeaningError) else REFUSED


def _build_with_fallback(keyed: KeyedRecipe, store: Store, reason: str) -> Artifact:
    """Obtain the artifact from the fallback compiler. For OTHER_LIBRARY, use the first if that rejects the source."""
    try:
        return obtain_unconditionally(keyed.fallback_recipe, store.settings)
    except CompileError as error:
        if reason != OTHER_LIBRARY or not _blames_users_code(error, keyed.recipe):
            raise
    return _build_without_fallback(keyed, store)


def _blames_users_code(error: CompileError, recipe: Recipe) -> bool:
    """Say whether an error points at the user's files. A crash, or a fault in the compiler's set-up, does not."""
    if isinstance(error, InterruptedBuildError):
        return False
    places = (*(source.name for source in recipe.sources), *(f"{root}/" for root in recipe.roots))
    return any(line.startswith(places) and "error" in line for line in error.log.splitlines())


def _build_without_fallback(keyed: KeyedRecipe, store: Store) -> Artifact:
    """Build with the first compiler, and let it give the source its own meaning."""
    from kilnjit._build.compilation import Compilation

    compilation = Compilation([keyed._replace(toolchain=keyed.toolchain._replace(fallback=""))], store)
    compilation.run(store.settings)
    return compilation.publish()[0]
