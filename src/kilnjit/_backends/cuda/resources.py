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
# ptxas leaves a figure of zero out, apart from these. If one is missing, its wording has changed.
_ALWAYS_GIVEN = ("registers", "local_bytes", "spill_store_bytes", "spill_load_bytes")


def from_log(log: str, ptx: bytes = b"") -> dict[str, dict[str, int]]:
    """Each kernel's figures, with the functions that it calls. With several targets, the largest of each.

    A kernel of `ptx` whose figures are not all in the log has none.
    """
    kernels: dict[str, dict[str, int]] = {}
    unread = set()
    _, *parts = re.split(r"Compiling entry function '([^']+)'", log)
    for symbol, said in zip(parts[::2], parts[1::2], strict=True):
        figures = kernels.setdefault(symbol, dict.fromkeys(_FIGURES, 0))
        for name, pattern in _FIGURES.items():
            found = [*map(int, re.findall(pattern, said))]
            figures[name] = max([figures[name], *found])
            if not found and name in _ALWAYS_GIVEN:
                unread.add(symbol)
    unread |= {symbol.decode() for symbol in re.findall(rb"\.entry\s+([\w$]+)", ptx)} - kernels.keys()
    return kernels | {symbol: {} for symbol in sorted(unread)}
