"""Reads the answer to a query from the binary that kilnjit/detail/query.h has put it in."""

from __future__ import annotations

import json

from kilnjit._bindings import dwarf, initializers, type_table
from kilnjit._bindings.user_code import UserCode
from kilnjit._call import numbers
from kilnjit._formats import json_codec
from kilnjit._recipe.queries import LAYOUT, Query
from kilnjit._system.elf import MAGIC, Elf, Symbol
from kilnjit.errors import ArgumentError, CompileError


def read(query: Query, binary: bytes, on_device: bool, user_code: UserCode) -> bytes:
    """Return the answer as JSON."""
    binary = binary[binary.find(MAGIC) :]  # In a fatbin, the first cubin answers.
    elf = Elf(binary)
    symbols = {symbol.name: symbol for symbol in elf.symbols}
    if query.kind != LAYOUT:
        return json.dumps(_constant(query, elf, symbols)).encode()
    layout = dwarf.read_layout(binary, "kilnjit_described", "kj_held", on_device)
    if layout is None:
        raise CompileError(f"the compiler has written no debug information for {query.subject}. Does a flag forbid it?")
    if "kilnjit_has_initial" in symbols and any(elf.value(symbols["kilnjit_has_initial"])):
        initial = symbols["kilnjit_initial"]
        layout = layout._replace(initial=elf.value(initial).hex(), addresses=tuple(elf.relocated_offsets(initial)))
        layout = initializers.mark(layout, user_code)
    return json.dumps(json_codec.dump(layout)).encode()


def _constant(query: Query, elf: Elf, symbols: dict[str, Symbol]) -> object:
    data = elf.value(symbols["kilnjit_value"])
    if any(elf.value(symbols["kilnjit_is_text"])):
        return data[:-1].decode(errors="surrogateescape")
    (type,) = type_table.read_table(elf.value(symbols["kilnjit_type"]))
    if type.kind not in ("integer", "real", "status"):
        raise ArgumentError(f"{query.subject} is not a number, a bool or a string. Ask for one of its parts.")
    return numbers.unpack(type, data)
