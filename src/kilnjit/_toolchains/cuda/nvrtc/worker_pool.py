"""Starts NVRTC worker processes, sends them requests, and picks an idle one for each compile."""

from __future__ import annotations

import contextlib
import marshal
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit._cpp import diagnostics
from kilnjit._system import file_state, processes, scratch, workers
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda.nvrtc.unused_variables import Assembler
from kilnjit._toolchains.observation import Observation, Observer
from kilnjit.errors import ToolchainError

# A worker exits after idling this long, which frees its memory but loses its precompiled header. The worker tracks the
# timeout itself, because a timer thread in this process would make the user's forks unsafe.
IDLE_SECONDS = 300

_pool: workers.Pool[Worker] = workers.Pool(max_idle=4)  # A worker that has compiled CUTLASS holds about 350 MB.


class Precompiled(NamedTuple):
    """The files that a worker's precompiled header was made from, and their stamps (stat results) at that time."""

    observation: Observation
    stamps: bytes
    assembler: Assembler | None  # How to run ptxas after dropping unused variables. None if too few would be dropped.
    is_borrowed: bool = False  # The header came from the cache, and NVRTC has not yet accepted it.


class Worker(workers.WorkerProcess):
    """A process that runs worker.py, in a folder of its own."""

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
        self.launch(command, self.folder, env)

    @property
    def is_running(self) -> bool:
        return super().is_running and os.path.isdir(self.folder)  # A cleaner of /tmp may have deleted the folder.

    def describe(self, command: Sequence[str], label: str, settings: Settings) -> dict[str, Any] | None:
        """Return NVRTC's version, targets and files, or None if the worker has just exited on its idle timeout."""
        return self._ask({"action": "describe"}, command, label, settings)

    def compile(
        self, request: Mapping[str, object], command: Sequence[str], label: str, settings: Settings
    ) -> dict[str, Any] | None:
        """Send a compile request (see worker.py). Return the reply, or None if the worker exited on its idle timeout.

        Afterwards, the log in `self.observer` lists exactly the files that this compile read.
        """
        if not self._has_replied:
            self.describe(command, label, settings)  # Wait for the worker's start-up, whose reads must not be logged.
        with contextlib.suppress(FileNotFoundError):  # A worker deletes its folder as it exits.
            self.observer.clear()
        self.has_compiled = True
        return self._ask(request, command, label, settings)

    def _ask(
        self, request: Mapping[str, object], command: Sequence[str], label: str, settings: Settings
    ) -> dict[str, Any] | None:
        """Send a request and wait for the reply. `command` and `label` are only for error messages."""
        deadline = processes.Deadline(settings.timeout)
        self.send(marshal.dumps(request))  # type: ignore[arg-type]
        try:
            reply: dict[str, Any] = marshal.loads(self.receive(lambda: deadline.check(command)))
        except workers.Crashed as crash:
            if crash.status == 0 and self._has_replied:
                return None
            raise diagnostics.failure(command, crash.status, self.printed_since(0), label) from None
        self._has_replied = True
        if "error" in reply:
            raise ToolchainError(f"{self.library} cannot be used as NVRTC: {reply['error']}")
        return reply

    def end(self) -> None:
        super().end()
        scratch.remove(self.folder)


def borrow(
    library: str, settings: Settings, pch_key: str | None = None, fresh: bool = False
) -> contextlib.AbstractContextManager[Worker]:
    """Lend an idle worker, or start a new one. With `fresh`, lend only a worker that has never compiled.

    NVRTC 13.0 can crash if it makes a precompiled header after other compiles, so each worker is tied to one `pch_key`.
    That key identifies the precompiled header, and is None for compiles without one.
    """
    library_stamp = file_state.stamps([library])

    def suits(idle: Worker) -> bool:
        if idle.library != library or idle.library_stamp != library_stamp:
            return False
        return not idle.has_compiled or (idle.pch_key == pch_key and not fresh)

    worker = _pool.take(suits) or Worker(library, settings)
    worker.pch_key = pch_key
    return _pool.using(worker)


def describe(library: str, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """Return NVRTC's version and targets, and the paths of NVRTC's library files."""
    reply = None
    while not reply:  # Retry if the worker has just exited on its idle timeout.
        with borrow(library, settings) as worker:
            reply = worker.describe([library], "its list of supported GPUs", settings)
    del reply["fixed_address"]
    files = reply.pop("files")
    return reply, files
