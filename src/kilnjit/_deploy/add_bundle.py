"""`add_bundle`."""

from __future__ import annotations

from kilnjit._build.bundle_reader import open_all
from kilnjit._system import settings
from kilnjit._system.paths import StrPath, absolute_path


def add_bundle(path: StrPath) -> None:
    """Serve from this bundle too, as if KILNJIT_BUNDLE had it. A package calls this for the bundle in its wheel."""
    if (path := absolute_path("the bundle", path)) not in settings.added_bundles:
        next(open_all([path]))  # A bad one is refused here, not at some later call.
        settings.added_bundles.append(path)
