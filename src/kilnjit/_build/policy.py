"""Applies KILNJIT_COMPILE, which decides whether a cache miss compiles silently, compiles with a warning, or fails."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit._build import lookup
from kilnjit._cache import explain
from kilnjit._cache.store import Store
from kilnjit._model.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.settings import Settings
from kilnjit.errors import Error, NotPrebuiltError, ToolchainError

_FORBIDDEN = "KILNJIT_COMPILE=forbid refuses to build it."


def check(keyed: lookup.KeyedRecipe, store: Store, bundle_misses: Sequence[str]) -> None:
    """Warn or raise, per KILNJIT_COMPILE. `bundle_misses` says why each prebuilt bundle lacks the binary."""
    if store.settings.compile_policy == "allow":
        return
    why_missing = explain.why_built(store, lookup.follow_hint(keyed, store).key)
    message = _not_prebuilt(keyed.recipe, bundle_misses, why_missing)
    if store.settings.compile_policy == "forbid":
        raise NotPrebuiltError(f"{message} {_FORBIDDEN}")
    log.warn(f"{message} It is being built now.")


def without_compiler(error: ToolchainError, recipe: Recipe, settings: Settings, bundle_misses: list[str]) -> Error:
    """Return the error for a missing compiler. The cache cannot help, since computing a key needs the compiler."""
    if settings.compile_policy == "forbid":
        message = _not_prebuilt(recipe, bundle_misses, f"the cache cannot be searched, since {error}")
        return NotPrebuiltError(f"{message} {_FORBIDDEN}")
    for miss in bundle_misses:
        error.add_note(f"It is not prebuilt either: {miss}.")
    return error


def _not_prebuilt(recipe: Recipe, bundle_misses: Sequence[str], why: str) -> str:
    subject = f"{recipe.label} for {', '.join(recipe.target)}" if recipe.target else recipe.label
    reasons = "; ".join([*bundle_misses, why.rstrip(".")])
    return f"{subject} is not prebuilt: {reasons}."
