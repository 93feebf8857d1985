"""Starts NVRTC workers, keeps idle ones for the next compile, and ends them."""

from __future__ import annotations

import atexit
import contextlib
import marshal
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypedDict

from kilnjit._cpp import diagnostics, include_scan
from kilnjit._system import file_state, processes, scratch
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda.nvrtc.unused_variables import Assembler
from kilnjit._toolchains.observation import Observation, Observer
from kilnjit.errors import ToolchainError

IDLE_SECONDS = 300  # After this long a worker retires, which frees its memory and loses its precompiled header.
_MAX_IDLE_WORKERS = 4  # A worker that has compiled CUTLASS holds about 350 MB.

_alive: set[Worker] = set()
# The oldest idle worker comes first. Taking one out of a dict is a single step, so threads need no lock.
_idle: dict[Worker, Literal[True]] = {}


class CompileRequest(TypedDict):
    """A request to compile, which worker.py reads by these field names."""

    action: Literal["compile"]
    unit: bytes
    headers: dict[bytes, bytes]  # NVRTC takes these files from memory, by name.
    options: list[bytes]
    fork: bool  # If this is true, the compile runs in a fork of the worker.


class Precompiled(NamedTuple):
    """The files that a worker's precompiled header was made from, and their stamps at that time."""

    observation: Observation
    stamps: bytes
    assembler: Assembler | None  # This is set if the headers have many unused variables, which are worth dropping.
    is_borrowed: bool = False  # It came from the cache, and NVRTC has yet to accept it.


class Worker:
    """A process that runs worker.py, with the pipes that lead to it."""

    def __init__(self, library: str, settings: Settings) -> None:
        self.library = library
        self.library_stamp = file_state.stamps([library])
        self.pch_key: str | None = None
        self.has_compiled = False
        self._has_replied = False
        self.precompiled: Precompiled | None = None
        self.folder = scratch.create(settings.temp_folders)
        script = os.path.join(os.path.dirname(__file__), "worker.py")
        command = [sys.executable, "-I", "-S", script, library, str(IDLE_SECONDS)]
        self.observer = Observer(self.folder)
        env = {
            **settings.env,
            "TMPDIR": self.folder,
            "KILNJIT_FIXED_ADDRESSES": "1",
            "KILNJIT_CLEAN_TEXT": "1",
            **self.observer.variables(settings),
        }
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

    def describe(self, command: Sequence[str], label: str, settings: Settings) -> dict[str, Any] | None:
        """Return the worker's description of NVRTC, or None if the worker has just retired."""
        return self._ask({"action": "describe"}, command, label, settings)

    def compile(
        self, request: CompileRequest, command: Sequence[str], label: str, settings: Settings
    ) -> dict[str, Any] | None:
        """Return the reply, or None if the worker has just retired.

        Afterwards, the observer's log has what this compile read, and nothing else.
        """
        if not self._has_replied:
            self.describe(command, label, settings)  # Wait for Python to start, since it reads files of its own.
        with contextlib.suppress(FileNotFoundError):  # A worker deletes its folder as it retires.
            self.observer.clear()
        self.has_compiled = True
        return self._ask(request, command, label, settings)

    def _ask(
        self, request: Mapping[str, object], command: Sequence[str], label: str, settings: Settings
    ) -> dict[str, Any] | None:
        """Send a request and wait for the reply. `command` and `label` are only for error messages."""
        deadline = processes.Deadline(settings.timeout)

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
            messages = include_scan.content(os.path.join(self.folder, "errors")).decode(errors="replace")
            raise diagnostics.failure(command, status, messages, label) from None
        self._has_replied = True
        if "error" in reply:
            raise ToolchainError(f"{self.library} cannot be used as NVRTC: {reply['error']}")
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


@contextlib.contextmanager
def borrow(library: str, settings: Settings, pch_key: str | None = None, fresh: bool = False) -> Iterator[Worker]:
    """Lend an idle worker or a new one. With `fresh`, the worker is one that has never compiled.

    NVRTC 13.0 can crash when it makes a precompiled header after other compiles. So all the compiles of a worker have
    the same `pch_key`, which is None for those that use no precompiled header.
    """
    worker = _take_idle(library, pch_key, fresh) or Worker(library, settings)
    worker.pch_key = pch_key
    try:
        yield worker
    except BaseException:
        worker.end()
        raise
    if worker in _alive:
        _idle[worker] = True
    # The oldest are the ones to end, because in a burst the next job is about to take the newest.
    for surplus in list(_idle)[:-_MAX_IDLE_WORKERS]:
        if _remove_from_idle(surplus):
            surplus.end()


def describe(library: str, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """Return NVRTC's version and targets, and the files that it consists of."""
    reply = None
    while not reply:  # There is no reply if the worker has just retired.
        with borrow(library, settings) as worker:
            reply = worker.describe([library], "its description", settings)
    del reply["fixed_address"]
    files = reply.pop("files")
    return reply, files


@atexit.register
def end_all() -> None:
    for worker in list(_alive):
        worker.end()


def _take_idle(library: str, pch_key: str | None, fresh: bool) -> Worker | None:
    """Take the newest idle worker that suits the compile and is still running."""
    library_stamp = file_state.stamps([library])
    for worker in reversed(_idle.copy()):
        if worker.library != library or worker.library_stamp != library_stamp:
            continue
        if worker.has_compiled and (fresh or worker.pch_key != pch_key):
            continue
        if not _remove_from_idle(worker):
            continue
        if worker.process.poll() is None and os.path.isdir(worker.folder):
            return worker
        worker.end()
    return None


def _remove_from_idle(worker: Worker) -> bool:
    """Take the worker off the idle list. Return False if another thread has taken it first."""
    return _idle.pop(worker, False)


def _forget_all() -> None:
    """Drop the workers in a forked child, which must not talk to its parent's workers nor keep them alive."""
    for worker in list(_alive):
        worker.close_pipes()
    _idle.clear()


os.register_at_fork(after_in_child=_forget_all)
