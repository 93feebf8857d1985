"""Runs worker processes, which answer requests over pipes, and keeps idle ones for reuse.

A worker reads requests from standard input, and writes replies to standard output. Each reply is prefixed with its
length, as LENGTH_BYTES big-endian bytes. Workers are stopped when Python exits. A forked child starts its own workers.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from kilnjit import _core
from kilnjit._system import processes, threads

LENGTH_BYTES = 8
_MAX_PRINTED_BYTES = 16 << 20

# The running workers. dict.pop is atomic, so neither this dict nor `Pool._idle` needs a lock.
_started: dict[WorkerProcess, processes.Process] = {}


class Crashed(Exception):
    """The process ended before it replied."""

    def __init__(self, status: int) -> None:
        super().__init__(exit_text(status))
        self.status = status


def exit_text(status: int) -> str:
    if status >= 0:
        return f"status {status}"
    return next((known.name for known in signal.Signals if known == -status), f"signal {-status}")


class WorkerProcess:
    """The parent's handle on a worker process. `launch` may be called again after the process has ended."""

    @property
    def is_running(self) -> bool:
        process = _started.get(self)
        return process is not None and process.poll() is None

    def launch(self, command: Sequence[str], folder: str, env: Mapping[str, str]) -> None:
        workers_input, self._requests = os.pipe()
        self._replies, workers_output = os.pipe()
        self._printed = _core.memory_file("output")
        try:
            self._process = processes.Process(command, folder, env, [workers_input, workers_output, self._printed])
        except BaseException:
            self._close_streams()
            raise
        finally:
            os.close(workers_input)
            os.close(workers_output)
        _started[self] = self._process

    def send(self, request: bytes) -> None:
        """Send a request. If the worker has died, the next `receive` raises Crashed."""
        with contextlib.suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as requests:
            requests.write(request)

    def receive(self, check: Callable[[], None]) -> bytes:
        """Return the next reply, or raise Crashed. `check` is called many times a second, and may raise to give up."""
        length = int.from_bytes(self._read(LENGTH_BYTES, check))
        return self._read(length, check)

    def printed_size(self) -> int:
        return os.fstat(self._printed).st_size

    def printed_since(self, start: int) -> str:
        """Return the worker's standard error from the offset `start`, truncated to the last _MAX_PRINTED_BYTES."""
        start = max(start, self.printed_size() - _MAX_PRINTED_BYTES)
        return os.pread(self._printed, _MAX_PRINTED_BYTES, start).decode(errors="replace")

    def end(self) -> None:
        if process := _started.pop(self, None):
            process.stop()
            self._close_streams()

    def _read(self, size: int, check: Callable[[], None]) -> bytes:
        data = bytearray()
        while len(data) < size:
            # Poll the worker too. One of its children may keep the pipe open, so end-of-file may never come.
            was_running = self._process.poll() is None
            if processes.is_readable(self._replies, processes.POLL_SECONDS):
                if part := os.read(self._replies, size - len(data)):
                    data += part
                    continue
            elif was_running:
                check()
                continue
            raise Crashed(self._process.wait(check))
        return bytes(data)

    def _close_streams(self) -> None:
        for descriptor in (self._requests, self._replies, self._printed):
            os.close(descriptor)


W = TypeVar("W", bound=WorkerProcess)


class Pool(Generic[W]):
    """Keeps up to `max_idle` workers running between uses."""

    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._idle: dict[W, threading.Event] = {}  # Oldest first. The event is set when the worker leaves the pool.
        os.register_at_fork(after_in_child=self._idle.clear)

    def take(self, suits: Callable[[W], bool]) -> W | None:
        """Remove and return the newest idle worker that satisfies `suits` and is still running, or None."""
        for worker in reversed(self._idle.copy()):
            if suits(worker) and self._remove(worker):
                if worker.is_running:
                    return worker
                worker.end()
        return None

    @contextlib.contextmanager
    def using(self, worker: W, idle_seconds: float | None = None) -> Iterator[W]:
        """Yield the worker, then put it in the pool. If the block raises, end the worker, which may be mid-request.

        With `idle_seconds`, a thread ends the worker once it has been idle for that long.
        """
        try:
            yield worker
        except BaseException:
            worker.end()
            raise
        if not worker.is_running:
            worker.end()
            return
        has_left = self._idle[worker] = threading.Event()

        def expire() -> None:
            if not has_left.wait(idle_seconds) and self._remove(worker):
                worker.end()

        if idle_seconds is not None:
            threads.start(expire, "idle")
        self.shrink_to(self._max_idle)

    def shrink_to(self, count: int) -> None:
        """End all but the newest `count` idle workers. The newest are kept because `take` prefers them."""
        newest_first = list(reversed(self._idle.copy()))
        for worker in newest_first[count:]:
            if self._remove(worker):
                worker.end()

    def _remove(self, worker: W) -> bool:
        """Take the worker out of the pool. Return False if another thread took it first."""
        has_left = self._idle.pop(worker, None)
        if has_left:
            has_left.set()
        return has_left is not None


@atexit.register
def end_all() -> None:
    for worker in list(_started):
        worker.end()


def _forget_all() -> None:
    """In a forked child, drop the parent's workers. The child must not talk to them, or keep their pipes open."""
    for worker in _started:
        worker._close_streams()
    _started.clear()


os.register_at_fork(after_in_child=_forget_all)
