"""Checks whether other users could tamper with a file or folder that kilnjit loads code from."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator


def why_not_private(path: str, trusts_superuser: bool = False) -> str:
    """Return a phrase that says how another user could change or replace a file or folder, or "" if none could."""
    if problem := _why_others_can_change(path, trusts_superuser, is_ancestor=False):
        return problem
    problems = (_why_others_can_change(folder, trusts_superuser=True, is_ancestor=True) for folder in _ancestors(path))
    return next(filter(None, problems), "")


def why_public(path: str, may_be_sticky: bool = False) -> str:
    """Return a phrase that says how any user could have written to `path`, or "" if only its owner or group could.

    This check is weaker than `why_not_private`. It is for paths that the user chose, and may share on purpose. With
    `may_be_sticky`, a sticky folder like /tmp passes, and the caller must check each entry that it uses there.
    """
    status = _status(path)
    if status is None:
        return ""
    if status.st_mode & stat.S_IWOTH and not (may_be_sticky and status.st_mode & stat.S_ISVTX):
        return f"every user can write to {path}"
    if not _is_strangers(status):
        return ""
    for part in (path, os.path.realpath(path), *_ancestors(path)):
        folder = os.path.dirname(part)
        part_status, folder_status = _status(part), _status(folder)
        if part_status and folder_status and _is_strangers(part_status) and folder_status.st_mode & stat.S_IWOTH:
            return f"{part} belongs to a user outside your groups, and every user can write to {folder}"
    return ""


def keep_from_public(path: str, permissions: int = stat.S_IWOTH) -> None:
    """If the umask has left a new file or folder world-writable, remove `permissions` from its mode."""
    mode = stat.S_IMODE(os.stat(path).st_mode)
    if mode & stat.S_IWOTH:
        os.chmod(path, mode & ~permissions)


def _ancestors(path: str) -> Iterator[str]:
    """Yield the folders above a path, both as it is written and with its symbolic links resolved."""
    for start in dict.fromkeys((path, os.path.realpath(path))):
        while start != (parent := os.path.dirname(start)):
            start = parent
            yield start


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError:
        return None


def _is_superuser(user: int) -> bool:
    """Treat the owner of `/` as the root user too: in some containers, root's folders appear to belong to `nobody`."""
    return user == 0 or user == os.stat("/").st_uid


def _is_strangers(status: os.stat_result) -> bool:
    """Say whether a file belongs neither to this user, nor to root, nor to one of this user's groups."""
    if status.st_uid == os.geteuid() or _is_superuser(status.st_uid):
        return False
    return status.st_gid not in (os.getegid(), *os.getgroups())


def _why_others_can_change(path: str, trusts_superuser: bool, is_ancestor: bool) -> str:
    status = _status(path)
    if status is None:
        return ""
    if status.st_uid != os.geteuid() and not (trusts_superuser and _is_superuser(status.st_uid)):
        return f"{path} belongs to another user"
    # In a sticky folder such as /tmp, other users cannot replace this user's files.
    is_sticky_ancestor = is_ancestor and status.st_mode & stat.S_ISVTX
    if not is_sticky_ancestor and _others_can_write(path, status):
        return f"other users can write to {path}"
    return ""


def _others_can_write(path: str, status: os.stat_result) -> bool:
    if status.st_mode & stat.S_IWOTH:
        return True
    if not status.st_mode & stat.S_IWGRP:
        return False
    import grp
    import pwd

    # Many systems give each user a one-member group named after the user, and make new folders group-writable. That is
    # safe, unless the folder has an access control list: the group bits are then the list's mask, and may admit others.
    try:
        group = grp.getgrgid(status.st_gid)
        is_own_group = not group.gr_mem and group.gr_name == pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return True
    return not is_own_group or _has_access_control_list(path)


def _has_access_control_list(path: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
