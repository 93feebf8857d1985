"""A progress bar for slow work, shown only on a terminal."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterator

from kilnjit._system import threads

_DELAY_SECONDS = 2.0  # Work that ends sooner than this shows no bar.
_REFRESH_SECONDS = 0.1

_terminal_lock = threading.Lock()  # Only one bar is shown at a time.
_is_hidden = contextvars.ContextVar("is_hidden", default=False)


def hide() -> None:
    """Show no bar for this thread's work. A bar for background work would mix with the program's own output."""
    _is_hidden.set(True)


@contextlib.contextmanager
def showing(title: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Show a progress bar while the block runs. Yield a function to call each time one of `total` parts is done."""
    is_terminal = sys.stderr and sys.stderr.isatty()
    if not is_terminal or _is_hidden.get() or not _terminal_lock.acquire(blocking=False):
        yield lambda: None
        return
    parts_done: list[None] = []
    finished = threading.Event()
    drawing_thread = threads.start(lambda: _draw(title, total, parts_done, finished), "progress")
    try:
        yield lambda: parts_done.append(None)
    finally:
        finished.set()
        if drawing_thread:
            drawing_thread.join()
        _terminal_lock.release()


def _draw(title: str, total: int | None, parts_done: list[None], finished: threading.Event) -> None:
    if finished.wait(_DELAY_SECONDS):
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.SpinnerColumn(), progress.TextColumn("kilnjit: {task.description}", markup=False)]
    if total:
        columns += [progress.BarColumn(), progress.MofNCompleteColumn()]
    columns.append(progress.TimeElapsedColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        bar.tasks[0].start_time = bar.get_time() - _DELAY_SECONDS  # The elapsed time includes the delay.
        while not finished.wait(_REFRESH_SECONDS):
            bar.update(task, completed=len(parts_done))
