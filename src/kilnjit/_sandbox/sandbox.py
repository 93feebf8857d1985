"""Manages the sandbox: a child process in which calls can crash or hang without harming the caller.

Requests and replies are pickled. server.py is the child's side.
"""

from __future__ import annotations

import collections
import contextlib
import pickle
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from kilnjit._devices.device import Device
from kilnjit._system import parallel, paths, settings, workers
from kilnjit._system.workers import Crashed as Crashed
from kilnjit._system.workers import exit_text as exit_text
from kilnjit.errors import CaptureError, Error

_UNSET = ("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_ARCH", "KILNJIT_CHECK")
_START_SECONDS = 120.0

# An idle sandbox holds several hundred MB of GPU memory, so keep only one for each `module` (see Sandbox).
_pools: dict[str, workers.Pool[Sandbox]] = collections.defaultdict(lambda: workers.Pool(max_idle=1))


class TimedOut(Exception):
    """A request has taken too long, and its process has been stopped."""


class Sandbox(workers.WorkerProcess):
    """The parent's handle to a sandbox process. The process runs `python -m module`, which calls `server.serve`."""

    def __init__(self, module: str, platform: str, device_index: int, wrapper: Sequence[str] = ()) -> None:
        self._command = [*wrapper, sys.executable, "-P", "-m", module, platform, str(device_index)]
        self.variables: dict[str, str] = {}  # The process gets these, besides this process's own.
        self._is_ready = False
        self._key: object = None  # `borrow` reuses an idle sandbox only if this key matches.
        self.printed = ""  # What the last request printed. Long output is cut to its tail.

    @classmethod
    def borrow(
        cls, module: str, device: Device, idle_seconds: float, variables: Mapping[str, str] | None = None
    ) -> contextlib.AbstractContextManager[Sandbox]:
        """Lend a sandbox that uses the same physical device as `device`. Its process may not have started yet.

        After use, the process is kept for `idle_seconds`, since starting a process takes longer than a request.
        """
        environment = settings.read().without("PYTEST_CURRENT_TEST").env  # pytest changes that variable for each test.
        key = (device.platform, device.index, paths.working_folder(), dict(environment))
        pool = _pools[module]
        sandbox = pool.take(lambda idle: idle._key == key)
        if not sandbox:
            pool.shrink_to(0)
            device.check_can_fault()
            sandbox = cls(module, device.platform, device.index)
            sandbox._command.append(device.identity())
            sandbox.variables = {**device.environment_for_sandbox(), **(variables or {})}
            sandbox._key = key
        return pool.using(sandbox, idle_seconds)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    def start(self) -> None:
        """Start the process if it is not running. Do not wait for it to become ready."""
        if self.is_running:
            return
        self.end()
        self._is_ready = False
        environment = {**settings.read().without(*_UNSET).env, "PYTHONPATH": ":".join(filter(None, sys.path))}
        self.launch(self._command, paths.working_folder() or "/", environment | self.variables)

    def ask(self, request: object, timeout: float) -> Any:
        """Send a request and return the reply. A reply that is an Error is raised. `timeout` excludes start-up."""
        self.start()
        try:
            self._wait_until_ready()
            printed_before = self.printed_size()
            self.send(pickle.dumps(request))
            try:
                message = self._receive(timeout)
            finally:
                self.printed = self.printed_since(printed_before)
        except BaseException:
            self.end()
            raise
        if "failure" in message:
            self.end()
            raise message["failure"]
        if "status" in message:
            raise Crashed(message["status"])
        if isinstance(message["reply"], Error):
            raise message["reply"]
        return message["reply"]

    def _wait_until_ready(self) -> None:
        if self._is_ready:
            return
        try:
            message = self._receive(_START_SECONDS)
        except (Crashed, TimedOut):
            reason = self.printed_since(0).strip().rpartition("\n")[2] or "it gave no answer"
            raise CaptureError(f"the process that makes the call could not start: {reason}") from None
        if "failure" in message:
            raise message["failure"]
        self._is_ready = True

    def _receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout

        def check() -> None:
            parallel.check_cancelled()
            if time.monotonic() > deadline:
                raise TimedOut

        return pickle.loads(self.receive(check))
