"""Locks and threads that are safe in a process that forks, or that is shutting down."""

from __future__ import annotations

import importlib
import os
import sys
from _thread import RLock, get_ident  # Importing threading would slow start-up when all builds are cached.
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import threading

T = TypeVar("T")
# Besides the standard library, kilnjit imports these packages at first use.
_LAZY_PACKAGES = ("kilnjit", "attr", "attrs", "cattrs", "elftools", "fsspec", "rich")


class Lock:
    """A re-entrant lock that is always unlocked in a forked child, even if a thread of the parent held it."""

    def __init__(self) -> None:
        self._by_process: dict[int, AbstractContextManager[bool]] = {}

    def held(self) -> AbstractContextManager[bool]:
        return self._by_process.setdefault(os.getpid(), RLock())


class cached_property(Generic[T]):
    """A replacement for functools.cached_property that takes no lock.

    Python 3.11's version takes a lock. A child that is forked while another thread holds that lock would deadlock.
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


class _ModuleToRun(ModuleType):
    """A module whose code runs when one of its attributes is first read."""

    def __getattr__(self, name: str) -> Any:
        self.__class__ = ModuleType  # type: ignore[assignment]
        self.__loader__.exec_module(self)  # type: ignore[union-attr]
        return getattr(self, name)


def _replace_unfinished_imports() -> None:
    """In a forked child, replace each module that another thread of the parent was in the middle of importing.

    That thread no longer exists, so the module's import lock stays held for ever. Python takes no lock to import a
    module that is complete in `sys.modules`, so put a new module object there, which loads itself at first use. The
    alternative, to wait for the import before the fork, could deadlock with other libraries' fork hooks.
    """
    bootstrap: Any = vars(importlib)["_bootstrap"]
    for name, weak_lock in sorted(bootstrap._module_locks.items()):
        package = name.partition(".")[0]
        is_needed = package in _LAZY_PACKAGES or package in sys.stdlib_module_names
        if not is_needed or getattr(weak_lock(), "owner", None) == get_ident():
            continue
        old_spec = getattr(sys.modules.get(name), "__spec__", None)
        is_complete = name in sys.modules and not getattr(old_spec, "_initializing", False)
        if is_complete:
            continue
        parent_name, _, own_name = name.rpartition(".")
        parent = sys.modules.get(parent_name)
        specs = (finder.find_spec(name, getattr(parent, "__path__", None)) for finder in sys.meta_path)
        if spec := next(filter(None, specs), None):
            module = sys.modules[name] = bootstrap.module_from_spec(spec)
            module.__class__ = _ModuleToRun
            if parent:
                setattr(parent, own_name, module)
        else:
            sys.modules[name] = None  # type: ignore[assignment]  # Importing it then raises ModuleNotFoundError.


os.register_at_fork(after_in_child=_replace_unfinished_imports)
