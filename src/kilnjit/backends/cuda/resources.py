"""What ptxas reports about each kernel."""

from __future__ import annotations

import re

_FIGURES = {
    "registers": r"Used (\d+) registers",
    "shared_bytes": r"(\d+) bytes smem",
    "local_bytes": r"(\d+) bytes (?:stack frame|cumulative stack size|lmem)",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
}


def from_log(log: str) -> dict[str, dict[str, int]]:
    """Each kernel's figures, with the functions that it calls. With several targets, the largest of each."""
    kernels: dict[str, dict[str, int]] = {}
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    for symbol, said in zip(parts[::2], parts[1::2], strict=True):
        figures = kernels.setdefault(symbol, dict.fromkeys(_FIGURES, 0))
        for name, pattern in _FIGURES.items():
            figures[name] = max([figures[name], *map(int, re.findall(pattern, said))])
    return kernels
