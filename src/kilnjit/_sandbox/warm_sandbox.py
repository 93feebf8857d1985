"""Keeps the last sandbox of each program running for a while, since it takes longer to start than a request does."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from kilnjit._devices.device import Device
from kilnjit._sandbox.sandbox import Sandbox
from kilnjit._system import paths, settings

# A thread takes its sandbox out of this dict. That is a single step, so threads need no lock.
_idle: dict[tuple[object, ...], tuple[Sandbox, threading.Timer]] = {}
os.register_at_fork(after_in_child=_idle.clear)


@contextlib.contextmanager
def borrow(module: str, device: Device, idle_seconds: float) -> Iterator[Sandbox]:
    """Yield a sandbox on this device, which may not have started yet. An idle one holds several hundred MB of a GPU."""
    environment = settings.read().without("PYTEST_CURRENT_TEST").env  # pytest changes that variable for each test.
    key = (module, device.target, device.index, paths.working_folder(), frozenset(environment.items()))
    for other in _idle.keys() - {key}:
        if other[0] == module:
            _end(other)
    sandbox, timer = _idle.pop(key, (None, None))
    if timer:
        timer.cancel()
    sandbox = sandbox or Sandbox.beside(module, device)
    try:
        yield sandbox
    except BaseException:
        sandbox.stop()
        raise
    if not sandbox.is_running:
        sandbox.stop()
        return
    timer = threading.Timer(idle_seconds, _end, [key])
    timer.daemon = True
    if _idle.setdefault(key, (sandbox, timer))[0] is sandbox:
        timer.start()
    else:
        sandbox.stop()


def _end(key: tuple[object, ...]) -> None:
    sandbox, timer = _idle.pop(key, (None, None))
    if sandbox and timer:
        timer.cancel()
        sandbox.stop()
