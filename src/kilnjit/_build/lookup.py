"""Computes a build's cache key, and looks for its binary in prebuilt bundles, the local cache and the remote cache.

A toolchain may have a fallback compiler: if NVRTC cannot build a source, nvcc is tried. The artifact is then stored
under the fallback compiler's key, and a small cache file, the *fallback hint*, redirects later look-ups to that key.
"""

import contextlib
from typing import Any, NamedTuple

from kilnjit import _toolchains
from kilnjit._cache.store import Key, Store, make_key
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import counters, file_state, log
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains.toolchain import Toolchain
from kilnjit.errors import ToolchainError

# The reasons that a fallback hint can record.
REFUSED = "refused"  # The first compiler cannot build the source.
OTHER_MEANING = "other meaning"  # The first compiler's code may behave differently from the fallback compiler's.
OTHER_LIBRARY = "other library"  # The standard libraries differ. If the fallback fails, the first compiler is used.


class KeyedRecipe(NamedTuple):
    """A recipe, the toolchain that builds it on this machine, and the resulting cache key."""

    recipe: Recipe
    toolchain: Toolchain[Any]
    key: Key

    @property
    def fallback_recipe(self) -> Recipe:
        return self.recipe._replace(compiler=self.toolchain.fallback)


def key_recipe(recipe: Recipe, store: Store) -> KeyedRecipe:
    toolchain = _toolchains.find_toolchain(recipe, store.settings, store.cached_probe)
    return KeyedRecipe(recipe, toolchain, make_key(recipe, toolchain.identity, toolchain.links))


def key_as_built(recipe: Recipe, store: Store) -> KeyedRecipe:
    """Like `key_recipe`, but use the fallback compiler if a hint says that the recipe needs it."""
    return follow_hint(key_recipe(recipe, store), store)


def in_bundles(recipe: Recipe, settings: Settings) -> tuple[Artifact | None, list[str]]:
    """Return the artifact from the first bundle that has it. On a miss, return None and each bundle's explanation."""
    if not settings.bundle_paths:
        return None, []
    from kilnjit._build import bundle_reader

    misses = []
    for bundle in bundle_reader.open_all(settings.bundle_paths):
        found = bundle.find(recipe, settings)
        if isinstance(found, Artifact):
            return found, []
        misses.append(f"{bundle.path} {found}")
    return None, misses


def in_cache(keyed: KeyedRecipe, store: Store) -> Artifact | None:
    if artifact := store.find(keyed.key):
        return artifact
    hinted = follow_hint(keyed, store)
    return None if hinted is keyed else store.find(hinted.key)


def in_remote(keyed: KeyedRecipe, store: Store) -> Artifact | None:
    """Fetch the artifact from the remote cache into the local cache."""
    if not store.settings.get("KILNJIT_REMOTE"):
        return None
    from kilnjit._cache.remote import Remote

    wanted = follow_hint(keyed, store)

    def fetch(built_as: KeyedRecipe) -> Artifact | None:
        for artifact in Remote(store.settings).entries(built_as.key):
            stored = import_artifact(wanted.recipe, built_as, artifact, store, "the remote cache had it")
            if isinstance(stored, Artifact):
                counters.hits.add()
                return stored._replace(cached=True)
        return None

    if artifact := fetch(wanted):
        return artifact
    if wanted.toolchain.fallback:
        # The uploader may have used the fallback compiler, so try its key too, if that compiler is installed here.
        with contextlib.suppress(ToolchainError):
            return fetch(key_recipe(wanted.fallback_recipe, store))
    return None


def import_artifact(
    recipe: Recipe, built_as: KeyedRecipe, artifact: Artifact, store: Store, reason: str
) -> Artifact | str:
    """Store an artifact that another machine has built, provided that all its inputs are the same here.

    This returns the stored artifact, or else the path of an input that differs.
    """
    changed, stamps = file_state.first_change(artifact.inputs, built_as.key.links, b"")
    if changed:
        return changed
    if built_as.recipe.compiler != recipe.compiler:
        # The other machine used the fallback compiler. Write a hint, so that later look-ups try that compiler's key.
        users_inputs = {
            path: state for path, state in artifact.inputs.items() if path.partition("/")[0] in recipe.links
        }
        write_fallback_hint(key_recipe(recipe, store), store, REFUSED, users_inputs, for_every_variant=False)
    log.info(f"{recipe.label}: {reason}")
    local = artifact._replace(links=built_as.key.links, path=None)
    return store.publish(built_as.key, local, stamps, reason, seconds=0.0)


def upload(key: Key, artifact: Artifact, settings: Settings) -> None:
    if settings.get("KILNJIT_REMOTE"):
        from kilnjit._cache.remote import Remote

        Remote(settings).offer(key, artifact)


def fallback_reason(keyed: KeyedRecipe, store: Store) -> str | None:
    """Say why the recipe needs the fallback compiler, if an earlier build has found that it does."""
    if not keyed.toolchain.fallback:
        return None
    for for_every_variant in (True, False):
        reason: str | None = store.read_hint(_hint_name(keyed, for_every_variant), keyed.key.links)
        if reason:
            return reason
    return None


def write_fallback_hint(
    keyed: KeyedRecipe, store: Store, reason: str, inputs: dict[str, str], for_every_variant: bool
) -> None:
    """Remember that the recipe needs the fallback compiler, for as long as these inputs stay as they are."""
    store.write_hint(_hint_name(keyed, for_every_variant), reason, inputs)


def _hint_name(keyed: KeyedRecipe, for_every_variant: bool) -> str:
    recipe = keyed.recipe._replace(entries=("*",)) if for_every_variant else keyed.recipe
    return f"fallback-{digest_of([recipe.facts(), keyed.toolchain.identity])}"


def follow_hint(keyed: KeyedRecipe, store: Store) -> KeyedRecipe:
    """Return the recipe keyed for the fallback compiler if a hint calls for that, and otherwise `keyed` itself."""
    if fallback_reason(keyed, store):
        # If the fallback compiler is no longer installed, let the build report the error.
        with contextlib.suppress(ToolchainError):
            return key_recipe(keyed.fallback_recipe, store)
    return keyed
