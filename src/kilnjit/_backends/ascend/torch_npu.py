"""Works with torch_npu, if the program has imported it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


def module() -> Any:
    """`torch.npu`, or None if torch_npu has not been imported."""
    return getattr(sys.modules.get("torch"), "npu", None)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[int]:
    """The call core enters this around each call. It yields the current stream. -1 is the current device."""
    if not (npu := module()):
        yield 0
        return
    before = npu.current_device()
    npu.set_device(before if device < 0 else device)  # A new thread has no context until this is called.
    try:
        # torch_npu queues its work on a host thread, and a launch would overtake it. Reading this drains the queue.
        yield npu.current_stream().npu_stream
    finally:
        if device not in (-1, before):
            npu.set_device(before)
