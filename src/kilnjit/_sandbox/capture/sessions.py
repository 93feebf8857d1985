"""Decides which calls are captured (saved to disk for replay), for `capture()` and for KILNJIT_CAPTURE.

A capture that fails never changes the program's result.
"""

from __future__ import annotations

import atexit
import contextlib
import fnmatch
import importlib
import itertools
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from kilnjit import _core
from kilnjit._sandbox.capture.base_snapshot import BaseSnapshot
from kilnjit._sandbox.capture.snapshot import Snapshot
from kilnjit._sandbox.extension import watching
from kilnjit._sandbox.extension.functions import ExtensionCall
from kilnjit._sandbox.manifests import base_name
from kilnjit._system import log, scratch, settings, threads
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit.errors import ArgumentError, CaptureError, Error, LaunchError

DEFAULT_SIZE = "10G"
_MAX_LABEL_LENGTH = 80  # A folder's name keeps this many characters from the end of the function's name.
_MAX_NAMES_IN_WARNING = 10

__tracebackhide__ = True  # Hide this module's frames from pytest's tracebacks.

ObservedCall = _core.Step | ExtensionCall

_lock = threads.Lock()
_open_sessions: list[Captures] = []  # Only the last one receives calls.
_environment_session: Captures | None = None
guard: Callable[[ObservedCall], None] | None = None  # Checks each call before it runs. Set by `guard_calls`.


class Captures:
    """The calls that one `capture` block has saved.

    `folders` lists the folder of each capture. `skipped` lists the reasons why matching calls could not be saved.
    """

    def __init__(self, directory: StrPath, match: str, skip: int, count: int | None, max_size: int | str) -> None:
        for name, number in (("skip", skip), ("count", count or 0)):
            if isinstance(number, bool) or not isinstance(number, int) or number < 0:
                raise ArgumentError(f"{name} needs a whole number, but got {number!r}.")
        if not isinstance(match, str):
            raise ArgumentError(f"match needs a pattern such as '*gemm*', but got {match!r}.")
        self.folders: list[Path] = []
        self.skipped: list[str] = []
        self._directory = absolute_path("the capture's directory", directory)
        self._pattern = match
        self._left_to_skip = skip
        self._left_to_save = count  # None means that there is no limit.
        self._bytes_left = settings.parse_size(str(max_size), "the capture's size")
        self._folder_numbers = itertools.count()
        self._has_matched = False
        self._unmatched_names: set[str] = set()

    def _observe(self, call: ObservedCall) -> Any:
        """Run a call, and capture it if it passes the filters. Every call is routed to this method."""
        if self._left_to_save == 0:
            return _run(call)
        started = self._save_inputs(call)
        if started is None:
            return _run(call)
        snapshot, folder = started
        try:
            result = _run(call)
        except Exception as error:
            with contextlib.suppress(OSError):
                snapshot.save_failure(folder, error)
            raise
        self._save_outputs(snapshot, folder, result)
        return result

    def _save_inputs(self, call: ObservedCall) -> tuple[BaseSnapshot, str] | None:
        """Start a capture, and return its snapshot and folder. Return None if the call is unwanted or saving fails."""
        name = "a call"
        folder = None
        is_wanted = False
        try:
            snapshot: BaseSnapshot | None = None
            if isinstance(call, ExtensionCall):
                name = call.function.name
            else:
                snapshot = Snapshot(call)
                name = snapshot.manifest.name
            is_wanted = self._matches(name) and self._count_call()
            if not is_wanted:
                return None
            snapshot = snapshot or _snapshot_of_extension(call)
            self._reserve(snapshot.prepare())
            folder = self._new_folder(name)
            snapshot.save_inputs(folder)
            self.folders.append(Path(folder))
        except (Error, OSError, MemoryError) as error:
            if folder:
                scratch.remove(folder)
            if is_wanted and self._left_to_save is not None:
                with _lock.held():
                    self._left_to_save += 1  # A call that was not saved does not use up `count`.
            self._report(f"{name} was not captured", error)
            return None
        return snapshot, folder

    def _save_outputs(self, snapshot: BaseSnapshot, folder: str, result: object) -> None:
        try:
            try:
                snapshot.save_outputs(folder, result)
                with _lock.held():
                    self._bytes_left -= snapshot.unforeseen_bytes
            except LaunchError as error:
                # Synchronizing exposed a device fault. Do not raise: the program will see it later, as usual.
                snapshot.save_failure(folder, error)
        except (Error, OSError) as error:
            self._report(f"the outputs of {snapshot.manifest.name} were not captured", error)

    def _matches(self, name: str) -> bool:
        """Say whether the pattern matches a name. `ns::f<4>` is also tried as `ns::f` and as `f`."""
        qualified = base_name(name)
        if any(fnmatch.fnmatchcase(text, self._pattern) for text in (name, qualified, qualified.split("::")[-1])):
            self._has_matched = True
            return True
        self._unmatched_names.add(qualified)
        return False

    def _report_if_unmatched(self, setting: str, report: Callable[[str], None]) -> None:
        if self._unmatched_names and not self._has_matched:
            names = sorted(self._unmatched_names)[:_MAX_NAMES_IN_WARNING]
            report(f"no call fits {setting}={self._pattern!r}. There were calls of {', '.join(names)}.")

    def _count_call(self) -> bool:
        """Count a matching call against `skip` and `count`, and say whether to save it."""
        with _lock.held():
            if self._left_to_skip:
                self._left_to_skip -= 1
                return False
            if self._left_to_save == 0:
                return False
            if self._left_to_save:
                self._left_to_save -= 1
            return True

    def _reserve(self, size: int) -> None:
        with _lock.held():
            if size > self._bytes_left:
                raise CaptureError("it would exceed the size quota. Raise max_size= or KILNJIT_CAPTURE_SIZE")
            self._bytes_left -= size

    def _new_folder(self, name: str) -> str:
        """Create the next numbered folder. `mkdir` fails on an existing folder, so no two processes share one."""
        os.makedirs(self._directory, exist_ok=True)
        label = re.sub(r"\W+", "_", base_name(name), flags=re.ASCII)[-_MAX_LABEL_LENGTH:]
        while True:
            folder = f"{self._directory}/{next(self._folder_numbers):04}-{label}"
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder)
                return folder

    def _report(self, what: str, error: BaseException) -> None:
        message = f"{what}: {str(error).rstrip('.')}."
        if message not in self.skipped:
            self.skipped.append(message)
            try:
                log.warn(message)
            except RuntimeWarning:  # Warnings are set to raise, but the user's call must still run.
                log.say(message)


@contextlib.contextmanager
def capture(
    directory: StrPath, *, match: str = "*", skip: int = 0, count: int | None = None, max_size: int | str = DEFAULT_SIZE
) -> Iterator[Captures]:
    """Save each call, from any thread, in its own subfolder of `directory`. `replay` can run a saved call again.

    Only calls whose name matches the glob `match` are considered. The first `skip` such calls are skipped, and the next
    `count` are saved.
    """
    session = Captures(directory, match, skip, count, max_size)
    _open_sessions.append(session)
    _update_observer()
    try:
        yield session
    finally:
        _open_sessions.remove(session)
        _update_observer()
    session._report_if_unmatched("match", log.warn)


def start_from_environment() -> None:
    """Start the session that KILNJIT_CAPTURE asks for, unless it has started already."""
    global _environment_session
    with _lock.held():
        if _environment_session is not None:
            return
        environment = settings.read()
        _environment_session = Captures(
            directory=environment.get("KILNJIT_CAPTURE"),
            match=environment.get("KILNJIT_CAPTURE_MATCH") or "*",
            skip=environment.number("KILNJIT_CAPTURE_SKIP", least=0) or 0,
            count=environment.number("KILNJIT_CAPTURE_COUNT", least=0),
            max_size=environment.get("KILNJIT_CAPTURE_SIZE") or DEFAULT_SIZE,
        )
        atexit.register(_environment_session._report_if_unmatched, "KILNJIT_CAPTURE_MATCH", log.say)
        _open_sessions.insert(0, _environment_session)  # An open `capture` block takes precedence.
        _update_observer()


def guard_calls(function: Callable[[ObservedCall], None]) -> None:
    """Run `function` before each C++ call, but after its inputs are captured. `function` may raise to stop the call."""
    global guard
    guard = function
    _update_observer()


def _run(call: ObservedCall) -> Any:
    if guard:
        guard(call)
    return call._run()


def _snapshot_of_extension(call: ObservedCall) -> BaseSnapshot:
    module = importlib.import_module("kilnjit._sandbox.extension.snapshot")  # It imports torch.
    snapshot: BaseSnapshot = module.ExtensionSnapshot(call)
    return snapshot


def _update_observer() -> None:
    observer: Callable[[ObservedCall], Any] | None = _run if guard else None
    if _open_sessions:
        observer = _open_sessions[-1]._observe
    _core.observe(observer)
    watching.observe(observer)
