"""Reads the user's variables from a binary."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Iterator, Set
from typing import NamedTuple

from kilnjit._cpp.demangling import readable
from kilnjit._cpp.user_code import UserCode
from kilnjit._model.artifact import Variable
from kilnjit._model.recipe import Source
from kilnjit._system import elf
from kilnjit._system.elf import Elf
from kilnjit._system.hashing import digest

_FEW_WORDS = 32  # Up to this many words, a separate search for each is faster than scanning all words.
_MAX_DECLARATION_BYTES = 200  # How far before a variable's name to look for its specifiers.
# Matches .data, .bss, their thread-local forms and the device's variables, but not .data.rel.ro.
_WRITABLE_SECTION = re.compile(r"\.[tl]?(data|bss)(?!\.rel\.ro)|\.nv\.(global|constant3)")
# Matches the symbols that kilnjit, the compiler and the linker generate.
_GENERATED = re.compile(
    r"kilnjit_|\$(?!_\d)|DW\.ref|completed\.\d|_GLOBAL_|_TMC|_DYNAMIC$|_edata$|_end$|.*::__(f|ref)$|fatbinData"
    r"|libcudart_|cudart(::|Error)|(set|cpy)_kernel\d\d$"
    r"|__(dso_handle|TMC_|do_global|frame_dummy|FRAME_END|tls_guard|cpu_|gcov|llvm|prof|odr_|[amt]san|ubsan|func__|FUNC)"
    r"|__(PRETTY|cuda|CNP|nv|device_|dummy|fatDevice|module_id|T\d|const\w*\.|constant_\d|unnamed_|UFT|UDT|local_depot)"
)
# The variables of well-known libraries. Each binary may keep its own copy without changing any result.
_OF_A_LIBRARY = re.compile(
    r"guard variable for|typeinfo (name )?for|vtable for|__(gnu_|cxx)|nvtx(3::|Globals)|InitializeInjectionNvtx"
    r"|_?(std|cute|cutlass|pto)::|cuda::(std|__\d)|thrust::THRUST_|cub::CUB_"
)
_OF_A_DEVICE_LIBRARY = re.compile(r"(cuda|thrust|cub)::")
UNIT_MARKER = "kilnjit_unit_"  # Each host source defines a local symbol of this name plus `unit_of(source)`.
_MEMBER_OF_TEMPLATE = r">::\w+$"  # Matches the end of "Traits<int>::value".
_VARIABLE_SUFFIX = r"<.*>$|\.\d+$"  # Matches the end of "table<int>" and of "count.0".
# Matches the text before the name in "__device__ int count" and "static float* buffer".
_VARIABLE_SPECIFIERS = rb"\b(__device__|__constant__|__managed__|static)\s[^()=]*(?<!\w)$"
_CONSTANT_SPECIFIERS = rb"\bconstexpr\b|\bconst\b[^*]*$"  # Matches "const int " but not "const int* ".


class _DataSymbol(NamedTuple):
    name: str
    symbol: str
    on_device: bool


def of(binary: Elf, texts: UserCode) -> tuple[Variable, ...]:
    found = [_DataSymbol(readable(symbol.name), symbol.name, _is_on_device(symbol)) for symbol in symbols_in(binary)]
    return _classify_variables(tuple(found), texts) if found else ()


def symbols_in(binary: Elf) -> Iterator[elf.ElfSymbol]:
    """Yield the variables in the binary's writable sections, except known library and generated variables."""
    for symbol in binary.symbols:
        if is_writable(symbol) and may_be_users(readable(symbol.name), _is_on_device(symbol)):
            yield symbol


def _is_on_device(symbol: elf.ElfSymbol) -> bool:
    return bool(symbol.section and symbol.section.name.startswith(".nv"))


def unit_of(source: Source) -> str:
    """Return an id that is unique to a source, and the same in all binaries that are built from it."""
    return digest(os.fsencode(source.name) + source.text)[:12]


def is_writable(symbol: elf.ElfSymbol) -> bool:
    is_data = symbol.type in (elf.OBJECT, elf.THREAD_LOCAL)
    return bool(is_data and symbol.section and _WRITABLE_SECTION.match(symbol.section.name))


def is_generated(name: str) -> bool:
    return bool(_GENERATED.match(name))


def may_be_users(variable: str, on_device: bool) -> bool:
    # On the device, a class's static members can only be constants, so they do not count as variables.
    if on_device and (_OF_A_DEVICE_LIBRARY.match(variable) or re.search(_MEMBER_OF_TEMPLATE, variable)):
        return False
    return not (is_generated(variable) or _OF_A_LIBRARY.match(variable))


# Cached, because all template instances of a source give the same result, and scanning headers like CUTLASS's is slow.
@functools.lru_cache(maxsize=8)
def _classify_variables(found: tuple[_DataSymbol, ...], texts: UserCode) -> tuple[Variable, ...]:
    """Decide from the source code which variables are the user's own mutable state."""
    identifiers = {item.name: _identifier(item.name) for item in found}
    mentioned, constants = _mentions(set(identifiers.values()), texts.read())
    classified = []
    for name, symbol, on_device in found:
        identifier = identifiers[name]
        # Device constants lie in the same sections as variables, so only the declaration tells them apart.
        is_constant = identifier in constants
        classified.append(Variable(name, symbol, is_state=not is_constant if on_device else identifier in mentioned))
    return tuple(classified)


def constants_among(names: Iterable[str], texts: Iterable[bytes]) -> set[str]:
    """Return the variables that the texts seem to declare as const."""
    identifiers = {name: _identifier(name) for name in names}
    _, constants = _mentions(set(identifiers.values()), texts)
    return {name for name, identifier in identifiers.items() if identifier in constants}


def _mentions(wanted: Set[bytes], texts: Iterable[bytes]) -> tuple[set[bytes], set[bytes]]:
    """Return the identifiers that the texts mention, and those of them that are declared only as constants."""
    mentioned: set[bytes] = set()
    declared_writable: set[bytes] = set()
    declared_constant: set[bytes] = set()
    for text in texts:
        for match in _possible_declarations(wanted, text):
            identifier = match[1]
            mentioned.add(identifier)
            statement = _statement_before(text, match.start())
            if re.search(_CONSTANT_SPECIFIERS, statement):
                declared_constant.add(identifier)
            elif re.search(_VARIABLE_SPECIFIERS, statement):
                declared_writable.add(identifier)
    return mentioned, declared_constant - declared_writable


def _identifier(variable: str) -> bytes:
    """Return b"table" for "ns::table<int>"."""
    return re.sub(_VARIABLE_SUFFIX, "", variable).rpartition("::")[2].encode()


def _possible_declarations(words: Set[bytes], text: bytes) -> Iterator[re.Match[bytes]]:
    """Yield each occurrence of one of `words` that could be a declaration, judging by the next character."""
    patterns = [re.escape(word) for word in words if word in text] if len(words) <= _FEW_WORDS else [rb"\b\w+"]
    for pattern in patterns:
        for match in re.finditer(rb"(%s)(?=\s*[\[=;,{(])" % pattern, text):
            if match[1] in words:
                yield match


def _statement_before(text: bytes, name_start: int) -> bytes:
    before = text[max(0, name_start - _MAX_DECLARATION_BYTES) : name_start]
    return re.split(rb"[;{}]", before)[-1]
