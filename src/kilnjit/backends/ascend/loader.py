"""Loads a library that launches on an NPU, or on the simulator."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from kilnjit.artifact import Artifact, Entry
from kilnjit.backends.ascend.targets import SIMULATOR
from kilnjit.backends.host import loader as host
from kilnjit.recipe import Recipe


class Module(host.Module):
    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        if recipe.target != SIMULATOR:
            from kilnjit.backends.ascend import runtime

            runtime.preload()
            self.target = "npu_host"
        super().__init__(artifact, recipe)

    def plan(self, entry: Entry, dtypes: Mapping[str, str]) -> tuple[object, ...]:
        signature, target, callback, *rest = super().plan(entry, dtypes)
        return signature, target, on_device if target == "npu_host" else callback, *rest


def torch_npu() -> Any:
    """`torch.npu`, or None if torch_npu has not been imported."""
    return getattr(sys.modules.get("torch"), "npu", None)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[int]:
    """The call core enters this around each call. It yields the current stream. -1 is the current device."""
    if not (npu := torch_npu()):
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
