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
# Ctrl-C reaches only the main thread. These tell the threads that work for it to stop.
_cancellations: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("cancel", default=())


def check_cancelled() -> None:
    if any(event.is_set() for event in _cancellations.get()):
        raise InterruptedBuildError("the build was cancelled.")


def in_parallel(work: Callable[[T], R], items: Sequence[T], jobs: int) -> list[R]:
    """Map over threads. The first failure, or Ctrl-C, stops the processes of all the others.

    A ThreadPoolExecutor would refuse work once the main thread has ended.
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

    helpers: list[threading.Thread] = []
    token = _cancellations.set((*_cancellations.get(), cancel))
    try:
        for _ in range(min(jobs, len(items)) - 1):
            if helper := threads.start(functools.partial(contextvars.copy_context().run, take_items), "job"):
                helpers.append(helper)
        take_items()
        for helper in helpers:
            helper.join()
    finally:
        cancel.set()
        _cancellations.reset(token)
        for helper in helpers:
            helper.join()
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
    return [results[index] for index in range(len(items))]
