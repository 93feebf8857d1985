"""Lets a program add a bundle to those that this process takes binaries from."""

from __future__ import annotations

from kilnjit._build.bundle_reader import open_all
from kilnjit._system import settings
from kilnjit._system.paths import StrPath, absolute_path


def add_bundle(path: StrPath) -> None:
    """Serve from this bundle too, as if KILNJIT_BUNDLE had it. A package calls this for the bundle in its wheel."""
    path = absolute_path("the bundle", path)
    if path not in settings.added_bundles:
        next(open_all([path]))  # Opening the bundle reports a bad one now, and not at some later call.
        settings.added_bundles.append(path)
