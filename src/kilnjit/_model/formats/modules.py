"""The format of a binary that is compiled from device text. Bundles hold it, so every later kilnjit must read it.

It is a line of JSON, which lists the symbols and the size of each module, followed by the modules' code.
"""

import json
from collections.abc import Sequence
from typing import NamedTuple

SUFFIX = ".modules"


class DeviceModule(NamedTuple):
    """Code that a device loads as one piece, with its own copy of each variable."""

    symbols: list[str]  # The kernels and variables that may be used from it.
    code: bytes


def pack(modules: Sequence[DeviceModule]) -> bytes:
    head = [[module.symbols, len(module.code)] for module in modules]
    return json.dumps(head).encode() + b"\n" + b"".join(module.code for module in modules)


def unpack(binary: bytes) -> list[DeviceModule]:
    start = binary.index(b"\n") + 1
    modules = []
    for symbols, size in json.loads(binary[:start]):
        modules.append(DeviceModule(symbols, binary[start : start + size]))
        start += size
    return modules
