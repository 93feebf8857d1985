"""Tries code that may crash in a forked child, to learn whether the code is safe to run in this process."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable
from typing import NoReturn

from kilnjit import _core


def last_words(action: Callable[[], object], seconds: int) -> str:
    """Run `action` in a forked child. Return what the child printed if it crashed or timed out, else ""."""
    with open(_core.memory_file("kilnjit"), "w+b") as output:
        with warnings.catch_warnings(action="ignore"):  # fork() warns of deadlocks, but the child has a timeout.
            child = os.fork()
        if child == 0:
            _run_child(action, output.fileno(), seconds)
        with contextlib.suppress(ChildProcessError):  # If SIGCHLD is ignored, this is raised once the child has ended.
            os.waitpid(child, 0)
        output.seek(0)
        return output.read().decode(errors="replace")


def _run_child(action: Callable[[], object], output: int, seconds: int) -> NoReturn:
    try:
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        os.dup2(output, 1)
        os.dup2(output, 2)
        action()
    finally:
        os.ftruncate(output, 0)
        os._exit(0)
