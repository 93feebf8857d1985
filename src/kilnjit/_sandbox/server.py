"""The sandbox process's side of the pipe. The process imports what it needs once, and forks *workers* to answer.

On the host, each request normally gets a new worker, so requests cannot affect each other. A device context is slow to
create, so a worker on a device answers requests until a fault ends its context. The server itself never opens a device.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import pickle
import resource
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, NoReturn, TypeVar

from kilnjit import _devices
from kilnjit._devices.device import Device
from kilnjit._system import processes, workers
from kilnjit._system.workers import Crashed
from kilnjit.errors import CaptureError, Error

T = TypeVar("T")

_fflush = ctypes.CDLL(None).fflush  # fflush(NULL) flushes whatever a call has printed through C's stdio.


class Service(NamedTuple):
    answer: Callable[[Any, Device], object]
    warm_up: Callable[[Device], None] | None = None  # Runs in each new worker.
    # Says whether a worker that has answered before may take a request, on the host too. If not, a new worker gets the
    # request. Such a service needs many workers, so on a device the server then keeps a spare one ready.
    may_reuse: Callable[[Any], bool] | None = None


class _Reply(NamedTuple):
    value: object
    is_last: bool


def serve(service: Service) -> NoReturn:
    """Answer requests until the parent closes the pipe. argv names the device."""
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

    team = _Team(service)
    try:
        team.current.wait_until_ready()
        send(is_ready=True)
        while requests.peek():
            try:
                send(reply=team.ask(pickle.load(requests)))
            except Crashed as crash:
                send(status=crash.status)
            team.replace_if_ended()
    except Error as error:
        send(failure=error)
    team.end()
    os._exit(0)


class _Team:
    """The current worker, and perhaps a spare one."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.current = _Worker(service)
        self._spare: _Worker | None = None

    def ask(self, request: object) -> object:
        while not (reply := self.current.ask(request)):
            self.replace_if_ended()
        return reply.value

    def replace_if_ended(self) -> None:
        ended = self.current
        if not ended.has_ended:
            return
        self.current = self._spare or _Worker(self._service)
        if self._service.may_reuse and not ended.is_on_host:
            self._spare = _Worker(self._service)
        ended.end()

    def end(self) -> None:
        for worker in filter(None, (self.current, self._spare)):
            worker.end()


class _Child:
    """A fork of this process, which does some work and sends messages."""

    _dying: list[int] = []

    def __init__(self, work: Callable[[], None], connection: Connection[Any, Any]) -> None:
        self.connection = connection
        self._pid = os.fork()
        if self._pid:
            return
        try:
            work()
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        os._exit(0)

    def receive(self) -> Any:
        """Return the next message, or raise Crashed."""
        # A process that the call started may hold the pipe open, so end-of-file may never come.
        while not self.connection.poll(processes.POLL_SECONDS):
            if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
        with contextlib.suppress(EOFError, OSError):
            if self.connection.poll():
                return self.connection.recv()
        _, wait_status = os.waitpid(self._pid, 0)
        self._pid = 0
        raise Crashed(os.waitstatus_to_exitcode(wait_status))

    def end(self) -> None:
        """Kill the child. Do not wait for it, since unmapping torch or ending a device context is slow."""
        self.connection.close()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            self._dying.append(self._pid)
        self._dying[:] = [pid for pid in self._dying if os.waitpid(pid, os.WNOHANG)[0] == 0]


os.register_at_fork(after_in_child=_Child._dying.clear)


class _Worker(_Child):
    def __init__(self, service: Service) -> None:
        ours, theirs = Pipe()
        super().__init__(lambda: _work(service, theirs), ours)
        theirs.close()
        self._is_ready = False
        self.is_on_host = False
        self.has_ended = False

    def wait_until_ready(self) -> None:
        if self._is_ready:
            return
        try:
            self.is_on_host = self._next_message()
        except Crashed as crash:
            raise CaptureError(f"the process that makes the call could not start: it ended with {crash}") from None
        self._is_ready = True

    def ask(self, request: object) -> _Reply | None:
        """Return None if the worker has declined the request."""
        self.wait_until_ready()
        self.has_ended = True
        try:
            self.connection.send(request)
        except OSError:  # It was killed while idle, perhaps by a thread that an earlier call left behind.
            return None
        reply: _Reply | None = self._next_message()
        self.has_ended = not reply or reply.is_last
        return reply

    def _next_message(self) -> Any:
        message = self.receive()
        if isinstance(message, Error):  # The worker cannot use its device.
            raise message
        return message


def _work(service: Service, connection: Connection[Any, Any]) -> None:
    def answer_requests() -> None:
        device.open_stream()
        connection.send(device.is_host)
        if service.warm_up:
            service.warm_up(device)
        request = connection.recv()
        while True:
            value = service.answer(request, device)
            is_usable = device.release() and bool(service.may_reuse or not device.is_host)
            _fflush(None)
            connection.send(_Reply(value, is_last=not is_usable))
            request = connection.recv()
            if service.may_reuse and not service.may_reuse(request):
                connection.send(None)
                return

    platform, index, *identity = sys.argv[1:]
    try:
        if any(identity):
            device = _find_device(platform, identity[0])
        else:
            device = _devices.get(platform).open_device(int(index))
        device.within(answer_requests)
    except Error as error:
        # The parent passes an identity only for a device that it has opened. So the fault lies in sharing the device.
        unshared = CaptureError(f"the call's device cannot be opened by a second process: {error}")
        connection.send(unshared if identity else portable(error))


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
    ours, theirs = Pipe(duplex=False)

    def reply() -> None:
        result = answer()
        _fflush(None)
        theirs.send(result)

    child = _Child(reply, ours)
    theirs.close()
    try:
        result: T = child.receive()
        return result
    finally:
        child.end()
