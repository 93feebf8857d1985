"""Starts NVRTC workers, keeps idle ones for the next compile, and ends them."""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kilnjit._backends.observation import Observation, Observer
from kilnjit._bindings import diagnostics, include_scan
from kilnjit._system import file_state, processes, scratch
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError

IDLE_SECONDS = 300  # Then a worker gives its memory back, and its precompiled header with it.
_SPARE = 4  # Idle workers that are kept. One that has compiled CUTLASS holds about 350 MB.


class Precompiled(NamedTuple):
    """What a worker's precompiled header was made from."""

    observation: Observation
    stamps: bytes


class Worker:
    def __init__(self, library: str, settings: Settings) -> None:
        self.library = library, file_state.stamps([library])
        self.purpose: str | None = None
        self.used = False
        self._has_replied = False
        self.precompiled: Precompiled | None = None
        # A precompiled header is valid only in the folder where it was made, so a worker has one for life.
        self.folder = scratch.create(settings.temp_folders)
        script = os.path.join(os.path.dirname(__file__), "worker.py")
        command = [sys.executable, "-I", "-S", script, library, str(IDLE_SECONDS)]
        self.observer = Observer(self.folder)
        env = {**settings.env, "TMPDIR": self.folder, **self.observer.variables(settings)}
        workers_input, self._requests = os.pipe()
        self._replies, workers_output = os.pipe()
        try:
            with open(os.path.join(self.folder, "errors"), "wb") as errors:
                streams = workers_input, workers_output, errors.fileno()
                self.process = processes.Process(command, self.folder, env, streams)
        finally:
            os.close(workers_input)
            os.close(workers_output)
        _alive.add(self)

    def compile(self, request: object, command: Sequence[str], label: str, settings: Settings) -> dict[str, Any] | None:
        """As `ask`. Afterwards, the observer's log has what this compile read, and nothing else."""
        if not self._has_replied:  # Python reads files of its own as the worker starts.
            self.ask(None, command, label, settings)
        with contextlib.suppress(FileNotFoundError):  # A worker deletes its folder as it retires.
            self.observer.clear()
        return self.ask(request, command, label, settings)

    def ask(self, request: object, command: Sequence[str], label: str, settings: Settings) -> dict[str, Any] | None:
        """The reply, or None if the worker had just retired."""
        deadline = processes.Deadline(settings.timeout)
        self.used |= request is not None

        def check() -> None:
            deadline.check(command)
            if self.process.poll() is not None:
                raise EOFError

        with contextlib.suppress(BrokenPipeError), open(self._requests, "wb", closefd=False) as requests:
            requests.write(marshal.dumps(request))  # type: ignore[arg-type]
        try:
            processes.wait_readable(self._replies, check)
            with open(self._replies, "rb", closefd=False) as replies:
                reply: dict[str, Any] = marshal.load(replies)
        except (EOFError, ValueError):
            status = self.process.wait(lambda: deadline.check(command))
            if status == 0 and self._has_replied:
                return None
            said = include_scan.content(os.path.join(self.folder, "errors")).decode(errors="replace")
            raise diagnostics.failure(command, status, said, label) from None
        self._has_replied = True
        if "error" in reply:
            raise ToolchainError(f"{self.library[0]} cannot be used as NVRTC: {reply['error']}")
        return reply

    def end(self) -> None:
        if self in _alive:
            self.close_pipes()
            self.process.stop()
            scratch.remove(self.folder)

    def close_pipes(self) -> None:
        _alive.discard(self)
        os.close(self._requests)
        os.close(self._replies)


_alive: set[Worker] = set()
_idle: dict[Worker, None] = {}  # Oldest first. Taking one out is a single step, so threads need no lock.


@contextlib.contextmanager
def borrow(library: str, settings: Settings, key: str | None = None, fresh: bool = False) -> Iterator[Worker]:
    """An idle worker or a new one, for the precompiled header `key` or for none.

    NVRTC 13.0 can crash when it makes a precompiled header after other compiles, so a worker has one purpose for life.
    """
    wanted = library, file_state.stamps([library])
    worker = None
    for candidate in reversed(_idle.copy()):
        suits = candidate.library == wanted and (not candidate.used or (candidate.purpose == key and not fresh))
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
    for worker in list(_alive):
        worker.close_pipes()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_all)
