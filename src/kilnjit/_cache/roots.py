"""Decides which cache folders (*roots*) are read, which one is written, and which cannot be trusted."""

from __future__ import annotations

import os
import stat

from kilnjit._cache.folders import ENTRIES, HINTS, LOCKS, STAGING
from kilnjit._system import log, trust
from kilnjit._system.settings import Settings


class Roots:
    """The configured cache roots.

    `read` lists every root that is searched. New entries go to `first`, or to a temporary root if `first` is unusable.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._uses_default = not settings.cache_roots
        if self._uses_default:
            default = settings.default_cache_root
            self._problem_with_first = trust.why_not_private(default) if default else "HOME is not set"
            self.read = [default] if default and not self._problem_with_first else []
        else:
            first, *others = settings.cache_roots
            self._problem_with_first = _why_public(first)
            self.read = [] if self._problem_with_first else [first]
            self.read += filter(_may_be_read, others)
        self.first = None if self._problem_with_first else self.read[0]
        self._written: str | None = None
        self._written_is_decided = False

    def written(self) -> str | None:
        """Return the root for new entries, and create it if need be.

        If `first` is unusable, this returns a fallback in a temporary folder, and adds that folder to `read`.
        """
        if not self._written_is_decided:
            self._written_is_decided = True
            problem = self._prepare_first()
            self._written = self.fall_back(problem) if problem else self.first
        return self._written

    def written_without_fallback(self) -> str | None:
        """Return the root for new entries, or None if a fallback would have to be set up first.

        Setting up a fallback prints a warning, which would be out of place after a cache hit.
        """
        if self._written_is_decided:
            return self._written
        return None if self._prepare_first() else self.first

    def _prepare_first(self) -> str:
        """Create the first root. Return why it cannot be used, or "" if it can."""
        return _prepare(self.first, private=self._uses_default) if self.first else self._problem_with_first

    def fallbacks(self) -> list[str]:
        parents = filter(os.path.isdir, self._settings.temp_folders)
        roots = [f"{parent}/kilnjit-cache-{os.geteuid()}" for parent in parents]
        return [root for root in roots if not os.path.islink(root)]

    def fall_back(self, problem: str) -> str | None:
        """Warn, and switch writing to a private root in a temporary folder. Return that root, or None if none works."""
        untried = (root for root in self.fallbacks() if root not in self.read)
        self._written = next((root for root in untried if not _prepare(root, private=True)), None)
        outcome = f"Using {self._written} instead" if self._written else "Builds will not be kept"
        log.warn_once(
            ("root", self.first),
            f"the cache cannot be used: {problem}. {outcome}. Set KILNJIT_CACHE_DIR to a folder of your own.",
        )
        if self._written:
            self.read.append(self._written)
        return self._written


def _why_public(root: str) -> str:
    """Return a message if any user could have written to the root or its main subfolders, and otherwise ""."""
    if problem := trust.why_public(root, may_be_sticky=True):
        return problem
    problems = (trust.why_public(f"{root}/{name}") for name in (ENTRIES, HINTS, STAGING))
    return next(filter(None, problems), "")


def _may_be_read(root: str) -> bool:
    if problem := _why_public(root):
        log.warn_once(("root", root), f"the cache {root} is ignored, since {problem}.")
    return not problem


def _prepare(root: str, private: bool) -> str:
    """Create a root and its folders. Return why it cannot be used, or "" if it can."""
    try:
        if private:
            if problem := trust.why_not_private(root):
                return problem
            os.makedirs(os.path.dirname(root), 0o700, exist_ok=True)
        os.makedirs(root, 0o700 if private else 0o775, exist_ok=True)
        # Check again: another user may have created the folder between the earlier check and makedirs.
        if problem := trust.why_not_private(root) if private else _why_public(root):
            return problem
        for name in (ENTRIES, HINTS, LOCKS, STAGING):
            folder = os.path.join(root, name)
            if not _is_writable(folder):
                os.makedirs(folder, exist_ok=True)
                # With a umask of 0, new files would be world-writable, so deny other users access to the folder.
                trust.keep_from_public(folder, stat.S_IRWXO)
                if not _is_writable(folder):
                    return f"{root} is read-only"
    except OSError as error:
        return f"{root}: {error.strerror}"
    return ""


def _is_writable(folder: str) -> bool:
    return os.access(folder, os.W_OK | os.X_OK, effective_ids=True)
