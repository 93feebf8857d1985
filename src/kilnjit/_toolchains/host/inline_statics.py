"""Makes a shared library share its inline variables with the libraries that it links, and with no others.

A static variable in an inline function or a template is defined by every binary that uses the variable. With g++, the
loader normally merges all definitions with the same name. An edited source would then inherit the state of its earlier
build, or of an unrelated library. Only a torch extension keeps this merging, because torch's own build keeps it.
"""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

from kilnjit._model import flags
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import GLOBAL, MAGIC, WRITABLE, Elf
from kilnjit._system.symbol_tables import UNIQUE, WEAK, Entry, SymbolTable
from kilnjit._toolchains.setbacks import Adjustments, Reason, Setback

if TYPE_CHECKING:
    from kilnjit._toolchains.workspace import Workspace

_SHARED_LIBRARY = r"\.so[.\d]*$"
_LIBRARY_FLAG = rf"-l|.*{_SHARED_LIBRARY}|-Wl,"
_TYPE_TABLE = "_ZT"  # The symbols of vtables and of type information start like this. They hold no state.
_IN_STD = r"_ZZ?N?K?St"
GUARD = "_ZGV"  # Prefix of a guard variable, which records whether the matching static is initialised yet.
_LIST_FILE = "shared.symbols"


def run_and_bind(recipe: Recipe, workspace: Workspace, command: Sequence[str], output: str) -> None:
    """Run the command that writes `output`. For a shared library, then set which inline variables it shares."""
    workspace.retries.repeat(functools.partial(_attempt, recipe, workspace, command, output))


def _attempt(recipe: Recipe, workspace: Workspace, command: Sequence[str], output: str, how: Adjustments) -> None:
    unlike: set[str] = set()
    if shared := how.shared_statics:
        # -Bsymbolic makes the library use its own definition of each symbol. The dynamic list exempts shared variables.
        names = "".join(f'"{name}";\n' for name in shared)
        workspace.write(_LIST_FILE, f"{{\n{names}}};\n".encode())
        workspace.run([*command, f"-Wl,--dynamic-list={_LIST_FILE}"])
        binary = _without_own_copies(workspace.read(output), shared)
    else:
        workspace.run(command)
        links_libraries = recipe.kind == "shared" and any(re.match(_LIBRARY_FLAG, flag) for flag in recipe.link_flags)
        binary = workspace.read(output) if links_libraries else b""
        if not binary.startswith(MAGIC):
            return
        shared, unlike = _compare_with_libraries(Elf(binary), workspace, command)
        if shared and not recipe.is_extension:
            raise Setback(Reason.STATICS_ARE_SHARED, details=shared)
    private = unlike if recipe.is_extension else SymbolTable(Elf(binary), ".dynsym").inline_variables().keys() - shared
    workspace.write(output, _rebound(binary, shared, private))


def _compare_with_libraries(elf: Elf, workspace: Workspace, command: Sequence[str]) -> tuple[dict[str, int], set[str]]:
    """Find the binary's inline variables that are also defined by a linked library.

    Return the shareable variables, each with its ELF binding in that library, and the names of the unshareable ones.
    """
    table = SymbolTable(elf, ".dynsym")
    entries = {name: table.entry(index) for name, index in table.inline_variables().items()}
    own = {name: entry for name, entry in entries.items() if _may_matter(name, entry, elf)}
    if not own:
        return {}, set()
    found: dict[str, Entry] = {}
    folders = [*elf.run_paths(), *_search_folders(workspace, command)]
    seen: set[str] = set()
    # The linker may omit an unneeded library from DT_NEEDED. Only the UNIQUE symbols of such a library can be shared.
    for names, bindings in ((elf.needed(), (UNIQUE, WEAK)), (_given_libraries(command), (UNIQUE,))):
        for library in libraries(names, folders, seen):
            exported = SymbolTable(library, ".dynsym")
            for name in own.keys() - found.keys():
                entry = exported.find(name)
                if entry and entry.is_inline_variable and entry.binding in bindings:
                    found[name] = entry
    # If the sizes differ, the two variables are unrelated, and sharing them would corrupt memory.
    unlike = {name for name, entry in found.items() if entry.size != own[name].size}
    unlike |= {guard_of(name) for name in unlike}
    return {name: found[name].binding for name in sorted(found.keys() - unlike)}, unlike


def _may_matter(name: str, entry: Entry, elf: Elf) -> bool:
    is_constant = not elf.sections[entry.section_index].flags & WRITABLE
    return not name.startswith(_TYPE_TABLE) and not (is_constant and re.match(_IN_STD, name))


def guard_of(name: str) -> str:
    is_mangled = name.startswith("_Z")
    return GUARD + (name.removeprefix("_Z") if is_mangled else f"{len(name)}{name}")


def _search_folders(workspace: Workspace, command: Sequence[str]) -> list[str]:
    """Return the -L folders, the folders in which the linker found a shared library, and LD_LIBRARY_PATH."""
    given = [word.removeprefix("-L") for word in command if word.startswith("-L")]
    read = sorted(path for path in workspace.observation().read if re.search(_SHARED_LIBRARY, path))
    folders = [workspace.real(folder) for folder in (*given, *map(os.path.dirname, read))]
    return list(dict.fromkeys([*folders, *workspace.settings.folders("LD_LIBRARY_PATH")]))


def _given_libraries(command: Sequence[str]) -> Iterator[str]:
    for word in command:
        if word.startswith("-l"):
            yield flags.library_file_name(word)
        elif word.startswith("/") and re.search(_SHARED_LIBRARY, word):
            yield word


def libraries(names: Iterable[str], folders: Sequence[str], seen: set[str]) -> Iterator[Elf]:
    """Yield these libraries and their dependencies, in the loader's order. Skip names in `seen`, and update `seen`."""
    pending: list[tuple[str, list[str]]] = [(name, []) for name in names]
    while pending:
        name, run_paths = pending.pop(0)
        if name in seen:
            continue
        seen.add(name)
        for folder in (*run_paths, *folders):
            path = os.path.join(folder, name)
            if library := _mapped(path):
                yield library
                origin = os.path.dirname(path)
                its_run_paths = [item.replace("$ORIGIN", origin) for item in library.run_paths()]
                pending += [(needed, its_run_paths) for needed in library.needed()]
                break


def _mapped(path: str) -> Elf | None:
    """Map a library instead of reading it, since some of torch's libraries are hundreds of megabytes."""
    with contextlib.suppress(OSError, ValueError, IndexError, struct.error), open(path, "rb") as file:
        if file.read(len(MAGIC)) == MAGIC:
            return Elf(cast(bytes, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    return None


def _rebound(binary: bytes, shared: Mapping[str, int], private: set[str]) -> bytes:
    table = SymbolTable(Elf(binary), ".dynsym")
    changed = bytearray(binary)
    for name, index in table.inline_variables().items():
        entry = table.entry(index)
        if name in private:
            entry = entry.with_binding(WEAK)
        elif shared.get(name) == UNIQUE:
            entry = entry.with_binding(UNIQUE)
        elif name in shared:  # The linked library's definition is weak (clang) and would not be merged, so import it.
            entry = entry.as_undefined().with_binding(GLOBAL)
        table.write(changed, index, entry)
    return bytes(changed)


def _without_own_copies(binary: bytes, shared: Mapping[str, int]) -> bytes:
    """Hide the binary's unused definitions of shared variables, so that _variables/host.py never hands them out."""
    table = SymbolTable(Elf(binary), ".symtab")
    changed = bytearray(binary)
    for name, index in table.inline_variables().items():
        if name in shared:
            table.write(changed, index, table.entry(index).as_undefined())
    return bytes(changed)
