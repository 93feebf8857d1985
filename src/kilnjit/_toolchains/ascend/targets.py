"""Parses Ascend targets. A target is either `sim`, or the bisheng compiler's name for an NPU, such as `dav-2201`."""

from __future__ import annotations

import re

from kilnjit.errors import ToolchainError

SIMULATOR = ("sim",)
# Chip (SoC) name -> target. The patterns list each model, because a plain "Ascend910B" is an older, different chip.
_SOCS = {
    r"Ascend910B(1|2|2C|3|4|4-1)|Ascend910_93(62|63|72|81|82|91|92)": "dav-2201",
    r"Ascend950(PR|DT)_\w+|Ascend910_95(79|81|89|99)": "dav-3510",
    r"Ascend310P\w*": "dav-2002",
}
ADVICE = "Give arch='dav-2201' or a SoC's name such as 'Ascend910B4', or arch='sim' for the CPU simulator."


def parse(text: str, origin: str) -> tuple[str, ...]:
    text = text.strip()
    if re.fullmatch(r"sim|dav-\d{4}", text, re.I):
        return (text.lower(),)
    for pattern, target in _SOCS.items():
        if re.fullmatch(pattern, text, re.I):
            return (target,)
    raise ToolchainError(f"{origin} has {text!r}, which is not an Ascend target that kilnjit knows. {ADVICE}")
