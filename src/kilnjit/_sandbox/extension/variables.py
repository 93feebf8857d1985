"""Lists an extension's own global and static variables."""

from __future__ import annotations

import collections
import functools
import re
from typing import NamedTuple

from kilnjit import _core
from kilnjit._cpp import demangling, variables
from kilnjit._devices.host.loader import thread_local_block
from kilnjit._system import elf

# The first name in the symbols of libraries' variables, which inline functions bring into an extension.
_LIBRARIES = frozenset("at c10 caffe2 torch pybind11 fmt cub thrust cuda cute cutlass std __gnu_cxx kilnjit".split())
# What torch's and pybind11's macros define.
_FROM_MACROS = r".*(TORCH_LIBRARY|PyInit_|pybind11_(module|exec|init))|DW\.ref\.|.*__sti__|.*__nv_|.*__kilnjit"


class ExtensionVariable(NamedTuple):
    name: str
    key: str  # The symbol, and a number that tells apart the same-named static variables of several sources.
    symbol: elf.ElfSymbol

    @property
    def is_local(self) -> bool:
        return self.symbol.name.startswith(("_ZZ", "_ZGV"))

    @property
    def is_declared_static_or_const(self) -> bool:
        """Outside a function or an anonymous namespace, only those two words make a variable's symbol local."""
        has_private_symbol = self.symbol.binding == elf.LOCAL and "_GLOBAL__N" not in self.symbol.name
        return self.is_local or has_private_symbol

    @property
    def is_thread_local(self) -> bool:
        return self.symbol.type == elf.THREAD_LOCAL

    def address_in(self, handle: int) -> int:
        """Return 0 for a thread-local variable, if this thread has used none of the library's."""
        if not self.is_thread_local:
            return _core.library_base(handle) + self.symbol.value
        block = thread_local_block(handle)
        return block and block + self.symbol.value


@functools.lru_cache(maxsize=16)
def of(binary: bytes) -> tuple[elf.Elf, tuple[ExtensionVariable, ...]]:
    image = elf.Elf(binary)
    found = []
    counts: collections.Counter[str] = collections.Counter()
    for symbol in image.data_symbols():
        if not (symbol.size and variables.is_writable(symbol)) or re.match(_FROM_MACROS, symbol.name):
            continue
        name = demangling.readable(symbol.name)
        if not _is_of_library(symbol) and variables.may_be_users(
            name.removeprefix("guard variable for "), on_device=False
        ):
            found.append(ExtensionVariable(name, f"{symbol.name}#{counts[symbol.name]}", symbol))
            counts[symbol.name] += 1
    return image, tuple(found)


def _is_of_library(symbol: elf.ElfSymbol) -> bool:
    """Users also write in torch's namespaces, but a header's variables are inline, or static outside at::native."""
    names = list(demangling.leading_names(symbol.name))
    if symbol.binding == elf.GLOBAL or (symbol.binding == elf.LOCAL and names[:2] == ["at", "native"]):
        return False
    return bool(names) and names[0] in _LIBRARIES
