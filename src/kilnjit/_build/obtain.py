"""Obtains a recipe's artifact: finds it, or else applies the compile policy, claims the key, compiles and stores."""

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
        _ = settings.compile_policy  # Reading it reports a bad value, even if the cache has the artifact.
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

        # 2. Apply the compile policy. A mistake in the request comes first, since no bundle would cure it.
        check_request()
        policy.check(keyed, store, bundle_misses)

        # 3. Claim the key. The process that held the claim before may have built the artifact meanwhile.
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
