"""Locks and threads that are safe in a process that forks, or that is shutting down."""

from __future__ import annotations

import _imp
import contextlib
import os
import sys
import time
from _thread import RLock, get_ident  # Importing threading would slow a warm start.
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import threading

T = TypeVar("T")
# Besides the standard library, kilnjit imports these packages at first use.
_LAZY_PACKAGES = ("kilnjit", "attr", "attrs", "cattrs", "elftools", "fsspec", "rich")
_MAX_FORK_DELAY_SECONDS = 10  # A fork waits at most this long for an import, since the importer may be waiting for us.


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


def _pause_imports() -> None:
    """Before a fork, wait for other threads to finish importing modules that kilnjit needs, and block new imports.

    A child that inherits a half-imported module hangs on importing it, since the importing thread is gone. Holding the
    global import lock blocks new imports. os.fork takes that lock too, but does not wait for imports in progress.
    """
    deadline = time.monotonic() + _MAX_FORK_DELAY_SECONDS
    _imp.acquire_lock()
    while _is_another_thread_importing() and time.monotonic() < deadline:
        _imp.release_lock()
        time.sleep(0.001)
        _imp.acquire_lock()


def _resume_imports() -> None:
    with contextlib.suppress(RuntimeError):  # Ctrl-C in `_pause_imports` may have left the lock unheld.
        _imp.release_lock()


def _is_another_thread_importing() -> bool:
    return any(_is_importing(frame) for thread, frame in sys._current_frames().items() if thread != get_ident())


def _is_importing(frame: FrameType | None) -> bool:
    while frame:
        # Wait for logging.config too: it imports while holding logging's lock. A fork would hold the import lock while
        # logging's fork hook waits for logging's lock, and the two threads would deadlock.
        if frame.f_code.co_name in ("dictConfig", "fileConfig"):
            return True
        if frame.f_code.co_name == "_find_and_load":  # Every import goes through this function of importlib.
            package = frame.f_locals.get("name", "").partition(".")[0]
            if package in _LAZY_PACKAGES or package in sys.stdlib_module_names:
                return True
        frame = frame.f_back
    return False


os.register_at_fork(before=_pause_imports, after_in_parent=_resume_imports, after_in_child=_resume_imports)
