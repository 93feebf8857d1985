"""Patches a rebuilt extension's symbols so that they do not bind to its earlier builds, which are never unloaded."""

from __future__ import annotations

import os
from collections.abc import Mapping

from kilnjit import _core
from kilnjit._api.binary import Binary
from kilnjit._devices.host.loader import thread_local_block
from kilnjit._system.elf import FUNCTION, GLOBAL, THREAD_LOCAL, Elf
from kilnjit._system.symbol_tables import PROTECTED, UNIQUE, WEAK, Entry, SymbolTable
from kilnjit._toolchains.host import inline_statics

_GLOBAL_SCOPE = 0  # RTLD_DEFAULT


def with_own_symbols(binary: Binary, earlier: Mapping[int, Binary]) -> Binary:
    """Return `binary`, patched if needed to prefer its own definitions. `earlier` maps dlopen handles to old builds."""
    original = binary.artifact.binary
    table = SymbolTable(Elf(original), ".dynsym")
    defined = table.definitions()
    entries = {name: table.entry(index) for name, index in defined.items()}
    strong = (name for name, entry in entries.items() if entry.binding == GLOBAL)
    # If an earlier build was loaded with RTLD_GLOBAL, its definitions would override the new build's.
    is_shadowed = any(_core.symbol_address(_GLOBAL_SCOPE, name) for name in strong)
    stale = _stale_statics(binary, entries, earlier)
    was_loaded = any(old.artifact.binary == original for old in earlier.values())
    if not (is_shadowed or stale or was_loaded):
        return binary
    content = bytearray(original)
    for name, entry in entries.items():
        if name in stale:
            table.write(content, defined[name], entry.with_binding(WEAK)._replace(visibility=PROTECTED))
        elif is_shadowed and entry.binding != UNIQUE:
            table.write(content, defined[name], entry._replace(visibility=PROTECTED))
    # Each load needs its own file, but files are named by content. So append unique bytes, which the loader ignores.
    content += f"reload {len(earlier)}".encode()
    artifact = binary.artifact._replace(binary=bytes(content), path=None)
    return Binary(binary.recipe, artifact, binary.options, binary.settings)


def _stale_statics(binary: Binary, entries: Mapping[str, Entry], earlier: Mapping[int, Binary]) -> set[str]:
    """Return the STB_GNU_UNIQUE variables that would bind to an earlier build's copy, or whose size has changed."""
    unique = {name for name, entry in entries.items() if entry.binding == UNIQUE}
    variables = {name for name in unique if not name.startswith(inline_statics.GUARD)}
    stale: set[str] = set()
    for handle, old in earlier.items():
        table = SymbolTable(Elf(old.artifact.binary), ".dynsym")
        for name in variables - stale:
            entry = table.find(name)
            if entry and entry.section_index and (entry.size != entries[name].size or _owns(handle, name, entry)):
                stale.add(name)
    if stale:
        stale -= _defined_by_libraries(binary, stale)
    return stale | {inline_statics.guard_of(name) for name in stale}


def _owns(handle: int, name: str, entry: Entry) -> bool:
    """Say whether the loader resolves a library's symbol to that library's own definition."""
    address = _core.symbol_address(handle, name)  # Also allocates a thread-local's TLS block, which dlinfo needs.
    if entry.type != THREAD_LOCAL:
        return address == _core.library_base(handle) + entry.value
    return address == thread_local_block(handle) + entry.value


def _defined_by_libraries(binary: Binary, names: set[str]) -> set[str]:
    """Return the `names` that a linked library also defines. `binary` must use the same copies as that library."""
    elf = Elf(binary.artifact.binary)
    loaded = [_core.loaded_library(os.fsencode(name)) for name in elf.needed()]
    paths = [library[0] for library in loaded if library]
    folders = [*elf.run_paths(), *binary.settings.folders("LD_LIBRARY_PATH"), *map(os.path.dirname, paths)]
    found = set()
    for library in inline_statics.libraries([*paths, *elf.needed()], list(dict.fromkeys(folders)), set()):
        table = SymbolTable(library, ".dynsym")
        found |= {name for name in names if (entry := table.find(name)) and entry.section_index}
    return found


def has_c_functions(binary: Binary) -> bool:
    table = SymbolTable(Elf(binary.artifact.binary), ".dynsym")
    functions = [name for name, index in table.definitions().items() if table.entry(index).type == FUNCTION]
    return any(not name.startswith(("_", "PyInit_")) for name in functions)
