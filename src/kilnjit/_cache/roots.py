"""Which folders are read, which one is written, and which cannot be trusted."""

from __future__ import annotations

import os
import stat

from kilnjit._cache.layout import ENTRIES, HINTS, LOCKS, STAGING
from kilnjit._system import log
from kilnjit._system.settings import Settings


class Roots:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.read = settings.cache_roots
        self._chosen = bool(self.read)
        self._problem = ""
        if not self._chosen:
            default = settings.default_cache_root
            self._problem = why_untrusted(default) if default else "HOME is not set"
            self.read = [default] if default and not self._problem else []
        self.first = self.read[0] if self.read else None
        self._written: str | None = None
        self._decided = False

    def written(self) -> str | None:
        """The root for new entries, created if need be. If it is a fallback, that is read from now on too."""
        if not self._decided:
            self._decided = True
            problem = self._problem if self.first is None else _prepare(self.first, private=not self._chosen)
            self._written = self.fall_back(problem) if problem else self.first
        return self._written

    def fallbacks(self) -> list[str]:
        roots = [
            f"{parent}/kilnjit-cache-{os.geteuid()}" for parent in self._settings.temp_folders if os.path.isdir(parent)
        ]
        return [root for root in roots if not os.path.islink(root)]

    def fall_back(self, problem: str) -> str | None:
        """Give up on the written root, for a private one among the temporary files."""
        unused = (root for root in self.fallbacks() if root not in self.read)
        self._written = next((root for root in unused if not _prepare(root, private=True)), None)
        outcome = f"Using {self._written} instead" if self._written else "Builds will not be kept"
        log.warn_once(
            ("root", self.first),
            f"the cache cannot be used: {problem}. {outcome}. Set KILNJIT_CACHE_DIR to a folder of your own.",
        )
        self.read += [self._written] if self._written else []
        return self._written

    def quietly_written(self) -> str | None:
        """Where a hit may leave a note. A hit never falls back, and so never warns."""
        if self._decided or self.first is None:
            return self._written
        return None if _prepare(self.first, private=not self._chosen) else self.first


def _prepare(root: str, private: bool) -> str:
    """Create a root. Returns what is wrong with it, if anything."""
    try:
        if private:
            if problem := why_untrusted(root):
                return problem
            os.makedirs(os.path.dirname(root), 0o700, exist_ok=True)
        os.makedirs(root, 0o700 if private else 0o777, exist_ok=True)
        if private and (problem := why_untrusted(root)):  # Someone else may have been quicker.
            return problem
        for name in (ENTRIES, HINTS, LOCKS, STAGING):
            folder = os.path.join(root, name)
            if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
                os.makedirs(folder, exist_ok=True)
                if not os.access(folder, os.W_OK | os.X_OK, effective_ids=True):
                    return f"{root} is read-only"
    except OSError as error:
        return f"{root}: {error.strerror}"
    return ""


def why_untrusted(root: str) -> str:
    """The cache holds code that will be run, so a folder that kilnjit picked must be this user's alone."""
    user = os.geteuid()
    for start in dict.fromkeys((root, os.path.realpath(root))):
        path = start
        while True:
            try:
                status = os.stat(path)
            except OSError:
                pass
            else:
                if status.st_uid not in ((user,) if path == start else (user, 0, _unmapped_owner(status))):
                    return f"{path} belongs to another user"
                # In a sticky folder such as /tmp, others cannot replace what is ours.
                if _is_shared(status) and (path == start or not status.st_mode & stat.S_ISVTX):
                    return f"other users can write to {path}"
            if path == "/":
                break
            path = os.path.dirname(path)
    return ""


def _unmapped_owner(status: os.stat_result) -> int:
    """In a user namespace, root's folders show as nobody's. Whoever owns `/` is as good as root."""
    return os.stat("/").st_uid if status.st_uid else 0


def _is_shared(status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH or not status.st_mode & stat.S_IWGRP:
        return bool(status.st_mode & stat.S_IWOTH)
    import grp
    import pwd

    try:  # Many systems give each user a group of their own, and a umask that lets it write.
        group = grp.getgrgid(status.st_gid)
        return bool(group.gr_mem) or group.gr_name != pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return True
