"""Reads from a binary what the glue and the compiler put there: entries, kernels and variables."""

from __future__ import annotations

import collections
import functools
import json
import re
from collections.abc import Iterator, Sequence, Set

from kilnjit import _core
from kilnjit._bindings import parameter_names, scan, type_table
from kilnjit._bindings.glue import Request
from kilnjit._bindings.user_code import UserCode
from kilnjit._call import signature
from kilnjit._recipe.artifact import EntryPoint, Variable
from kilnjit._recipe.recipe import Source
from kilnjit._system import elf
from kilnjit._system.elf import Elf

NOT_A_KERNEL = "it is not a __global__ function."

_FEW_WORDS = 32
_KERNEL = 0x10  # STO_CUDA_ENTRY
_WRITABLE = re.compile(r"\.t?(data|bss)(?!\.rel\.ro)|\.nv\.(global|constant3)")
_NOT_THE_USERS = re.compile(
    r"kilnjit_|__|\$|DW\.ref|completed\.|_GLOBAL_|_TMC|_?(std|cuda|cute|cutlass|thrust|cub)::|guard variable"
    r"|typeinfo|vtable|_edata|_end$|.*::__f$|.*::__ref$|fatbinData|__device_stub"
)


def readable(symbol: str) -> str:
    """A symbol as the source spells it, without the namespaces that compilers make up."""
    return re.sub(r"\(anonymous namespace\)::|_INTERNAL_\w+::|_GLOBAL__N_\w+::|\[abi:\w+\]", "", _core.demangle(symbol))


def kernels(binary: Elf) -> list[elf.Symbol]:
    return [
        symbol for symbol in binary.symbols if symbol.type == elf.FUNCTION and symbol.other & _KERNEL and symbol.section
    ]


def variables(binary: Elf, texts: UserCode) -> tuple[Variable, ...]:
    kinds = (elf.OBJECT, elf.THREAD_LOCAL)
    found = tuple(
        (name, symbol.name, symbol.section.name.startswith(".nv"))
        for symbol in binary.symbols
        if symbol.type in kinds and symbol.section and _WRITABLE.match(symbol.section.name)
        if not _NOT_THE_USERS.match(name := readable(symbol.name))
        # On the device, a class's static members can only be constants.
        if not (symbol.section.name.startswith(".nv") and re.search(r">::\w+$", name))
    )
    return _judged(found, texts) if found else ()


# Cached: every variant of a source gives the same result, and reading CUTLASS is slow.
@functools.lru_cache(maxsize=8)
def _judged(found: tuple[tuple[str, str, bool], ...], texts: UserCode) -> tuple[Variable, ...]:
    words = {name: re.sub(r"<.*>$|\.\d+$", "", name).rpartition("::")[2].encode() for name, _, _ in found}
    wanted = set(words.values())
    mentioned: set[bytes] = set()
    writable_on_device: set[bytes] = set()
    for text in texts.read():
        for use in _uses(wanted, text):
            mentioned.add(use[1])
            if use[1] not in writable_on_device and _declares_writable(text, use.start()):
                writable_on_device.add(use[1])
    # A cubin keeps its constants among its variables, so there it takes a declaration to show that one is writable.
    return tuple(
        Variable(name, symbol, words[name] in (writable_on_device if on_device else mentioned))
        for name, symbol, on_device in found
    )


def _uses(words: Set[bytes], text: bytes) -> Iterator[re.Match[bytes]]:
    """The places where one of these words may be declared. A few words are quickest to search for one by one."""
    patterns = [re.escape(word) for word in words if word in text] if len(words) <= _FEW_WORDS else [rb"\b\w+"]
    for pattern in patterns:
        yield from (use for use in re.finditer(rb"(%s)(?=\s*[\[=;,{(])" % pattern, text) if use[1] in words)


def _declares_writable(text: bytes, name_start: int) -> bool:
    before = re.split(rb"[;{}]", text[max(0, name_start - 200) : name_start])[-1]
    declares = re.search(rb"\b(__device__|__constant__|__managed__|static)\s[^()=]*(?<!\w)$", before)
    return bool(declares) and not re.search(rb"\bconstexpr\b|\bconst\b[^*]*$", before)


def has_state(binary: Elf, texts: UserCode) -> bool:
    return any(state for _, _, state in variables(binary, texts))


def split_function(text: str) -> tuple[str, str | None]:
    """A demangled function's name, without a template's result type, and its parameter types."""
    if not text.endswith(")"):
        return text, None
    depth = 0
    for at in range(len(text) - 1, -1, -1):
        depth += (text[at] == ")") - (text[at] == "(")
        if depth == 0:
            break
    return text[:at].removeprefix("void "), text[at + 1 : -1]


def hidden_functions(binary: Elf, source: Source, on_device: bool) -> list[Request]:
    """What the binary defines and the glue has not bound."""
    if on_device:
        bound = {binary.pointee(symbol) for symbol in binary.symbols if symbol.name.startswith("kilnjit_entry_")}
        found = [symbol for symbol in kernels(binary) if symbol not in bound]
    else:
        found = [s for s in binary.symbols if s.type == elf.FUNCTION and s.binding == elf.GLOBAL and s.section]
    names = [split_function(readable(symbol.name)) for symbol in found]
    if not on_device:
        seen = {item.name for item in scan.declarations(source.text) if item.defined}
        stubs = " ".join(
            symbol.name for symbol in binary.symbols if "__device_stub" in symbol.name
        )  # nvcc's, of kernels.
        names = [(name, types) for name, types in names if name not in seen and name.rpartition("::")[2] not in stubs]
        names = [(name, types) for name, types in names if not name.startswith("_")]
    # Templates get their own binaries anyway, unless there is just the one kernel.
    alone = on_device and len(kernels(binary)) == 1
    usable = [(name, types) for name, types in names if re.fullmatch(r"\w+(::\w+)*" + "(<.*>)?" * alone, name)]
    counts = collections.Counter(name for name, _ in usable)
    return [Request(name, types if counts[name] > 1 else None) for name, types in usable if name != "main"]


def entries(binary: Elf, on_device: bool, texts: UserCode, asked: bool = False) -> tuple[EntryPoint, ...]:
    """`asked` says that they were bound by request, and not as the plain functions of their source."""
    by_name = {symbol.name: symbol for symbol in binary.symbols if symbol.name.startswith("kilnjit_")}
    labelled: dict[str, tuple[EntryPoint, list[str | None]]] = {}
    for tag in [name.removeprefix("kilnjit_label_") for name in by_name if name.startswith("kilnjit_label_")]:
        name, overload, problem, *names = json.loads(binary.value(by_name[f"kilnjit_label_{tag}"]).rstrip(b"\0"))
        labelled[tag] = EntryPoint(name, overload, f"kilnjit_entry_{tag}", None, problem), names
    declared = parameter_names.search([entry for entry, _ in labelled.values()], texts, asked)
    found = []
    for tag, (entry, names) in labelled.items():
        if not entry.problem:
            table = binary.value(by_name[f"kilnjit_table_{tag}"])
            entry = _with_signature(entry, table, declared, [] if texts.sources else names)
        if on_device and not entry.problem:
            kernel = binary.pointee(by_name[entry.symbol])
            is_kernel = kernel and kernel.other & _KERNEL
            entry = entry._replace(symbol=kernel.name) if kernel and is_kernel else entry._replace(problem=NOT_A_KERNEL)
        found.append(entry)
    return tuple(sorted(found, key=lambda entry: (entry.name, entry.overload or "")))


def _with_signature(
    entry: EntryPoint, table: bytes, declared: dict[str, parameter_names.Found], names: Sequence[str | None]
) -> EntryPoint:
    """`names` are those in the label, for a library whose source is not at hand."""
    if not type_table.record_count(table):
        return entry._replace(problem="it is a variable, a member function, or takes a variable number of arguments.")
    result, *types = type_table.read_table(table)
    if parameters := parameter_names.parameters(entry, types, declared):
        names = [parameter.name for parameter in parameters]
        if any("Complex" in parameter.type for parameter in parameters):
            result, *types = type_table.read_table(table, [parameter.type for parameter in parameters])
    known = tuple(names) if len(names) == len(types) else (None,) * len(types)
    found = signature.Signature(entry.name, result, tuple(types), known)
    return entry._replace(signature=found, problem=type_table.problem_with(found))
