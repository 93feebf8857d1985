"""Manages the sandbox: a child process in which calls can crash or hang without harming the caller.

Requests and replies are pickled. Each CPU request runs in its own fork, so such requests cannot affect each other.
A device context is slow to create, so requests for a device share one context, and the process exits at the first
fault.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import itertools
import os
import pickle
import resource
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self, TypeVar

from kilnjit import _core, _devices
from kilnjit._devices.device import Device
from kilnjit._system import parallel, paths, settings, workers
from kilnjit._system.workers import Crashed as Crashed
from kilnjit._system.workers import exit_text as exit_text
from kilnjit.errors import CaptureError, Error

T = TypeVar("T")
_UNSET = ("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_ARCH", "KILNJIT_CHECK")
_START_SECONDS = 120.0

# An idle sandbox holds several hundred MB of GPU memory, so keep only one for each `module` (see Sandbox).
_pools: dict[str, workers.Pool[Sandbox]] = collections.defaultdict(lambda: workers.Pool(max_idle=1))
_fflush = ctypes.CDLL(None).fflush  # fflush(NULL) flushes whatever a call has printed through C's stdio.


class TimedOut(Exception):
    """A request has taken too long, and its process has been stopped."""


class Sandbox(workers.WorkerProcess):
    """The parent's handle to a sandbox process. The process runs `python -m module`, and `module` calls `serve`."""

    def __init__(self, module: str, platform: str, device_index: int, wrapper: Sequence[str] = ()) -> None:
        self._command = [*wrapper, sys.executable, "-P", "-m", module, platform, str(device_index)]
        self._variables: dict[str, str] = {}
        self._is_ready = False
        self._key: object = None  # `borrow` reuses an idle sandbox only if this key matches.
        self.printed = ""  # What the last request printed. Long output is cut to its tail.

    @classmethod
    def borrow(cls, module: str, device: Device, idle_seconds: float) -> contextlib.AbstractContextManager[Sandbox]:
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
            sandbox._variables = device.environment_for_sandbox()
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
        self.launch(self._command, paths.working_folder() or "/", environment | self._variables)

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
        if message.get("is_last"):
            self.end()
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


def serve(answer: Callable[[Any, Device], object], warm_up: Callable[[Device], None] | None = None) -> NoReturn:
    """Main loop of the sandbox process: answer requests until the parent closes the pipe. argv names the device."""
    platform, index, *identity = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash here is expected, and needs no core file.
    # Move the pipes off stdin and stdout, so that user code cannot consume requests or print into the replies.
    requests = os.fdopen(os.dup(0), "rb")
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send(**message: object) -> None:
        data = pickle.dumps(message)
        replies.write(len(data).to_bytes(workers.LENGTH_BYTES) + data)
        replies.flush()

    def loop() -> None:
        device.open_stream()
        send(is_ready=True)
        if warm_up:
            warm_up(device)
        while requests.peek():
            request = pickle.load(requests)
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
        device = (
            _find_device(platform, identity[0]) if any(identity) else _devices.get(platform).open_device(int(index))
        )
        device.within(loop)
    except Error as error:
        # The parent passes an identity only for a device that it has opened. So the fault lies in sharing the device.
        unshared = CaptureError(f"the call's device cannot be opened by a second process: {error}")
        send(failure=unshared if identity else portable(error))
    os._exit(0)


def portable(error: Error) -> Error:
    """Return a picklable copy of an error. The copy's class is the error's public base, a direct subclass of Error."""
    public_class: type[Error] = next((base for base in type(error).__mro__ if Error in base.__bases__), Error)
    return public_class(str(error))


def _find_device(platform: str, identity: str) -> Device:
    """Return the device with this identity. If none matches, `open_device` raises when the indices run out."""
    devices = (_devices.get(platform).open_device(index) for index in itertools.count())
    return next(device for device in devices if device.identity() == identity)


def in_fork(answer: Callable[[], T]) -> T:
    """Call `answer` in a fork of this process, and return its result. Raise Crashed if the fork dies."""
    with open(_core.memory_file("reply"), "r+b") as file:
        child = os.fork()
        if child == 0:
            try:
                file.write(pickle.dumps(answer()))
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
    return pickle.loads(reply)  # type: ignore[no-any-return]
