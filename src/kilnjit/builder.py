"""From a Recipe to an Artifact: the one place where the cache and the back ends meet."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence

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


def build_together(recipes: Sequence[Recipe], settings: Settings) -> list[tuple[str, ...] | None]:
    """Build variants of one source in one compile, and store each as if it had been built alone.

    Returns the entries that it built. This only saves time: what it leaves, `obtain` builds or reports.
    """
    store = Store(settings)
    toolchain = backends.find_toolchain(recipes[0], settings, store.recall)
    if toolchain.fallback and any(notes.read(store.roots, _fallback_note(recipes[0], toolchain))):
        return build_together([recipe._replace(compiler=toolchain.fallback) for recipe in recipes], settings)
    keys = [(make_key(recipe, toolchain.identity, toolchain.anchors), recipe) for recipe in recipes]
    missing = sorted(((key, recipe) for key, recipe in keys if not store.find(key)), key=lambda pair: pair[0].name)
    if len(missing) < 2:
        return []
    with contextlib.ExitStack() as claims:
        for key, recipe in missing:  # In one order everywhere, so that no two processes wait for each other.
            claims.enter_context(store.claim(key.name, recipe.label))
        if missing := [(key, recipe) for key, recipe in missing if not store.find(key)]:
            _build(missing, toolchain, store)
    return [recipe.entries for _, recipe in missing]


def _fallback_note(recipe: Recipe, toolchain: Toolchain) -> str:
    """The note that this source needs the other compiler, whichever variant is asked for."""
    return f"fallback-{digest_of([recipe._replace(entries=()).facts(), toolchain.identity])}"


def _build_or_fall_back(recipe: Recipe, toolchain: Toolchain, store: Store, key: Key) -> Artifact:
    try:
        return _build([(key, recipe)], toolchain, store)[0]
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
    if "error" in first.log:  # A crash says nothing about the source.
        notes.write(store.roots, _fallback_note(recipe, toolchain), b"1")
    return artifact


def _build(wanted: Sequence[tuple[Key, Recipe]], toolchain: Toolchain, store: Store) -> list[Artifact]:
    """One compile. Where there are several recipes, they differ only in their entries."""
    from kilnjit import jobs, preludes, processes, stable, templates
    from kilnjit.cache import explain

    settings, recipe = store.settings, wanted[0][1]
    _ = settings.cache_bytes, settings.cache_files  # A bad limit is refused before the work, not after.
    if len(wanted) > 1:
        recipe = recipe._replace(entries=tuple(entry for _, each in wanted for entry in each.entries or ()))
    reasons, start = [explain.why_built(store, key) for key, _ in wanted], time.monotonic()
    for (key, _), reason in zip(wanted, reasons, strict=True):
        counters.misses.append(None)
        log.info(f"building {key.label} with {toolchain.name}: {reason}")
    if parts := recipe.parts():
        count = jobs.limit(settings, jobs.bytes_for(recipe))
        objects = processes.in_parallel(lambda part: obtain(part, settings), parts, count)
    else:
        objects = [obtain(header, settings) for header in preludes.choose(recipe, toolchain, store, wanted[0][0])]
    artifact, stamps = stable.build(recipe, toolchain, settings, objects)
    seconds = time.monotonic() - start
    if not parts:
        counters.builds.append(seconds)
    log.info(f"built {recipe.label} in {seconds:.2f} s")

    def share(key: Key, own: Recipe, reason: str) -> Artifact:
        entries, variables = artifact.report.entries, artifact.report.variables
        if len(wanted) > 1:
            # Each variant's binary has the others' template variables too, unused. They are not split state.
            variables = tuple((name, symbol, state and "<" not in name) for name, symbol, state in variables)
            entries = tuple(
                item for item in entries if own.entries == (templates.join_name(item.name, "", item.overload),)
            )
        single = artifact._replace(report=artifact.report._replace(entries=entries, variables=variables))
        return single if stamps is None else store.publish(key, single, stamps, reason, seconds)

    return [share(key, own, reason) for (key, own), reason in zip(wanted, reasons, strict=True)]
