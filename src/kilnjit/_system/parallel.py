"""Runs work on several threads, and cancels the rest when one part fails."""

from __future__ import annotations

import collections
import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from kilnjit._system import threads
from kilnjit.errors import InterruptedBuildError

T = TypeVar("T")
R = TypeVar("R")
# One event for each enclosing call of `in_parallel`, set to tell that call's threads to stop. The events are needed
# because Ctrl-C interrupts only the main thread.
_cancellations: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("cancel", default=())


def check_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise InterruptedBuildError("the build was cancelled.")


def in_parallel(work: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """Call `work` on each item, on up to `jobs` threads, and return the results in order.

    The first failure, or Ctrl-C, cancels the other calls and stops their subprocesses. A ThreadPoolExecutor is not
    used because it refuses work once the main thread has ended.
    """
    cancel = threading.Event()
    pending = collections.deque(enumerate(items))
    results: dict[int, R] = {}
    failures: list[BaseException] = []

    def take_items() -> None:
        while not cancel.is_set():
            try:
                index, item = pending.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
            except BaseException as error:
                failures.append(error)
                cancel.set()

    workers: list[threading.Thread] = []
    token = _cancellations.set((*_cancellations.get(), cancel))
    try:
        extra_threads = min(jobs, len(items)) - 1  # The calling thread takes items too.
        for _ in range(extra_threads):
            context = contextvars.copy_context()
            if worker := threads.start(functools.partial(context.run, take_items), "job"):
                workers.append(worker)
        take_items()
        for worker in workers:
            worker.join()
    finally:
        cancel.set()
        _cancellations.reset(token)
        for worker in workers:
            worker.join()

    if failures:
        # KeyboardInterrupt and SystemExit take precedence over ordinary errors.
        interruptions = [failure for failure in failures if not isinstance(failure, Exception)]
        raise (interruptions or failures)[0]
    return [results[index] for index in range(len(items))]


def side_by_side(*calls: Callable[[], R]) -> list[R]:
    return in_parallel(lambda call: call(), calls, len(calls))
