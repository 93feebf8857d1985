"""Logging, warnings and progress. `logging` is imported only when someone may be listening."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from kilnjit import settings, threads

if TYPE_CHECKING:
    import logging

QUIET_SECONDS = 2.0

_warned: set[object] = set()
_terminal = threading.Lock()


def _logger() -> logging.Logger | None:
    level = settings.log_level()
    if not level and "logging" not in sys.modules:
        return None
    import logging

    logger = logging.getLogger("kilnjit")
    if level in ("debug", "info", "warning", "error"):
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("kilnjit: %(message)s"))
            logger.addHandler(handler)
    elif level:
        warn_once("KILNJIT_LOG", f"KILNJIT_LOG must be info or debug, but is {level!r}.")
    return logger


def info(message: str) -> None:
    if logger := _logger():
        logger.info("%s", message)


def debug(message: str) -> None:
    if logger := _logger():
        logger.debug("%s", message)


def say(message: str) -> None:
    """Print what the user has asked to see."""
    print(f"kilnjit: {message}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """It is reported at the user's own line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("kilnjit", "contextlib"):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"kilnjit: {message}", RuntimeWarning, stacklevel=level)


def warn_once(topic: object, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warn(message)


@contextlib.contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a slow step on a terminal, one at a time. Yields the function that counts a part as done."""
    if not (sys.stderr and sys.stderr.isatty() and _terminal.acquire(blocking=False)):
        yield lambda: None
        return
    done: list[None] = []
    over = threading.Event()
    painter = threads.start(lambda: _paint(title, total, done, over), "progress")
    try:
        yield lambda: done.append(None)
    finally:
        over.set()
        if painter:
            painter.join()
        _terminal.release()


def _paint(title: str, total: int | None, done: list[None], over: threading.Event) -> None:
    if over.wait(QUIET_SECONDS):
        return
    from rich import progress as bars
    from rich.console import Console

    middle = [bars.BarColumn(), bars.MofNCompleteColumn()] if total else []
    columns = [bars.SpinnerColumn(), bars.TextColumn("kilnjit: {task.description}", markup=False), *middle]
    with bars.Progress(
        *columns, bars.TimeElapsedColumn(), console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=total)
        bar.tasks[0].start_time = bar.get_time() - QUIET_SECONDS
        while not over.wait(0.1):
            bar.update(task, completed=len(done))
