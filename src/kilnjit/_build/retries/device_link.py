"""Decides whether to compile each source's device code on its own, or to link the device code of all sources.

A device link takes time and prevents inlining across files. So kilnjit links only if the flags ask for it, or if the
compiler's messages show that a link is needed.
"""

from __future__ import annotations

from collections.abc import Callable

from kilnjit import _toolchains
from kilnjit._build.obtain import find, obtain
from kilnjit._cache import hints
from kilnjit._cache.roots import Roots
from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.hashing import digest
from kilnjit._system.settings import Settings
from kilnjit.errors import CompileError


def obtain_either(
    separate: Recipe, linked: Recipe, must_link: bool, settings: Settings, check: Callable[[], None]
) -> tuple[Recipe, Artifact]:
    """Return the recipe that works, `separate` or `linked`, together with its artifact."""
    if _may_be_stored(linked, must_link, settings) and (artifact := find(linked, settings)):
        return linked, artifact
    if must_link:
        # If compiling is forbidden, accept an unlinked binary: an older prebuilt bundle may hold only that one.
        artifact = find(separate, settings) if settings.compile_policy == "forbid" else None
        return (separate, artifact) if artifact else (linked, obtain(linked, settings, check))

    needs_link = _toolchains.get(separate.backend).needs_device_link
    try:
        artifact = obtain(separate, settings, check)
    except CompileError as error:
        if not needs_link(error.log):
            raise
    else:
        # Without a link, nvcc treats an `extern __device__` declaration as a definition, and only warns.
        has_other_files = len(linked.sources) > 1 or bool(linked.link_flags)
        if not (has_other_files and needs_link(artifact.report.log)):
            return separate, artifact
    log.info(f"{separate.label} needs its device code to be linked")
    artifact = obtain(linked, settings, check)
    hints.write(Roots(settings), _hint_name(linked), b"")
    return linked, artifact


def _may_be_stored(linked: Recipe, must_link: bool, settings: Settings) -> bool:
    """Say whether a cache look-up of `linked` is worthwhile. It queries nvcc, which is slower than a small build."""
    if must_link or len(linked.sources) > 1 or linked.link_flags or settings.compile_policy != "allow":
        return True
    has_needed_link = next(hints.read(Roots(settings), _hint_name(linked)), None) is not None
    return has_needed_link or bool(settings.bundle_paths)


def _hint_name(linked: Recipe) -> str:
    """Name the cache file that marks these sources as needing a link. The name depends only on the source text."""
    return f"device-link-{digest(b''.join(source.text for source in linked.sources))}"
