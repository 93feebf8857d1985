"""Implements claims: locks that keep two threads or processes from doing the same work.

A claim is only an optimisation. If locking fails, the cache stays correct, because entries are published atomically.

Claims use POSIX locks, which are released when the process exits, are not inherited by child processes, and work over
NFS. POSIX locks do not exclude other threads, so this module also tracks which lock files this process holds.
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

HEARTBEAT_SECONDS = 1.0  # The holder rewrites its lock file this often. Each rewrite is a heartbeat.
WARN_SECONDS = 3.0  # After this long without a heartbeat, a waiter warns that the holder seems stuck.
GIVE_UP_SECONDS = 10.0  # After this long without a heartbeat, a waiter goes on without the claim.
MAX_FILE_BYTES = 512

# Maps each lock file that this process holds to a unique token, which identifies the `claim` call that owns it.
_held: dict[str, object] = {}
os.register_at_fork(after_in_child=_held.clear)


def is_held_here(path: str) -> bool:
    return path in _held


@contextlib.contextmanager
def claim(path: str, what: str, timeout: float | None) -> Iterator[bool]:
    """Hold the lock file `path`. After waiting `timeout` seconds, proceed without it. `what` names the work in logs.

    Yields True, with one exception: if `timeout` is None and the lock is taken, this yields False without waiting.
    """
    waiter = _Waiter(what, timeout)
    token = object()
    descriptor = None
    try:
        if _exclude_threads(path, token, waiter):
            descriptor = _exclude_processes(path, waiter)
        heartbeat = contextlib.nullcontext() if descriptor is None else _heartbeat(descriptor)
        with heartbeat:
            yield not waiter.declined_to_wait
    finally:
        if descriptor is not None:
            with contextlib.suppress(OSError):
                if _is_file_at(descriptor, path):
                    os.unlink(path)
            with contextlib.suppress(OSError):
                os.close(descriptor)
        if _held.get(path) is token:
            del _held[path]


def _exclude_threads(path: str, token: object, waiter: _Waiter) -> bool:
    """Register the claim within this process. Return False if the waiter gives up first."""
    while _held.setdefault(path, token) is not token:
        # Only processes are checked for being stuck. Pass the time as the heartbeat, since it always changes.
        if not waiter.sleep("another thread", time.monotonic()):
            return False
    return True


def _exclude_processes(path: str, waiter: _Waiter) -> int | None:
    """Lock the file and return its descriptor. Return None if it cannot be locked, or if the waiter gives up."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError:
            return None
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, descriptor)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The previous holder deletes the file before unlocking, so check that we did not lock a deleted file.
                if _is_file_at(descriptor, path):
                    cleanup.pop_all()
                    return descriptor
            except OSError as error:
                is_contended = error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
                if not is_contended:
                    return None
            if not _wait_for_holder(descriptor, waiter):
                return None


def _is_file_at(descriptor: int, path: str) -> bool:
    return os.path.samestat(os.fstat(descriptor), os.stat(path))


def _wait_for_holder(descriptor: int, waiter: _Waiter) -> bool:
    try:
        text = os.pread(descriptor, MAX_FILE_BYTES, 0).decode(errors="replace")
    except OSError:
        text = ""
    holder, _, beat = text.partition("\n")
    return waiter.sleep(holder or "another process", (holder, beat))


@contextlib.contextmanager
def _heartbeat(descriptor: int) -> Iterator[None]:
    """Keep rewriting the lock file. Waiters detect a stuck holder by an unchanged file, so clocks need not agree."""
    stop = threading.Event()

    def beat() -> None:
        while True:
            with contextlib.suppress(OSError):
                text = f"process {os.getpid()} on {os.uname().nodename}\n{time.monotonic_ns():020}\n"
                os.pwrite(descriptor, text.encode(), 0)
            if stop.wait(HEARTBEAT_SECONDS):
                return

    thread = threads.start(beat, "heartbeat")
    try:
        yield
    finally:
        stop.set()
        if thread:
            thread.join()


class _Waiter:
    """Sleeps between attempts to take one lock, logs the wait, and decides when to give up."""

    def __init__(self, what: str, timeout: float | None) -> None:
        self._what = what
        self._timeout = timeout
        self._start = time.monotonic()
        self._heartbeat: object = None
        self._heartbeat_time = self._start
        self._warned = False
        self.declined_to_wait = False

    def sleep(self, holder: str, heartbeat: object) -> bool:
        """Wait a moment and return True, or return False if it is time to go on without the claim.

        `heartbeat` is any value that keeps changing while the holder is alive.
        """
        parallel.check_cancelled()
        if self._timeout is None:
            self.declined_to_wait = True
            return False
        now = time.monotonic()
        if self._heartbeat is None:
            log.info(f"waiting for {holder}, which is building {self._what}")
        if heartbeat != self._heartbeat:
            self._heartbeat = heartbeat
            self._heartbeat_time = now
        silence = now - self._heartbeat_time
        waited = now - self._start
        has_timed_out = waited > self._timeout
        if (silence > WARN_SECONDS or has_timed_out) and not self._warned:
            self._warned = True
            log.warn(f"waiting for {holder}, which seems stuck building {self._what}. This process will build it.")
        if silence > GIVE_UP_SECONDS or has_timed_out:
            return False
        # The pause grows with the wait, from 5 ms to 100 ms, so that a short build is noticed soon after it ends.
        time.sleep(min(0.1, 0.005 + waited / 20))
        return True
