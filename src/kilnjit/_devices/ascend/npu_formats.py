"""Refuses an NPU tensor whose memory is not laid out as its shape and strides say."""

from __future__ import annotations

import sys
from typing import Any

# In torch_npu's numbering, these formats only name the axes: UNDEFINED, NCHW, NHWC, ND, HWCN, NDHWC, NCDHW, NC and NCL.
_PLAIN_FORMATS = (-1, 0, 1, 2, 16, 27, 30, 35, 47)
_NAMES = {3: "NC1HWC0", 4: "FRACTAL_Z", 29: "FRACTAL_NZ", 32: "NDC1HWC0", 33: "FRACTAL_Z_3D"}


def check(tensor: Any) -> None:
    """Raise a TypeError if a torch tensor is in one of torch_npu's private formats, which are tiled and padded."""
    if tensor.device.type != "npu":
        return
    number = int(sys.modules["torch_npu"].get_npu_format(tensor))
    if number not in _PLAIN_FORMATS:
        raise TypeError(
            f"it is in torch_npu's private format {_NAMES.get(number, number)}, and would be read as rows. Pass "
            "torch_npu.npu_format_cast(x, 2), or kj.pointer(x.data_ptr()) if the kernel is written for that format"
        )
