"""Starts NVRTC workers, keeps idle ones for the next compile, and ends them."""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kilnjit import inputs, processes, scratch
from kilnjit.backends import diagnostics
from kilnjit.errors import ToolchainError
from kilnjit.settings import Settings

IDLE_SECONDS = 300  # Then a worker gives its memory back, and its precompiled header with it.
_SPARE = 4  # Idle workers that are kept. One that has compiled CUTLASS holds about 350 MB.


class Precompiled(NamedTuple):
    """What a worker's precompiled header was made from."""

    read: set[str]
    probed: set[str]
    stamps: bytes


class Worker:
    def __init__(self, library: str, settings: Settings) -> None:
        self.library = library, inputs.stamps([library])
        self.purpose: str | None = None
        self.used = False
        self.precompiled: Precompiled | None = None
        # A precompiled header is valid only in the folder where it was made, so a worker has one for life.
        self.folder = scratch.create(settings.temp_folders)
        script = os.path.join(os.path.dirname(__file__), "worker.py")
        command = [sys.executable, "-I", "-S", script, library, str(IDLE_SECONDS)]
        env = {**settings.env, "TMPDIR": self.folder}
        with open(os.path.join(self.folder, "errors"), "wb") as errors:
            self.process = processes.start(
                command, self.folder, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors
            )
        _alive.add(self)

    def ask(self, request: object, command: Sequence[str], label: str, settings: Settings) -> dict[str, Any] | None:
        """The reply, or None if the worker had just retired."""
        assert self.process.stdin and self.process.stdout
        deadline = processes.Deadline(settings.timeout)
        self.used |= request is not None
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(marshal.dumps(request))  # type: ignore[arg-type]
            self.process.stdin.flush()
        processes.wait_readable(self.process.stdout.fileno(), lambda: deadline.check(command))
        try:
            reply: dict[str, Any] = marshal.load(self.process.stdout)
        except (EOFError, ValueError):
            if not (status := self.process.wait()):
                return None
            with open(os.path.join(self.folder, "errors"), errors="replace") as errors:
                raise diagnostics.failure(command, status, errors.read(), label) from None
        if "error" in reply:
            raise ToolchainError(f"{self.library[0]} cannot be used as NVRTC: {reply['error']}")
        return reply

    def end(self) -> None:
        processes.stop(self.process)
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            with contextlib.suppress(OSError):
                pipe.close()
        scratch.remove(self.folder)
        _alive.discard(self)


_alive: set[Worker] = set()
_idle: dict[Worker, None] = {}  # Oldest first. Taking one out is a single step, so threads need no lock.


@contextlib.contextmanager
def borrow(library: str, settings: Settings, key: str | None = None) -> Iterator[Worker]:
    """An idle worker or a new one, for the precompiled header `key` or for none.

    NVRTC 13.0 can crash when it makes a precompiled header after other compiles, so a worker has one purpose for life.
    """
    wanted = library, inputs.stamps([library])
    worker = None
    for candidate in reversed(_idle.copy()):
        suits = candidate.library == wanted and (candidate.purpose == key or not candidate.used)
        if suits and _idle.pop(candidate, False) is None:
            if candidate.process.poll() is None and os.path.isdir(candidate.folder):
                worker = candidate
                break
            candidate.end()
    worker = worker or Worker(library, settings)
    worker.purpose = key
    try:
        yield worker
    except BaseException:
        worker.end()
        raise
    if worker in _alive:
        _idle[worker] = None
    # In a burst, the next job is about to take the newest.
    for spare in list(_idle)[:-_SPARE]:
        if _idle.pop(spare, False) is None:
            spare.end()


def describe(library: str, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """NVRTC's version and targets, and the files that it consists of."""
    with borrow(library, settings) as worker:
        reply = worker.ask(None, [library], "its description", settings)
    return (reply, reply.pop("files")) if reply else describe(library, settings)


@atexit.register
def end_all() -> None:
    for worker in list(_alive):
        worker.end()


def _forget_all() -> None:
    """A forked child must not talk to its parent's workers, nor keep them alive."""
    for worker in _alive:
        worker.process.returncode = 0
        for pipe in (worker.process.stdin, worker.process.stdout):
            if pipe and not pipe.closed:  # Another thread may hold the pipe's lock, so close() could block.
                null = os.open(os.devnull, os.O_RDWR)
                os.dup2(null, pipe.fileno(), inheritable=False)
                os.close(null)
    _alive.clear()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_all)
