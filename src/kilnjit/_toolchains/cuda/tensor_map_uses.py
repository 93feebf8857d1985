"""Reads from PTX whether a kernel loads or stores through each TMA tensor map, since the C++ type does not say."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from kilnjit._model.artifact import EntryPoint
from kilnjit._toolchains.cuda import ptx

_LOADS = re.compile(r"cp\.async\.bulk\.tensor\S*\.shared\S*\.global")
_STORES = re.compile(r"cp\.(reduce\.)?async\.bulk\.tensor\S*\.global\.shared")
_PREPARES = re.compile(r"prefetch|cp\.async\.bulk\.prefetch|fence")


def added_to(entries: Iterable[EntryPoint], code: bytes) -> Iterator[EntryPoint]:
    """Yield the entry points, with `map_use` filled in for each tensor map parameter. `code` is their PTX."""
    functions: dict[str, ptx.PtxFunction] = {}
    for entry in entries:
        signature = entry.signature
        if signature and any(type.kind == "tensor_map" for type in signature.types):
            functions = functions or ptx.functions(code.decode(errors="replace"))
            flow = ptx.AddressFlow(functions[entry.symbol].body if entry.symbol in functions else "")
            types = list(signature.types)
            for position, type in enumerate(types):
                if type.kind == "tensor_map":
                    types[position] = type._replace(map_use=_use(flow, f"{entry.symbol}_param_{position}"))
            entry = entry._replace(signature=signature._replace(types=tuple(types)))
        yield entry


def _use(flow: ptx.AddressFlow, parameter: str) -> str:
    opcodes = [item.opcode for item in flow.consumers_of(parameter) if not _PREPARES.match(item.opcode)]
    if any(map(_STORES.match, opcodes)):
        return "stores"
    return "loads" if opcodes and all(map(_LOADS.match, opcodes)) else ""
