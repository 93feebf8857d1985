"""Keeps the last sandbox of each program running for a while, since starting one takes longer than a request."""

from __future__ import annotations

import collections
import contextlib

from kilnjit._devices.device import Device
from kilnjit._sandbox.sandbox import Sandbox
from kilnjit._system import paths, settings, workers

# An idle sandbox holds several hundred MB of a GPU, so each program keeps only one.
_pools: dict[str, workers.Pool[Sandbox]] = collections.defaultdict(lambda: workers.Pool(max_idle=1))


def borrow(module: str, device: Device, idle_seconds: float) -> contextlib.AbstractContextManager[Sandbox]:
    """Lend a sandbox on this device. It may not have started yet."""
    environment = settings.read().without("PYTEST_CURRENT_TEST").env  # pytest changes that variable for each test.
    key = (device.platform, device.index, paths.working_folder(), dict(environment))
    pool = _pools[module]
    sandbox = pool.take(lambda idle: idle.key == key)
    if not sandbox:
        pool.shrink_to(0)
        sandbox = Sandbox.beside(module, device)
        sandbox.key = key
    return pool.using(sandbox, idle_seconds)
