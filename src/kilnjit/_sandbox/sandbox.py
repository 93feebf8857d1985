"""Keeps a process in which calls can crash or hang without harm to the caller.

Requests and replies are lines of JSON. A request for the host is served in a fork of that process, so none can spoil
the next. A device's context is slow to make, so those requests share one, and the process ends at its first fault.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import json
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

from kilnjit import _core, _toolchains
from kilnjit._devices.device import Device
from kilnjit._sandbox.replay.messages import Failure
from kilnjit._system import parallel, paths, processes, settings
from kilnjit.errors import CaptureError, Error

_UNSET = ("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_ARCH", "KILNJIT_CHECK")
_START_SECONDS = 120.0
_MAX_PRINTED_BYTES = 16 << 20

_fflush = ctypes.CDLL(None).fflush  # With None, this writes out what a call has printed through C's streams.


class Crashed(Exception):
    """The process has ended during a request."""

    def __init__(self, status: int) -> None:
        super().__init__(exit_text(status))
        self.status = status


class TimedOut(Exception):
    """A request has taken too long, and its process has been stopped."""


def exit_text(status: int) -> str:
    return signal.Signals(-status).name if status < 0 else f"status {status}"


class Sandbox:
    """The caller's side. `module` is the program to run, which calls `serve`."""

    def __init__(self, module: str, target: str, device_index: int, wrapper: Sequence[str] = ()) -> None:
        self._command = [*wrapper, sys.executable, "-P", "-m", module, target, str(device_index)]
        self._variables: dict[str, str] = {}
        self._process: processes.Process | None = None
        self._is_ready = False
        self.printed = ""  # This is the end of what the last request printed.

    @classmethod
    def beside(cls, module: str, device: Device) -> Self:
        """Return a sandbox on the very device that this process uses, in which calls may be made to fault."""
        device.check_can_fault()
        sandbox = cls(module, device.target, device.index)
        sandbox._command.append(device.identity())
        sandbox._variables = device.environment_for_sandbox()
        return sandbox

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Start the process unless it is running. This does not wait until it is ready."""
        if self.is_running:
            return
        self.stop()
        environment = {**settings.read().without(*_UNSET).env, "PYTHONPATH": ":".join(filter(None, sys.path))}
        environment |= self._variables
        childs_input, self._requests = os.pipe()
        self._replies, childs_output = os.pipe()
        self._output = _core.memory_file("output")
        try:
            streams = [childs_input, childs_output, self._output]
            self._process = processes.Process(self._command, paths.working_folder() or "/", environment, streams)
        except BaseException:
            self._close_streams()
            raise
        finally:
            os.close(childs_input)
            os.close(childs_output)

    def stop(self) -> None:
        process, self._process = self._process, None
        self._is_ready = False
        if process:
            process.stop()
            self._close_streams()

    def ask(self, request: object, timeout: float) -> Any:
        """Return the reply. The time for the process to start does not count toward `timeout`."""
        self.start()
        try:
            self._wait_until_ready()
            printed_before = os.fstat(self._output).st_size
            with contextlib.suppress(BrokenPipeError), open(self._requests, "w", closefd=False) as requests:
                print(json.dumps(request), file=requests)
            try:
                message = self._receive(timeout)
            finally:
                self.printed = self._printed_since(printed_before)
        except BaseException:
            self.stop()
            raise
        if message.get("is_last"):
            self.stop()
        if "status" in message:
            raise Crashed(message["status"])
        return message["reply"]

    def _close_streams(self) -> None:
        for descriptor in (self._requests, self._replies, self._output):
            os.close(descriptor)

    def _wait_until_ready(self) -> None:
        if self._is_ready:
            return
        try:
            message = self._receive(_START_SECONDS)
        except (Crashed, TimedOut):
            reason = self._printed_since(0).strip().rpartition("\n")[2] or "it gave no answer"
            raise CaptureError(f"the process that makes the call could not start: {reason}") from None
        if "failure" in message:
            raise Failure(*message["failure"]).to_error()
        self._is_ready = True

    def _printed_since(self, start: int) -> str:
        start = max(start, os.fstat(self._output).st_size - _MAX_PRINTED_BYTES)
        return os.pread(self._output, _MAX_PRINTED_BYTES, start).decode(errors="replace")

    def _receive(self, timeout: float) -> Any:
        process = self._process
        assert process is not None
        deadline = time.monotonic() + timeout

        def check() -> None:
            parallel.check_cancelled()
            if (status := process.poll()) is not None:
                raise Crashed(status)
            if time.monotonic() > deadline:
                raise TimedOut

        line = b""
        while not line.endswith(b"\n"):
            processes.wait_readable(self._replies, check)
            part = os.read(self._replies, 1 << 20)
            if not part:
                raise Crashed(process.wait(check))
            line += part
        return json.loads(line)


def serve(answer: Callable[[Any, Device], object], warm_up: Callable[[Device], None] | None = None) -> NoReturn:
    """Answer requests until the caller closes the pipe. The program's arguments name the device."""
    target, index, *identity = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash here is expected, and needs no core file.
    # The calls must neither read the requests nor print among the replies.
    requests = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(**message: object) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def loop() -> None:
        device.open_stream()
        send(is_ready=True)
        if warm_up:
            warm_up(device)
        for line in requests:
            request = json.loads(line)
            if device.is_host:
                try:
                    send(reply=in_fork(functools.partial(answer, request, device)))
                except Crashed as crash:
                    send(status=crash.status)
                continue
            reply = answer(request, device)
            is_usable = device.release()
            _fflush(None)
            send(reply=reply, is_last=not is_usable)

    try:
        device = _find_device(target, identity[0]) if any(identity) else _toolchains.open_device(target, int(index))
        device.within(loop)
    except Error as error:
        # If the caller has this device itself, its call is not at fault.
        unshared = CaptureError(f"another process cannot have its device: {error}")
        send(failure=Failure.of(unshared if identity else error))
    os._exit(0)


def _find_device(target: str, identity: str) -> Device:
    """Asking for the identity of a device beyond the last raises an error."""
    devices = (_toolchains.open_device(target, index) for index in itertools.count())
    return next(device for device in devices if device.identity() == identity)


def in_fork(answer: Callable[[], object]) -> Any:
    """Return what `answer` returns, in a fork of this process. It must be data that JSON can hold."""
    with open(_core.memory_file("reply"), "r+b") as file:
        child = os.fork()
        if child == 0:
            try:
                file.write(json.dumps(answer()).encode())
                file.flush()
            except BaseException as error:
                sys.excepthook(type(error), error, error.__traceback__)
                os._exit(1)
            _fflush(None)
            os._exit(0)
        _, wait_status = os.waitpid(child, 0)
        status = os.waitstatus_to_exitcode(wait_status)
        file.seek(0)
        reply = file.read()
    if status or not reply:
        raise Crashed(status)
    return json.loads(reply)
