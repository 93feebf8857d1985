"""The one place that starts processes. It takes argument lists, and never uses a shell."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import shlex
import signal
import struct
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kilnjit import _core
from kilnjit._system import log, package
from kilnjit._system.parallel import check_cancelled
from kilnjit._system.settings import Settings
from kilnjit.errors import InterruptedBuildError, ToolchainError

POLL_SECONDS = 0.05
LAUNCHER = f"{package.TOOLS_FOLDER}/kilnjit-launcher"
_REPORT = struct.Struct("ii")  # The launcher's `struct Report`.


class Finished(NamedTuple):
    status: int
    output: str
    errors: str


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    def check(self, command: Sequence[str]) -> None:
        check_cancelled()
        if time.monotonic() > self._end:
            raise InterruptedBuildError(
                f"{os.path.basename(command[0])} timed out after {self._seconds:g} s and was stopped. "
                "Raise timeout= if the build needs longer.",
                command=command,
            )


def announce(command: Sequence[str], settings: Settings) -> None:
    (log.say if settings.print_commands else log.debug)(shlex.join(command))


class Process:
    """A program that runs under native/tools/launcher.c, in a process group of its own.

    It is not started by subprocess.Popen, which waits for a pipe that a child forked by another thread may keep open.
    """

    def __init__(self, command: Sequence[str], cwd: str, env: Mapping[str, str], streams: Sequence[int]) -> None:
        """`streams` are the descriptors of its standard input, output and error."""
        self._program = command[0]
        self._status: int | None = None
        self._is_reaped = False
        with contextlib.ExitStack() as cleanup:
            try:
                self.reports, launchers_end = os.pipe()
                cleanup.callback(os.close, launchers_end)
                _running.add(self)
                actions = []
                for number, descriptor in enumerate([*streams, launchers_end]):
                    # A copy above 3 cannot be overwritten by an earlier action.
                    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 4)
                    cleanup.callback(os.close, copy)
                    actions.append((os.POSIX_SPAWN_DUP2, copy, number))
                self.pid = os.posix_spawn(
                    LAUNCHER,
                    [LAUNCHER, cwd, *command],
                    env,
                    file_actions=actions,
                    setpgroup=0,
                    setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
                )
            except (OSError, ValueError) as error:
                self._close()
                raise ToolchainError(f"{command[0]} cannot be run: {error}.") from None

    def poll(self) -> int | None:
        """Its exit status, which is negative for a signal, or None while it runs."""
        if self._status is None and _is_readable(self.reports, 0):
            report = os.read(self.reports, _REPORT.size)
            # Only a signal ends the launcher before it has reported.
            self._status, error = _REPORT.unpack(report) if report else (-signal.SIGKILL, 0)
            if not report:
                self._kill_group()
            if error:
                raise ToolchainError(f"{self._program} cannot be run: {os.strerror(error)}.")
        return self._status

    def wait(self, check: Callable[[], None]) -> int:
        """`check` is called many times a second, and may raise."""
        while (status := self.poll()) is None:
            _is_readable(self.reports, POLL_SECONDS)
            check()
        return status

    def stop(self) -> None:
        """Kill the program and all that it has started, unless it has ended by itself."""
        if self._is_reaped:
            return
        self._is_reaped = True
        if self._status is None:
            self._status = -signal.SIGKILL
            self._kill_group()
        with contextlib.suppress(ChildProcessError):  # The kernel reaps it if this process ignores SIGCHLD.
            os.waitpid(self.pid, 0)
        self._close()

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _close(self) -> None:
        if self in _running:
            _running.discard(self)
            os.close(self.reports)

    def _disown(self) -> None:
        self._status, self._is_reaped = -signal.SIGKILL, True
        self._close()


_running: set[Process] = set()


def _disown_all() -> None:
    """A forked child closes its copies of the launchers' pipes, so that they still close when its parent ends."""
    for process in list(_running):
        process._disown()


os.register_at_fork(after_in_child=_disown_all)


def run(
    command: Sequence[str], settings: Settings, cwd: str = "/", env: Mapping[str, str | None] | None = None
) -> Finished:
    """`env` changes the environment. None removes a variable."""
    announce(command, settings)
    deadline = Deadline(settings.timeout)
    changed = {**settings.env, "LC_ALL": "C", **(env or {})}  # kilnjit reads the messages.
    environment = {name: value for name, value in changed.items() if value is not None}
    # Files, not pipes: a daemon that a compiler wrapper leaves behind would hold a pipe open.
    with (
        open(os.devnull, "rb") as nothing,
        open(_core.memory_file("output"), "rb") as output,
        open(_core.memory_file("errors"), "rb") as errors,
    ):
        process = Process(command, cwd, environment, [file.fileno() for file in (nothing, output, errors)])
        try:
            status = process.wait(lambda: deadline.check(command))
        finally:
            process.stop()
        output.seek(0)
        errors.seek(0)
        return Finished(status, os.fsdecode(output.read()), os.fsdecode(errors.read()))


def _is_readable(descriptor: int, seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def wait_readable(descriptor: int, check: Callable[[], None]) -> None:
    while not _is_readable(descriptor, POLL_SECONDS):
        check()
