"""Implements `kilnjit.add_bundle`."""

from __future__ import annotations

from kilnjit._build.bundle_reader import open_all
from kilnjit._system import settings
from kilnjit._system.paths import StrPath, absolute_path


def add_bundle(path: StrPath) -> None:
    """Use this bundle too, as if KILNJIT_BUNDLE named it. A package calls this for the bundle in its wheel."""
    path = absolute_path("the bundle", path)
    if path not in settings.added_bundles:
        next(open_all([path]))  # Report a bad bundle here, and not at some later call.
        settings.added_bundles.append(path)
