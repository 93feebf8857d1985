"""Reads the answer to a query from the binary that kilnjit/detail/query.h has put it in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from kilnjit._bindings import dwarf, scan, type_table
from kilnjit._bindings.user_code import UserCode
from kilnjit._call import numbers
from kilnjit._call.layout import Layout
from kilnjit._formats import json_codec
from kilnjit._recipe.queries import LAYOUT, Query
from kilnjit._system.elf import MAGIC, Elf, Symbol
from kilnjit.errors import ArgumentError, CompileError

# This matches the head of a class, up to its brace. A name is put in place of the %s.
_CLASS_HEAD = r"\b(?:struct|class|union)\b[^;{}]{0,200}?\b%s\b[^;{}()]*\{"
# This matches what follows a field's name if it has an initialiser, and captures an empty one.
_INITIALIZER = r"\s*(?:\[[^\]]*\]\s*)*(?::\s*\w+\s*)?(?:(=?\s*\{\s*\})|=(?!=)|\{)"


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
        layout = _with_initializers(layout, user_code)
    return json.dumps(json_codec.dump(layout)).encode()


def _constant(query: Query, elf: Elf, symbols: dict[str, Symbol]) -> object:
    data = elf.value(symbols["kilnjit_value"])
    if any(elf.value(symbols["kilnjit_is_text"])):
        return data[:-1].decode(errors="surrogateescape")
    (type,) = type_table.read_table(elf.value(symbols["kilnjit_type"]))
    if type.kind not in ("integer", "real", "status"):
        raise ArgumentError(f"{query.subject} is not a number, a bool or a string. Ask for one of its parts.")
    return numbers.unpack(type, data)


def _with_initializers(layout: Layout, user_code: UserCode, body: str = "") -> Layout:
    """Mark the fields that the source gives an initialiser.

    The compiler gives each field's initial value, but cannot tell an initialiser of zero from none. A wrong mark can
    only give a field the value that `T{}` gives it, and a missing mark only makes the caller pass it.
    """
    if layout.shape not in ("struct", "array"):
        return layout
    if layout.shape == "struct":
        name = layout.type.text.partition("<")[0].rpartition("::")[2]
        body = " ".join(_class_bodies(name, user_code, set())) or body  # An unnamed struct is within its parent.
    members = []
    for member in layout.members:
        marked = _with_initializers(member, user_code, body)
        members.append(marked._replace(initializer=_initializer(member.name, body)) if member.name else marked)
    return layout._replace(members=tuple(members))


def _initializer(field: str, body: str) -> str:
    name = re.escape(field)
    # A declaration has a type or a comma before the name, which an assignment in a member function lacks.
    if declared := re.search(rf"(?:[\w>]\s|[*&,}}])\s*\b{name}{_INITIALIZER}", body):
        return "empty" if declared[1] else "value"
    return "value" if re.search(rf"\(\s*\)\s*:[^;]*\b{name}\s*[({{]", body) else "none"  # This is a constructor.


def _class_bodies(name: str, user_code: UserCode, seen: set[str]) -> Iterator[str]:
    """Yield the body of each class of this name in the user's files, and those of its bases."""
    if name in seen:
        return
    seen.add(name)
    for text in user_code.read():
        code = scan.code_of(text) if name.encode() in text else ""
        for head in re.finditer(_CLASS_HEAD % re.escape(name), code):
            yield _braced(code, head.end())
            bases = re.split(r"(?<!:):(?!:)", head[0], maxsplit=1)[1:]
            for base in re.findall(r"\w+", "".join(bases)):
                yield from _class_bodies(base, user_code, seen)


def _braced(code: str, start: int) -> str:
    """Return the text from `start` to the brace that closes the one before it."""
    depth = 1
    for brace in re.compile(r"[{}]").finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return code[start : brace.start()]
    return ""
