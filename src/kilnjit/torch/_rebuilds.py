"""Keeps a rebuilt extension from reaching the code of its earlier build, which stays in the process."""

from __future__ import annotations

from kilnjit import _core
from kilnjit._api.binary import Binary
from kilnjit._system.elf import FUNCTION, GLOBAL, Elf
from kilnjit._system.symbol_tables import PROTECTED, UNIQUE, SymbolTable

_GLOBAL_SCOPE = 0  # This is RTLD_DEFAULT.


def with_own_symbols(binary: Binary) -> Binary:
    """Return a binary that uses its own definitions, even if the earlier build was loaded with RTLD_GLOBAL."""
    table = SymbolTable(Elf(binary.artifact.binary), ".dynsym")
    defined = table.definitions()
    strong = (name for name, index in defined.items() if table.entry(index).binding == GLOBAL)
    if not any(_core.symbol_address(_GLOBAL_SCOPE, name) for name in strong):
        return binary
    content = bytearray(binary.artifact.binary)
    for index in defined.values():
        entry = table.entry(index)
        if entry.binding != UNIQUE:  # Those are shared with the libraries that it links.
            table.write(content, index, entry._replace(visibility=PROTECTED))
    artifact = binary.artifact._replace(binary=bytes(content), path=None)
    return Binary(binary.recipe, artifact, binary.options, binary.settings)


def has_c_functions(binary: Binary) -> bool:
    table = SymbolTable(Elf(binary.artifact.binary), ".dynsym")
    functions = [name for name, index in table.definitions().items() if table.entry(index).type == FUNCTION]
    return any(not name.startswith(("_", "PyInit_")) for name in functions)
