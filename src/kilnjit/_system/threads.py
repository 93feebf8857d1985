"""Locks and threads that are safe in a process that forks, or that is shutting down."""

from __future__ import annotations

import importlib
import os
import sys
from _thread import RLock, get_ident  # A warm start is spared the import of threading.
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import threading

T = TypeVar("T")


class Lock:
    """A re-entrant lock that a forked child finds free, even if a thread of its parent held it."""

    def __init__(self) -> None:
        self._by_process: dict[int, AbstractContextManager[bool]] = {}

    def held(self) -> AbstractContextManager[bool]:
        return self._by_process.setdefault(os.getpid(), RLock())


class cached_property(Generic[T]):
    """A replacement for functools.cached_property that takes no lock.

    In Python 3.11 the standard one has a lock. A child that is forked while the lock is held can never acquire it.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: object, owner: object = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._compute(instance)
        vars(instance)[self._compute.__name__] = value
        return value


def start(work: Callable[[], object], name: str) -> threading.Thread | None:
    """Start a daemon thread. Return None if Python allows no new thread, as when it is shutting down."""
    import threading

    thread = threading.Thread(target=work, name=f"kilnjit-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def _abandon_unfinished_imports() -> None:
    """Let a forked child import again what another thread of its parent was in the middle of importing.

    kilnjit imports most of itself at first use. The child would wait for ever for the lock of such an import, since
    the thread that holds it is gone. Python has no public way to release it, so this does nothing if it finds no
    table of locks. tests/system/test_processes.py checks it on each supported Python.
    """
    bootstrap = getattr(importlib, "_bootstrap", None)
    locks = getattr(bootstrap, "_module_locks", {})
    for name, weak_lock in list(locks.items()):
        owner = getattr(weak_lock(), "owner", None)
        if owner == get_ident():
            continue
        package = name.partition(".")[0]
        if package not in ("kilnjit", "rich", "fsspec") and package not in sys.stdlib_module_names:
            continue
        del locks[name]
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if getattr(spec, "_initializing", False):
            del sys.modules[name]


os.register_at_fork(after_in_child=_abandon_unfinished_imports)
