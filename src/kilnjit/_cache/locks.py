"""Claims, which save duplicate work. Nothing is wrong if one fails: publishing is atomic by itself.

POSIX locks end with their process, are not inherited by compilers or forked children, and work over NFS. They do
not exclude threads, so a set of the paths that this process holds does.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator

from kilnjit._system import log, parallel, threads

HEARTBEAT_SECONDS = 1.0
SUSPECT_SECONDS = 3.0  # Without a heartbeat for this long, the holder is named;
GIVE_UP_SECONDS = 10.0  # and after this long it is left behind.

_held: dict[str, object] = {}
os.register_at_fork(after_in_child=_held.clear)


def is_held_here(path: str) -> bool:
    return path in _held


@contextlib.contextmanager
def claim(path: str, what: str, patience: float | None) -> Iterator[bool]:
    """Wait until no other thread or process is working on `what`, but not longer than `patience` seconds.

    With a patience of None it does not wait, and gives False if it would have had to.
    """
    waiter, token = _Waiter(what, patience), object()
    descriptor = None
    try:
        while _held.setdefault(path, token) is not token:
            if not waiter.sleep("another thread", time.monotonic()):
                break
        else:
            descriptor = _lock(path, waiter)
        with contextlib.nullcontext() if descriptor is None else _heartbeat(descriptor):
            yield not waiter.turned_away
    finally:
        if descriptor is not None:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    os.unlink(path)
            with contextlib.suppress(OSError):
                os.close(descriptor)
        if _held.get(path) is token:
            del _held[path]


def _lock(path: str, waiter: _Waiter) -> int | None:
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:
            return None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The last holder unlinks the file before it unlocks, so this may be a lock on nothing.
                if os.path.samestat(os.fstat(descriptor), os.stat(path)):
                    cleanup.pop_all()
                    return descriptor
                again = _wait_for_holder(descriptor, waiter)
            except OSError as error:
                expected = error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
                again = expected and _wait_for_holder(descriptor, waiter)
        if not again:
            return None


def _wait_for_holder(descriptor: int, waiter: _Waiter) -> bool:
    try:
        holder, _, beat = os.pread(descriptor, 512, 0).decode(errors="replace").partition("\n")
    except OSError:
        holder = beat = ""
    return waiter.sleep(holder or "another process", (holder, beat))


@contextlib.contextmanager
def _heartbeat(descriptor: int) -> Iterator[None]:
    """Keep rewriting the lock file, so that waiters can tell a slow build from a stopped one without a shared clock."""
    over = threading.Event()

    def beat() -> None:
        while True:
            with contextlib.suppress(OSError):
                text = f"process {os.getpid()} on {os.uname().nodename}\n{time.monotonic_ns():020}\n"
                os.pwrite(descriptor, text.encode(), 0)
            if over.wait(HEARTBEAT_SECONDS):
                return

    thread = threads.start(beat, "heartbeat")
    try:
        yield
    finally:
        over.set()
        if thread:
            thread.join()


class _Waiter:
    def __init__(self, what: str, patience: float | None) -> None:
        self._what, self._patience = what, patience
        self._start = self._last_sign = time.monotonic()
        self._sign: object = None
        self._warned = self.turned_away = False

    def exhausted(self) -> bool:
        return time.monotonic() - self._start > (self._patience or 0)

    def sleep(self, holder: str, sign_of_life: object) -> bool:
        """Wait a moment. False means that it is time to do the work without the claim."""
        parallel.check_cancelled()
        if self._patience is None:
            self.turned_away = True
            return False
        now = time.monotonic()
        if self._sign is None:
            log.info(f"waiting for {holder}, which is building {self._what}")
        if sign_of_life != self._sign:
            self._sign, self._last_sign = sign_of_life, now
        silence = now - self._last_sign
        if (silence > SUSPECT_SECONDS or self.exhausted()) and not self._warned:
            self._warned = True
            log.warn(f"waiting for {holder}, which holds {self._what} but seems stuck. It will be built here instead.")
        if silence > GIVE_UP_SECONDS or self.exhausted():
            return False
        time.sleep(min(0.1, 0.005 + (now - self._start) / 20))
        return True
