"""The sandbox process's side of the pipe. The process imports what it needs once, and forks *workers* to answer.

On the host, each request gets a new worker, so requests cannot affect each other. A device context is slow to create,
so a worker on a device answers requests until a fault ends its context. The server itself never opens a device.
"""

from __future__ import annotations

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

from kilnjit import _core, _devices
from kilnjit._devices.device import Device
from kilnjit._system import workers
from kilnjit._system.workers import Crashed
from kilnjit.errors import CaptureError, Error

T = TypeVar("T")

_fflush = ctypes.CDLL(None).fflush  # fflush(NULL) flushes whatever a call has printed through C's stdio.


class Service(NamedTuple):
    answer: Callable[[Any, Device], object]
    warm_up: Callable[[Device], None] | None = None  # Runs in each new worker.
    # Says whether a worker that has answered before may take a request. If not, a new worker gets the request. Such
    # a service needs many workers, so from then on the server keeps a spare one ready.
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


class _Worker:
    def __init__(self, service: Service) -> None:
        self._connection, theirs = Pipe()
        self._pid = _fork(lambda: _work(service, theirs))
        theirs.close()
        self._is_ready = False
        self.is_on_host = False
        self.has_ended = False

    def wait_until_ready(self) -> None:
        if self._is_ready:
            return
        try:
            greeting = self._receive()
        except Crashed as crash:
            raise CaptureError(f"the process that makes the call could not start: it ended with {crash}") from None
        self.is_on_host = greeting
        self._is_ready = True

    def ask(self, request: object) -> _Reply | None:
        """Return None if the worker has declined the request."""
        self.wait_until_ready()
        try:
            self._connection.send(request)
        except OSError:  # It was killed while idle, or by a thread that an earlier call left behind.
            self.has_ended = True
            return None
        reply: _Reply | None = self._receive()
        self.has_ended = not reply or reply.is_last
        return reply

    def end(self) -> None:
        """Kill the worker. Do not wait for it, since ending a device context is slow."""
        self._connection.close()
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            _dying.append(self._pid)
        _dying[:] = [pid for pid in _dying if os.waitpid(pid, os.WNOHANG)[0] == 0]

    def _receive(self) -> Any:
        try:
            message = self._connection.recv()
        except (EOFError, ConnectionError):
            status = _wait_for(self._pid)
            self._pid = 0
            self.has_ended = True
            raise Crashed(status) from None
        if isinstance(message, Error):  # The worker cannot use its device.
            raise message
        return message


_dying: list[int] = []


def _work(service: Service, connection: Connection[Any, Any]) -> None:
    def answer_requests() -> None:
        device.open_stream()
        connection.send(device.is_host)
        if service.warm_up:
            service.warm_up(device)
        request = connection.recv()
        while True:
            value = service.answer(request, device)
            is_usable = not device.is_host and device.release()
            _fflush(None)
            connection.send(_Reply(value, is_last=not is_usable))
            request = connection.recv()
            if service.may_reuse and not service.may_reuse(request):
                connection.send(None)
                return

    # Only the worker may hold its end open. Otherwise the server could not tell that the worker has died.
    os.register_at_fork(after_in_child=connection.close)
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
    with open(_core.memory_file("reply"), "r+b") as file:

        def write_reply() -> None:
            file.write(pickle.dumps(answer()))
            file.flush()

        status = _wait_for(_fork(write_reply))
        file.seek(0)
        reply = file.read()
    if status or not reply:
        raise Crashed(status)
    return pickle.loads(reply)  # type: ignore[no-any-return]


def _fork(work: Callable[[], None]) -> int:
    """Start a child that does `work` and exits. Return its process id."""
    if child := os.fork():
        return child
    try:
        work()
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        os._exit(1)
    _fflush(None)
    os._exit(0)


def _wait_for(child: int) -> int:
    _, wait_status = os.waitpid(child, 0)
    return os.waitstatus_to_exitcode(wait_status)
