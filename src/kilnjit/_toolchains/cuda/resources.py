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
# ptxas prints these figures even when they are zero. If one is missing, the wording of its log has changed.
_ALWAYS_GIVEN = ("registers", "local_bytes", "spill_store_bytes", "spill_load_bytes")


def from_log(log: str, ptx: bytes = b"") -> dict[str, dict[str, int]]:
    """Return each kernel's figures, which include the functions that it calls.

    With several targets, each figure is the largest among them. A kernel gets an empty dict if the log lacks some of
    its figures, or if only `ptx` mentions it.
    """
    kernels: dict[str, dict[str, int]] = {}
    incomplete = set()
    # The parts are a kernel's symbol, its section of the log, the next symbol, and so on.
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
