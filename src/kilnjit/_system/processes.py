"""The only module that starts other programs. Commands are argument lists, and never go through a shell."""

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
from typing import NamedTuple, NoReturn

from kilnjit import _core
from kilnjit._system import log, package
from kilnjit._system.parallel import check_cancelled
from kilnjit._system.settings import Settings
from kilnjit.errors import InterruptedBuildError, ToolchainError

POLL_SECONDS = 0.05
LAUNCHER = f"{package.TOOLS_FOLDER}/kilnjit-launcher"
# The launcher's `struct Report`: the program's exit status, and an errno if it could not be started.
_REPORT = struct.Struct("ii")
# The launcher gets the three standard streams as descriptors 0 to 2, and the pipe for its report as descriptor 3.
_FIRST_FREE_DESCRIPTOR = 4
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)

_running: set[Process] = set()


class Finished(NamedTuple):
    status: int
    output: str
    errors: str


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def check(self, command: Sequence[str]) -> None:
        """Raise InterruptedBuildError if the build has been cancelled or its time is up."""
        check_cancelled()
        if time.monotonic() > self._end:
            raise InterruptedBuildError(
                f"{os.path.basename(command[0])} timed out after {self._seconds:g} s and was stopped. "
                "Increase KILNJIT_TIMEOUT or timeout= if the build needs longer.",
                command=command,
            )


class Process:
    """A program that runs under native/tools/launcher.c, in a process group of its own.

    subprocess.Popen is not used because it can hang. It waits for an internal pipe to close, and a child that another
    thread forks at that moment keeps the pipe open.
    """

    def __init__(self, command: Sequence[str], cwd: str, env: Mapping[str, str], streams: Sequence[int]) -> None:
        """Start the program. `streams` holds the descriptors for its standard input, output and error."""
        self._program = command[0]
        self._status: int | None = None
        self._is_reaped = False
        with contextlib.ExitStack() as cleanup:
            try:
                self._report_pipe, write_end = os.pipe()
                cleanup.callback(os.close, write_end)
                _running.add(self)
                actions = []
                for number, descriptor in enumerate([*streams, write_end]):
                    # The dup2 actions overwrite descriptors 0 to 3, so first duplicate each one to a higher number.
                    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, _FIRST_FREE_DESCRIPTOR)
                    cleanup.callback(os.close, copy)
                    actions.append((os.POSIX_SPAWN_DUP2, copy, number))
                self.pid = os.posix_spawn(
                    LAUNCHER,
                    [LAUNCHER, cwd, *command],
                    env,
                    file_actions=actions,
                    setpgroup=0,
                    setsigdef=_IGNORED_BY_PYTHON,
                )
            except (OSError, ValueError) as error:
                self._close()
                raise ToolchainError(f"{command[0]} cannot be run: {error}.") from None

    def poll(self) -> int | None:
        """Return the exit status, which is negative for a signal, or None if the program is still running."""
        if self._status is None and is_readable(self._report_pipe, 0):
            self._read_report()
        return self._status

    def wait(self, check: Callable[[], None]) -> int:
        """Wait for the exit status. `check` is called many times a second, and may raise to end the wait."""
        while (status := self.poll()) is None:
            is_readable(self._report_pipe, POLL_SECONDS)
            check()
        return status

    def stop(self) -> None:
        """Kill the program and its descendants, unless the program has already exited. Then reap the launcher."""
        if self._is_reaped:
            return
        self._is_reaped = True
        if self._status is None:
            self._status = -signal.SIGKILL
            self._kill_group()
        with contextlib.suppress(ChildProcessError):  # If SIGCHLD is ignored, Linux has already reaped the child.
            os.waitpid(self.pid, 0)
        self._close()

    def _read_report(self) -> None:
        report = os.read(self._report_pipe, _REPORT.size)
        if not report:
            # The launcher ended without a report, which happens only if a signal killed it.
            self._status = -signal.SIGKILL
            self._kill_group()
            return
        self._status, error = _REPORT.unpack(report)
        if error:
            raise ToolchainError(f"{self._program} cannot be run: {os.strerror(error)}.")

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def _close(self) -> None:
        if self in _running:
            _running.discard(self)
            os.close(self._report_pipe)

    def _disown(self) -> None:
        self._status = -signal.SIGKILL
        self._is_reaped = True
        self._close()


def announce(command: Sequence[str], settings: Settings) -> None:
    """Print a command if the user has asked to see commands, or else log it."""
    if settings.print_commands:
        log.say(shlex.join(command))
    else:
        log.debug(shlex.join(command))


def run(
    command: Sequence[str], settings: Settings, cwd: str = "/", env: Mapping[str, str | None] | None = None
) -> Finished:
    """Run a program to its end. `env` overrides variables of its environment, and a value of None removes one."""
    announce(command, settings)
    deadline = Deadline(settings.timeout)
    # LC_ALL=C keeps the program's messages in English, because kilnjit parses them.
    variables = {**settings.env, "LC_ALL": "C", **(env or {})}
    environment = {name: value for name, value in variables.items() if value is not None}
    # Capture output in files. A compiler wrapper may leave a daemon running, which would hold a pipe open for ever.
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


def run_in_foreground(command: Sequence[str], env: Mapping[str, str]) -> int:
    """Run a program on this process's terminal, and return its status as a shell would. The program handles Ctrl-C."""
    earlier_handler = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        _, status = os.waitpid(os.posix_spawn(command[0], list(command), env, setsigdef=_IGNORED_BY_PYTHON), 0)
    finally:
        signal.signal(signal.SIGINT, earlier_handler)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else 128 - code


def become(command: Sequence[str]) -> NoReturn:
    """Replace this process with a program. The process id, streams and environment are inherited."""
    try:
        os.execv(command[0], list(command))
    except OSError as error:
        raise ToolchainError(f"{command[0]} cannot be run: {error.strerror}.") from None


def is_readable(descriptor: int, wait_seconds: float) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(wait_seconds * 1000))


def _disown_all() -> None:
    """In a forked child, close the report pipes. While a pipe stays open, its launcher cannot see the parent exit."""
    for process in list(_running):
        process._disown()


os.register_at_fork(after_in_child=_disown_all)
