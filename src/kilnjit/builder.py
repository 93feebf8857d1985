"""Finds a recipe's artifact in the cache or the remote tier, or has its back end build it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kilnjit import backends, counters, inputs, log
from kilnjit.artifact import Artifact
from kilnjit.backends import Toolchain
from kilnjit.cache.store import Key, Store, make_key
from kilnjit.errors import (
    CompileError,
    Error,
    InterruptedBuildError,
    OtherMeaningError,
    SourceChangedError,
    ToolchainError,
)
from kilnjit.recipe import Recipe, digest_of, resolve
from kilnjit.settings import Settings

# Called before a compile, with a function that says why it is needed. It may refuse.
Check = Callable[[Callable[[], str]], None]
# Why a note sends a source to the fallback compiler.
_REFUSED, _OTHER_MEANING = "refused", "other meaning"


class Place(NamedTuple):
    """A recipe, with the toolchain that builds it here and the key that this gives."""

    recipe: Recipe
    toolchain: Toolchain
    key: Key

    @property
    def fallback(self) -> Recipe:
        return self.recipe._replace(compiler=self.toolchain.fallback)

    def note(self, for_every_variant: bool) -> str:
        """The name of the note that this recipe needs the fallback compiler."""
        recipe = self.recipe._replace(entries=("*",)) if for_every_variant else self.recipe
        return f"fallback-{digest_of([recipe.facts(), self.toolchain.identity])}"

    def falls_back(self, store: Store) -> str | None:
        """Why it is known to need the fallback compiler. A note counts only while the headers are as they were."""
        if not self.toolchain.fallback:
            return None
        reason: str | None = store.recalled(self.note(True), self.key.anchors)
        return reason or store.recalled(self.note(False), self.key.anchors)


def locate(recipe: Recipe, store: Store, follow_note: bool = True) -> Place:
    toolchain = backends.find_toolchain(recipe, store.settings, store.recall)
    place = Place(recipe, toolchain, make_key(recipe, toolchain.identity, toolchain.anchors))
    return locate(place.fallback, store) if follow_note and place.falls_back(store) else place


def obtain(recipe: Recipe, settings: Settings, before_build: Check = lambda why: None) -> Artifact:
    """Return the recipe's artifact, building it only if no process has."""
    store = Store(settings)
    place = locate(recipe, store, follow_note=False)

    def existing() -> Artifact | None:
        if artifact := store.find(place.key):
            counters.hits.append(None)
            return artifact
        reason = place.falls_back(store)
        return _fall_back(place, store, reason, before_build) if reason else None

    if artifact := existing() or _fetch(place, store):
        return artifact
    before_build(lambda: _why(store, place.key))
    with log.progress(f"building {recipe.label}"), store.claim(place.key.name, recipe.label):
        # Another process may have finished while this one waited.
        return existing() or _build_or_fall_back(place, store)


def find(recipe: Recipe, store: Store) -> Artifact | None:
    place = locate(recipe, store)
    return store.find(place.key) or _fetch(place, store)


def _why(store: Store, key: Key) -> str:
    from kilnjit.cache import explain

    return explain.why_built(store, key)


def _fetch(place: Place, store: Store) -> Artifact | None:
    if not store.settings.get("KILNJIT_REMOTE") or place.recipe.kind == "header":
        return None
    from kilnjit.cache.remote import Remote

    def fetched(source: Place) -> Artifact | None:
        for artifact in Remote(store.settings).entries(source.key):
            if isinstance(kept := adopt(place.recipe, source, artifact, store, "the remote tier had it"), Artifact):
                counters.hits.append(None)
                return kept._replace(cached=True)
        return None

    with contextlib.suppress(ToolchainError):  # Whoever built it may have had to fall back.
        return fetched(place) or (fetched(locate(place.fallback, store)) if place.toolchain.fallback else None)
    return None


def adopt(recipe: Recipe, place: Place, artifact: Artifact, store: Store, reason: str) -> Artifact | str:
    """Store what was built elsewhere, if all that it was built from is the same here. If not, name what differs."""
    changed, stamps = inputs.first_change(artifact.inputs, place.key.anchors, b"")
    if changed:
        return changed
    if place.recipe.compiler != recipe.compiler:
        own = {path: state for path, state in artifact.inputs.items() if path.partition("/")[0] in recipe.anchors}
        store.remember(locate(recipe, store, follow_note=False).note(for_every_variant=False), _REFUSED, own)
    log.info(f"{recipe.label}: {reason}")
    return store.publish(place.key, artifact._replace(anchors=place.key.anchors, path=None), stamps, reason, 0.0)


def offer(key: Key, artifact: Artifact, settings: Settings) -> None:
    if settings.get("KILNJIT_REMOTE") and artifact.suffix != ".gch":
        from kilnjit.cache.remote import Remote

        Remote(settings).offer(key, artifact)


def build_in_halves(recipes: Sequence[Recipe], settings: Settings) -> list[Recipe]:
    """Build variants of one source in one compile, and store each as if it had been built alone.

    Returns those that it built. This only saves time: what it leaves, `obtain` builds or reports.
    """
    from kilnjit import processes

    try:
        return _build_together(recipes, Store(settings)) if len(recipes) > 1 else []
    except CompileError:  # One of them is broken. Halving finds it.
        processes.check_cancelled()
        middle = len(recipes) // 2
        return build_in_halves(recipes[:middle], settings) + build_in_halves(recipes[middle:], settings)
    except Error:
        return []


def _build_together(recipes: Sequence[Recipe], store: Store) -> list[Recipe]:
    places = {recipe: locate(recipe, store) for recipe in recipes}
    with contextlib.ExitStack() as claims:
        # In one order everywhere, so that no two processes wait for each other.
        for place in sorted(places.values(), key=lambda place: place.key.name):
            claims.enter_context(store.claim(place.key.name, place.recipe.label))
        if missing := {recipe: place for recipe, place in places.items() if not store.find(place.key)}:
            _build([(place.key, place.recipe) for place in missing.values()], places[recipes[0]].toolchain, store)
    return list(missing)


def _build_or_fall_back(place: Place, store: Store) -> Artifact:
    recipe, toolchain, key = place
    try:
        return _build([(key, recipe)], toolchain, store)[0]
    except CompileError as error:
        if not toolchain.fallback or isinstance(error, InterruptedBuildError):
            raise
        first = error
    log.info(f"{toolchain.name} cannot build {recipe.label}, so {toolchain.fallback} will try: {first}")
    reason = _OTHER_MEANING if isinstance(first, OtherMeaningError) else _REFUSED
    try:
        artifact = _fall_back(place, store, reason)
    except ToolchainError as missing:
        first.add_note(f"{toolchain.fallback} might build it, but {missing}")
        raise first from None
    if first._inputs is not None and (reason == _OTHER_MEANING or "error" in first.log):  # Not after a crash.
        from kilnjit.backends import binding

        every_variant = reason == _OTHER_MEANING or binding.is_in_the_source(first)
        store.remember(place.note(every_variant), reason, first._inputs)
    return artifact


def _fall_back(place: Place, store: Store, reason: str, before_build: Check = lambda why: None) -> Artifact:
    try:
        return obtain(place.fallback, store.settings, before_build)
    except (CompileError, ToolchainError) as error:
        if reason != _OTHER_MEANING or isinstance(error, InterruptedBuildError):
            raise
    # Only the first compiler accepts the source, so it has only the one meaning.
    return _build([(place.key, place.recipe)], place.toolchain._replace(fallback=""), store)[0]


def _obtain_parts(recipe: Recipe, settings: Settings) -> list[Artifact]:
    """The objects of a recipe's sources, all built from the same version of each header."""
    from kilnjit import jobs, processes, stable

    count = jobs.limit(settings, jobs.bytes_for(recipe))
    for _ in range(stable.ATTEMPTS):
        objects = processes.in_parallel(lambda part: obtain(part, settings), recipe.parts(), count)
        _, conflict = inputs.merge(part.inputs for part in objects)
        if not conflict:
            return objects
    raise SourceChangedError(resolve(conflict or "", objects[0].anchors))


def _build(wanted: Sequence[tuple[Key, Recipe]], toolchain: Toolchain, store: Store) -> list[Artifact]:
    """One compile. Where there are several recipes, they differ only in their entries."""
    from kilnjit import preludes, stable, templates

    settings, recipe = store.settings, wanted[0][1]
    _ = settings.cache_bytes, settings.cache_files  # A bad limit is refused before the work, not after.
    if len(wanted) > 1:
        recipe = recipe._replace(entries=tuple(entry for _, each in wanted for entry in each.entries or ()))
    reasons, start = [_why(store, key) for key, _ in wanted], time.monotonic()
    for (key, _), reason in zip(wanted, reasons, strict=True):
        counters.misses.append(None)
        log.info(f"building {key.label} with {toolchain.name}: {reason}")
    if parts := recipe.parts():
        objects = _obtain_parts(recipe, settings)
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
        if artifact.doubt:
            return single
        published = store.publish(key, single, stamps, reason, seconds)
        offer(key, single, settings)
        return published

    return [share(key, own, reason) for (key, own), reason in zip(wanted, reasons, strict=True)]
