"""Works with torch_npu, if the program has imported it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def module() -> Any:
    """Return `torch.npu`, or None if torch_npu has not been imported."""
    return getattr(sys.modules.get("torch"), "npu", None)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[int]:
    """Make the device current, and yield its current stream. A `device` of -1 means the current device.

    The call core enters this around each call.
    """
    npu = module()
    if not npu:
        yield 0
        return
    previous = npu.current_device()
    npu.set_device(previous if device < 0 else device)  # A new thread has no context until this is called.
    try:
        # torch_npu queues its work on a host thread, and a launch would overtake it. Reading this drains the queue.
        yield npu.current_stream().npu_stream
    finally:
        if device not in (-1, previous):
            npu.set_device(previous)
