"""A progress bar for slow steps, shown only on a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from kilnjit._system import threads

QUIET_SECONDS = 2.0
_terminal = threading.Lock()


@contextlib.contextmanager
def showing(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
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
