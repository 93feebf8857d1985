"""Reads each kernel's use of registers and memory from the log of ptxas."""

from __future__ import annotations

import re

_FIGURES = {
    "registers": r"Used (\d+) registers",
    "shared_bytes": r"(\d+) bytes smem",
    "local_bytes": r"(\d+) bytes (?:stack frame|cumulative stack size|lmem)",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
}
# ptxas prints these figures even when they are zero, so a missing one means that the log's format has changed.
_ALWAYS_GIVEN = ("registers", "local_bytes", "spill_store_bytes", "spill_load_bytes")


def from_log(log: str, ptx: bytes = b"") -> dict[str, dict[str, int]]:
    """Return the resource figures of each kernel, including the functions that the kernel calls.

    With several targets, each figure is the maximum over all targets. A kernel maps to an empty dict if its figures in
    the log are incomplete, or if the kernel appears only in `ptx`.
    """
    kernels: dict[str, dict[str, int]] = {}
    incomplete = set()
    # `parts` alternates between a kernel's symbol and that kernel's section of the log.
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    for symbol, section in zip(parts[::2], parts[1::2], strict=True):
        figures = kernels.setdefault(symbol, dict.fromkeys(_FIGURES, 0))
        for name, pattern in _FIGURES.items():
            found = [int(number) for number in re.findall(pattern, section)]
            figures[name] = max([figures[name], *found])
            if not found and name in _ALWAYS_GIVEN:
                incomplete.add(symbol)
    in_ptx = {symbol.decode() for symbol in re.findall(rb"\.entry\s+([\w$]+)", ptx)}
    incomplete |= in_ptx - kernels.keys()
    return kernels | {symbol: {} for symbol in sorted(incomplete)}
