"""From a Recipe to an Artifact: the one place where the cache and the back ends meet."""

from __future__ import annotations

import time
from collections.abc import Callable

from kilnjit import backends, counters, log
from kilnjit.artifact import Artifact
from kilnjit.backends import Toolchain
from kilnjit.cache import notes
from kilnjit.cache.store import Key, Store, make_key
from kilnjit.errors import CompileError, InterruptedBuildError, ToolchainError
from kilnjit.recipe import Recipe, digest_of
from kilnjit.settings import Settings


def obtain(recipe: Recipe, settings: Settings, before_build: Callable[[], None] = lambda: None) -> Artifact:
    """Return the recipe's artifact, building it only if no process has."""
    store = Store(settings)
    toolchain = backends.find_toolchain(recipe, settings, store.recall)
    key = make_key(recipe, toolchain.identity, toolchain.anchors)

    def existing() -> Artifact | None:
        if artifact := store.find(key):
            counters.hits.append(None)
            return artifact
        if toolchain.fallback and any(notes.read(store.roots, _fallback_note(recipe, toolchain))):
            return obtain(recipe._replace(compiler=toolchain.fallback), settings, before_build)
        return None

    if artifact := existing():
        return artifact
    before_build()
    with log.progress(f"building {recipe.label}"), store.claim(key.name, recipe.label):
        # Another process may have finished while this one waited.
        return existing() or _build_or_fall_back(recipe, toolchain, store, key)


def _fallback_note(recipe: Recipe, toolchain: Toolchain) -> str:
    """The note that this source needs the other compiler, whichever variant is asked for."""
    return f"fallback-{digest_of([recipe._replace(entries=()).facts(), toolchain.identity])}"


def _build_or_fall_back(recipe: Recipe, toolchain: Toolchain, store: Store, key: Key) -> Artifact:
    try:
        return _build(recipe, toolchain, store, key)
    except CompileError as error:
        if not toolchain.fallback or isinstance(error, InterruptedBuildError):
            raise
        first = error
    log.info(f"{toolchain.name} cannot build {recipe.label}, so {toolchain.fallback} will try: {first}")
    try:
        artifact = obtain(recipe._replace(compiler=toolchain.fallback), store.settings)
    except ToolchainError as missing:
        first.add_note(f"{toolchain.fallback} might build it, but {missing}")
        raise first from None
    notes.write(store.roots, _fallback_note(recipe, toolchain), b"1")
    return artifact


def _build(recipe: Recipe, toolchain: Toolchain, store: Store, key: Key) -> Artifact:
    from kilnjit import jobs, processes, stable
    from kilnjit.cache import explain

    settings = store.settings
    _ = settings.cache_bytes, settings.cache_files  # A bad limit is refused before the work, not after.
    counters.misses.append(None)
    reason, start = explain.why_built(store, key), time.monotonic()
    log.info(f"building {recipe.label} with {toolchain.name}: {reason}")
    objects = []
    if parts := recipe.parts():
        count = jobs.limit(settings, jobs.LIGHT_JOB_BYTES)
        objects = processes.in_parallel(lambda part: obtain(part, settings), parts, count)
    artifact, stamps = stable.build(recipe, toolchain, settings, objects)
    seconds = time.monotonic() - start
    if not parts:
        counters.builds.append(seconds)
    log.info(f"built {recipe.label} in {seconds:.2f} s")
    return artifact if stamps is None else store.publish(key, artifact, stamps, reason, seconds)
