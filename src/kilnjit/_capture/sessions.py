"""`capture` and KILNJIT_CAPTURE: which calls are captured. A capture that fails never changes the program's result."""

from __future__ import annotations

import contextlib
import fnmatch
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kilnjit import _core
from kilnjit._capture.snapshot import Snapshot
from kilnjit._system import log, scratch, settings, threads
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit.errors import ArgumentError, CaptureError, Error, LaunchError

DEFAULT_SIZE = "10G"

_lock = threads.Lock()
_open: list[Captures] = []
_from_environment: list[Captures] = []


class Captures:
    """`folders` has each capture, and `skipped` says why any call that was wanted has none."""

    def __init__(self, directory: StrPath, match: str, skip: int, count: int | None, max_size: int | str) -> None:
        for name, number in (("skip", skip), ("count", count or 0)):
            if isinstance(number, bool) or not isinstance(number, int) or number < 0:
                raise ArgumentError(f"{name} needs a whole number, but got {number!r}.")
        if not isinstance(match, str):
            raise ArgumentError(f"match needs a pattern such as '*gemm*', but got {match!r}.")
        self.folders: list[Path] = []
        self.skipped: list[str] = []
        self._directory, self._match = absolute_path("the capture's directory", directory), match
        self._to_skip, self._to_take = skip, count
        self._room = settings.parse_size(str(max_size), "the capture's size")
        self._numbers = itertools.count()
        self._matched, self._passed_over = False, set[str]()

    def _wants(self, name: str) -> bool:
        bare = re.split(r"[<(]", name)[0]
        if not any(fnmatch.fnmatchcase(text, self._match) for text in (name, bare, bare.rpartition("::")[2])):
            self._passed_over.add(bare)
            return False
        self._matched = True
        with _lock.held():
            if self._to_skip:
                self._to_skip -= 1
                return False
            if self._to_take == 0:
                return False
            self._to_take = self._to_take and self._to_take - 1
            return True

    def _observe(self, step: _core.Step) -> Any:
        if self._to_take == 0:
            return step._run()
        name, folder, wanted = "a call", None, False
        try:
            snapshot = Snapshot(step)
            name = snapshot.manifest.name
            if wanted := self._wants(name):
                self._reserve(snapshot.plan())
                folder = self._new_folder(name)
                snapshot.save_inputs(folder)
                self.folders.append(Path(folder))
        except (Error, OSError, MemoryError) as error:
            if folder:
                scratch.remove(folder)
            if wanted and self._to_take is not None:
                with _lock.held():
                    self._to_take += 1
            folder = None
            self._report(f"{name} was not captured", error)
        if folder is None:
            return step._run()

        try:
            result = step._run()
        except LaunchError as error:
            with contextlib.suppress(OSError):
                snapshot.save_failure(folder, error)
            raise
        try:
            try:
                snapshot.save_outputs(folder, result)
            except LaunchError as error:  # The device has found a fault. The program will meet it as it would have.
                snapshot.save_failure(folder, error)
        except (Error, OSError) as error:
            self._report(f"the outputs of {name} were not captured", error)
        return result

    def _reserve(self, size: int) -> None:
        with _lock.held():
            if size > self._room:
                raise CaptureError("it would pass the size quota. Raise max_size= or KILNJIT_CAPTURE_SIZE")
            self._room -= size

    def _new_folder(self, name: str) -> str:
        """Making it claims its number, among processes too."""
        os.makedirs(self._directory, exist_ok=True)
        label = re.sub(r"\W+", "_", re.split(r"[<(]", name)[0], flags=re.A)[-80:]
        while True:
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder := f"{self._directory}/{next(self._numbers):04}-{label}")
                return folder

    def _report(self, what: str, error: BaseException) -> None:
        message = f"{what}: {str(error).rstrip('.')}."
        if message not in self.skipped:
            self.skipped.append(message)
            try:
                log.warn(message)
            except RuntimeWarning:  # Warnings have been made errors, but the call must still be made.
                log.say(message)


def _update() -> None:
    _core.observe(_open[-1]._observe if _open else None)


@contextlib.contextmanager
def capture(
    directory: StrPath, *, match: str = "*", skip: int = 0, count: int | None = None, max_size: int | str = DEFAULT_SIZE
) -> Iterator[Captures]:
    """Save each call that any thread makes in a subfolder, from which `replay` can make it again.

    Of the calls whose name fits the pattern `match`, the first `skip` are passed over and the next `count` are saved.
    """
    session = Captures(directory, match, skip, count, max_size)
    _open.append(session)
    _update()
    try:
        yield session
    finally:
        _open.remove(session)
        _update()
    if session._passed_over and not session._matched:
        log.warn(f"no call fits match={match!r}. There were calls of {', '.join(sorted(session._passed_over)[:10])}.")


def start_from_environment() -> None:
    with _lock.held():
        if not _from_environment:
            environment, prefix = settings.read(), "KILNJIT_CAPTURE"
            skip, count = (environment.number(f"{prefix}_{name}", least=0) for name in ("SKIP", "COUNT"))
            match, size = environment.get(f"{prefix}_MATCH") or "*", environment.get(f"{prefix}_SIZE") or DEFAULT_SIZE
            _from_environment.append(Captures(environment.get(prefix), match, skip or 0, count, size))
            _open[:0] = _from_environment
            _update()
