"""Reads a type's layout or a constant's value from a binary. The macros in kilnjit/detail/query.h store it there."""

from __future__ import annotations

import json

from kilnjit._cpp import dwarf, initializers, type_table
from kilnjit._cpp.glue import GlueSymbols
from kilnjit._cpp.user_code import UserCode
from kilnjit._model import numbers
from kilnjit._model.formats import json_data
from kilnjit._model.formats.layout import layout_from_json
from kilnjit._model.layout import Layout
from kilnjit._model.queries import LAYOUT, Query
from kilnjit._system.elf import MAGIC, Elf
from kilnjit.errors import ArgumentError, CompileError


def read(query: Query, binary: bytes, on_device: bool, user_code: UserCode) -> bytes:
    """Return the answer as JSON."""
    elf = Elf(binary, binary.find(MAGIC))  # If `binary` wraps several ELF files, use the first.
    symbols = GlueSymbols(elf)
    if query.kind != LAYOUT:
        return json.dumps(_constant(query, symbols)).encode()
    if "kilnjit_layout" not in symbols:
        return as_json(layout(query, elf, on_device)).encode()
    # Querying a struct takes two compiles. This is the second binary. It holds the results of the initialiser probes
    # (see initializers.py) and a copy of the layout from the first compile.
    probed = layout_from_json(symbols.parsed("kilnjit_layout"))
    return as_json(initializers.ProbeResults(symbols, user_code).mark(probed)).encode()


def as_json(layout: Layout) -> str:
    return json.dumps(json_data.of(layout))


def layout(query: Query, elf: Elf, on_device: bool) -> Layout:
    """Return a type's layout, without the fields' initialisers."""
    found = dwarf.read_layout(elf.data, "kilnjit_described", "kj_held", on_device)
    if found is None:
        raise CompileError(f"the compiler wrote no debug information for {query.subject}. Does a flag turn it off?")
    initial, addresses = initial_value(elf)
    return found._replace(initial=initial.hex(), addresses=addresses)


def initial_value(elf: Elf) -> tuple[bytes, tuple[int, ...]]:
    """Return the bytes of `T{}` and the offsets of its pointers. Both are empty if `T{}` is not a constant."""
    symbols = GlueSymbols(elf)
    if not symbols.is_set("kilnjit_has_initial"):
        return b"", ()
    initial = symbols["kilnjit_initial"]
    return elf.value(initial), tuple(sorted(elf.relocated_offsets(initial)))


def may_have_initializers(elf: Elf) -> bool:
    symbols = GlueSymbols(elf)
    return symbols.is_set("kilnjit_has_initial") and not symbols.is_set("kilnjit_is_trivial")


def _constant(query: Query, symbols: GlueSymbols) -> object:
    data = symbols.value("kilnjit_value")
    if symbols.is_set("kilnjit_is_text"):
        return data[:-1].decode(errors="surrogateescape")
    (type,) = type_table.read_table(symbols.value("kilnjit_type"))
    if type.kind not in ("integer", "real", "status"):
        raise ArgumentError(f"{query.subject} is not a number, a bool or a string. Ask for a field or element of it.")
    return numbers.unpack(type, data)
