"""Returns the artifact (binary) for a recipe (sources and flags) from a prebuilt bundle or a cache, or compiles it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from kilnjit._build import lookup
from kilnjit._cache.store import Store
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import counters
from kilnjit._system.settings import Settings
from kilnjit.errors import NotPrebuiltError, ToolchainError


def obtain(
    recipe: Recipe, settings: Settings, check_request: Callable[[], None] = lambda: None, *, use_bundles: bool = True
) -> Artifact:
    """Return the recipe's artifact, compiling only if no bundle or cache has it.

    `check_request` is called before a compile, and may raise an error for a mistake such as a wrong function name.
    """
    with _recording(recipe, settings):
        # 1. Look it up. Try bundles first: they need no compiler, whereas computing a cache key does.
        bundle_misses: list[str] = []
        if use_bundles:
            artifact, bundle_misses = lookup.in_bundles(recipe, settings)
            if artifact:
                return _count_hit(artifact)
        _ = settings.compile_policy  # Validates KILNJIT_COMPILE, even on a cache hit.
        store = Store(settings)
        try:
            keyed = lookup.key_recipe(recipe, store)
        except ToolchainError as error:
            from kilnjit._build import policy

            if settings.compile_policy == "forbid":
                check_request()
            raise policy.without_compiler(error, recipe, settings, bundle_misses) from None
        if artifact := lookup.in_cache(keyed, store):
            return _count_hit(artifact)
        if artifact := lookup.in_remote(keyed, store):
            return artifact

        from kilnjit._build import policy
        from kilnjit._build.retries.whole_build import Build
        from kilnjit._system import progress

        # 2. Apply KILNJIT_COMPILE. Report a mistaken request before "not prebuilt", as prebuilding would not fix it.
        check_request()
        policy.check(keyed, store, bundle_misses)

        # 3. Lock the key, and look again: the previous holder of the lock may have just built the artifact.
        with progress.showing(f"building {recipe.label}"), store.claim(keyed.key.name, recipe.label):
            if artifact := lookup.in_cache(keyed, store):
                return _count_hit(artifact)

            # 4. Compile and store. This may take several attempts; `retries/__init__.py` lists the reasons.
            return Build(keyed, store, obtain_unconditionally).run()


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
    """Like `obtain`, but for kilnjit's internal needs, such as one object file of a library or an entry for a bundle.

    Bundles, KILNJIT_COMPILE and KILNJIT_RECORD apply only to the user's own requests, so they are ignored here.
    """
    return obtain(recipe, settings.without("KILNJIT_COMPILE", "KILNJIT_RECORD"), use_bundles=False)


def _count_hit(artifact: Artifact) -> Artifact:
    counters.hits.add()
    return artifact


@contextlib.contextmanager
def _recording(recipe: Recipe, settings: Settings) -> Iterator[None]:
    """Add the recipe to the KILNJIT_RECORD file, from which bundles are built. Do so even if compiling is forbidden."""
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
