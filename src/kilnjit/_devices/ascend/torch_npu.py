"""Works with torch_npu, if the program has imported it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

# torch_npu's ids of the formats with plain memory layout: UNDEFINED, NCHW, NHWC, ND, HWCN, NDHWC, NCDHW, NC and NCL.
_PLAIN_FORMATS = (-1, 0, 1, 2, 16, 27, 30, 35, 47)
_FORMAT_NAMES = {3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ", 32: "NDC1HWC0", 33: "FRACTAL_Z_3D"}


def module() -> Any:
    """Return `torch.npu`, or None if torch_npu has not been imported."""
    return getattr(sys.modules.get("torch"), "npu", None)


@contextlib.contextmanager
def on_device(device: int) -> Iterator[int]:
    """Make the device current, and yield its current stream. A `device` of -1 means the current device.

    kilnjit's C++ extension wraps each call of an Ascend function in this context manager.
    """
    npu = module()
    if not npu:
        yield 0
        return
    previous = npu.current_device()
    npu.set_device(previous if device < 0 else device)  # A new thread has no context until this is called.
    try:
        # torch_npu queues its launches on a host thread. Reading `npu_stream` flushes the queue before our launch.
        yield npu.current_stream().npu_stream
    finally:
        if device not in (-1, previous):
            npu.set_device(previous)


def check_format(tensor: Any) -> None:
    """Raise a TypeError if a torch tensor is in one of torch_npu's private formats, which are tiled and padded."""
    if tensor.device.type != "npu":
        return
    number = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if number not in _PLAIN_FORMATS:
        raise TypeError(
            f"it is in torch_npu's private format {_FORMAT_NAMES.get(number, number)}, but would be read as row-major. "
            "Pass torch_npu.npu_format_cast(x, 2), or kj.pointer(x.data_ptr()) if the kernel is written for that format"
        )
