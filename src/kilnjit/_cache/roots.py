"""Decides which cache roots are read, which one is written, and which folders cannot be trusted."""

from __future__ import annotations

import os
import stat

from kilnjit._cache.layout import ENTRIES, HINTS, LOCKS, STAGING
from kilnjit._system import log
from kilnjit._system.settings import Settings


class Roots:
    """The cache's root folders, as the settings give them.

    `read` lists every root that is searched. New entries go to `first`, unless it proves unusable.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.read = settings.cache_roots
        self._uses_default = not self.read
        self._problem_with_default = ""
        if self._uses_default:
            default = settings.default_cache_root
            self._problem_with_default = why_untrusted(default) if default else "HOME is not set"
            if default and not self._problem_with_default:
                self.read = [default]
        self.first = self.read[0] if self.read else None
        self._written: str | None = None
        self._written_is_decided = False

    def written(self) -> str | None:
        """Return the root for new entries, and create it if need be.

        If `first` is unusable, this returns a fallback in a temporary folder, and adds that folder to `read`.
        """
        if not self._written_is_decided:
            self._written_is_decided = True
            if self.first is None:
                problem = self._problem_with_default
            else:
                problem = _prepare(self.first, private=self._uses_default)
            self._written = self.fall_back(problem) if problem else self.first
        return self._written

    def written_without_fallback(self) -> str | None:
        """Return the root for new entries, or None if a fallback would have to be set up first.

        Setting up a fallback prints a warning, which would be out of place after a cache hit.
        """
        if self._written_is_decided or self.first is None:
            return self._written
        problem = _prepare(self.first, private=self._uses_default)
        return None if problem else self.first

    def fallbacks(self) -> list[str]:
        parents = filter(os.path.isdir, self._settings.temp_folders)
        roots = [f"{parent}/kilnjit-cache-{os.geteuid()}" for parent in parents]
        return [root for root in roots if not os.path.islink(root)]

    def fall_back(self, problem: str) -> str | None:
        """Replace the written root with a private one in a temporary folder, and warn. Return None if there is none."""
        self._written = self._prepare_next_fallback()
        outcome = f"Using {self._written} instead" if self._written else "Builds will not be kept"
        log.warn_once(
            ("root", self.first),
            f"the cache cannot be used: {problem}. {outcome}. Set KILNJIT_CACHE_DIR to a folder of your own.",
        )
        if self._written:
            self.read.append(self._written)
        return self._written

    def _prepare_next_fallback(self) -> str | None:
        for root in self.fallbacks():
            if root not in self.read:
                problem = _prepare(root, private=True)
                if not problem:
                    return root
        return None


def why_untrusted(root: str) -> str:
    """Say how another user could change what is in a root, or return "" if none could.

    The cache holds code that will be run, so a folder that kilnjit picks by itself must be this user's alone.
    """
    # A root may be reached through symbolic links, so its ancestors are checked both as written and as resolved.
    for start in dict.fromkeys((root, os.path.realpath(root))):
        path = start
        while True:
            if problem := _why_folder_untrusted(path, is_ancestor=path != start):
                return problem
            if path == "/":
                break
            path = os.path.dirname(path)
    return ""


def _why_folder_untrusted(path: str, is_ancestor: bool) -> str:
    try:
        status = os.stat(path)
    except OSError:
        return ""
    is_trusted_owner = status.st_uid == os.geteuid()
    if is_ancestor and not is_trusted_owner:
        # The superuser is trusted. In some containers its folders seem to belong to the user `nobody`, so whoever owns
        # `/` is trusted too.
        is_trusted_owner = status.st_uid == 0 or status.st_uid == os.stat("/").st_uid
    if not is_trusted_owner:
        return f"{path} belongs to another user"
    # In a sticky folder such as /tmp, other users cannot replace this user's files.
    is_sticky_ancestor = is_ancestor and status.st_mode & stat.S_ISVTX
    if _others_can_write(status) and not is_sticky_ancestor:
        return f"other users can write to {path}"
    return ""


def _others_can_write(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    import grp
    import pwd

    # Many systems put each user alone in a group of the same name, and make new folders writable by that group.
    # Nobody else can write to such a folder.
    try:
        group = grp.getgrgid(status.st_gid)
        return bool(group.gr_mem) or group.gr_name != pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return True


def _prepare(root: str, private: bool) -> str:
    """Create a root and its folders. Return why it cannot be used, or "" if it can."""
    try:
        if private:
            if problem := why_untrusted(root):
                return problem
            os.makedirs(os.path.dirname(root), 0o700, exist_ok=True)
        os.makedirs(root, 0o700 if private else 0o777, exist_ok=True)
        # Another user may have created the folder since the first check.
        if private and (problem := why_untrusted(root)):
            return problem
        for name in (ENTRIES, HINTS, LOCKS, STAGING):
            folder = os.path.join(root, name)
            if not _is_writable(folder):
                os.makedirs(folder, exist_ok=True)
                if not _is_writable(folder):
                    return f"{root} is read-only"
    except OSError as error:
        return f"{root}: {error.strerror}"
    return ""


def _is_writable(folder: str) -> bool:
    return os.access(folder, os.W_OK | os.X_OK, effective_ids=True)
