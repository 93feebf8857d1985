"""Where a binary comes from: a bundle, or else the cache and what lies behind it. Each use is recorded if asked."""

from __future__ import annotations

from collections.abc import Callable

from kilnjit import builder, counters, log
from kilnjit.artifact import Artifact
from kilnjit.errors import NotPrebuiltError, ToolchainError
from kilnjit.recipe import Recipe
from kilnjit.settings import Settings

added_bundles: list[str] = []


def bundle_paths(settings: Settings) -> list[str]:
    return [*settings.folders("KILNJIT_BUNDLE"), *added_bundles]


def from_bundles(recipe: Recipe, settings: Settings) -> tuple[Artifact | None, list[str]]:
    """The artifact, or else why each bundle cannot serve it."""
    if not (paths := bundle_paths(settings)):
        return None, []
    from kilnjit.deploy import bundles

    return bundles.find(paths, recipe, settings)


def obtain(recipe: Recipe, settings: Settings, before_build: Callable[[], None] = lambda: None) -> Artifact:
    artifact, misses = from_bundles(recipe, settings)
    try:
        if artifact:
            counters.hits.append(None)
        else:
            artifact = from_cache(recipe, settings, before_build, misses)
    except NotPrebuiltError:
        _record(recipe, settings)  # It is what the next bundle needs.
        raise
    _record(recipe, settings)
    return artifact


def from_cache(
    recipe: Recipe, settings: Settings, before_build: Callable[[], None] = lambda: None, misses: list[str] | None = None
) -> Artifact:
    """From the cache, the remote tier or, as far as KILNJIT_COMPILE allows, a compiler."""
    policy = settings.compile_policy

    def object_to(why: str) -> None:
        target = f" for {', '.join(recipe.target)}" if recipe.target else ""
        message = f"{recipe.label}{target} is not prebuilt: {'; '.join([*(misses or ()), why.rstrip('.')])}."
        if policy == "forbid":
            raise NotPrebuiltError(f"{message} KILNJIT_COMPILE=forbid refuses to build it.")
        log.warn(f"{message} It is being built now.")

    def check(why: Callable[[], str]) -> None:
        before_build()
        if policy != "allow":
            object_to(why())

    try:
        return builder.obtain(recipe, settings, check)
    except ToolchainError as error:
        if policy == "forbid":  # Without a compiler to name it, even the cache cannot be asked.
            check(lambda: f"the cache cannot be searched, since {error}")  # noqa: F821
        for miss in misses or ():
            error.add_note(f"It is not prebuilt either: {miss}.")
        raise


def _record(recipe: Recipe, settings: Settings) -> None:
    if path := settings.get("KILNJIT_RECORD"):
        from kilnjit.deploy import records

        records.add_recipe(path, recipe)
