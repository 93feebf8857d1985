"""Reads from a binary what the glue and the compiler put there: entries, kernels and variables."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Sequence

from kilnjit import _core, elf, plans, signature
from kilnjit.artifact import Entry
from kilnjit.backends import scan
from kilnjit.backends.glue import Request
from kilnjit.backends.workspace import Texts
from kilnjit.elf import Elf
from kilnjit.recipe import Source

NOT_A_KERNEL = "it is not a __global__ function."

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


def variables(binary: Elf, texts: Texts) -> tuple[tuple[str, str, bool], ...]:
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


# Here and below, a variant has the same answers as the last, and reading all of CUTLASS takes a twentieth of its time.
@functools.lru_cache(maxsize=8)
def _judged(found: tuple[tuple[str, str, bool], ...], texts: Texts) -> tuple[tuple[str, str, bool], ...]:
    own = list(texts.read())
    return tuple((name, symbol, _is_state(name, on_device, own)) for name, symbol, on_device in found)


def _is_state(name: str, on_device: bool, texts: Sequence[bytes]) -> bool:
    """Whether the user's files declare it as writable. A cubin keeps its constants among its variables."""
    word = re.sub(r"<.*>$|\.\d+$", "", name).rpartition("::")[2].encode()
    for text in texts:
        for use in re.finditer(rb"%s\s*[\[=;,{(]" % re.escape(word), text) if word in text else ():
            before = re.split(rb"[;{}]", text[max(0, use.start() - 200) : use.start()])[-1]
            declares = re.search(rb"\b(__device__|__constant__|__managed__|static)\s[^()=]*(?<!\w)$", before)
            if not on_device or (declares and not re.search(rb"\bconstexpr\b|\bconst\b[^*]*$", before)):
                return True
    return False


def has_state(binary: Elf, texts: Texts) -> bool:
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
    only = [name for name, _ in usable]
    return [Request(name, types if only.count(name) > 1 else None) for name, types in usable if name != "main"]


def entries(binary: Elf, on_device: bool, texts: Texts) -> tuple[Entry, ...]:
    by_name = {symbol.name: symbol for symbol in binary.symbols if symbol.name.startswith("kilnjit_")}
    found = []
    for tag in [name.removeprefix("kilnjit_label_") for name in by_name if name.startswith("kilnjit_label_")]:
        name, overload, problem, *names = json.loads(binary.value(by_name[f"kilnjit_label_{tag}"]).rstrip(b"\0"))
        entry = Entry(name, overload, f"kilnjit_entry_{tag}", None, problem)
        if not problem:
            entry = _with_signature(entry, binary.value(by_name[f"kilnjit_table_{tag}"]), texts, names)
        if on_device and not entry.problem:
            kernel = binary.pointee(by_name[entry.symbol])
            is_kernel = kernel and kernel.other & _KERNEL
            entry = entry._replace(symbol=kernel.name) if kernel and is_kernel else entry._replace(problem=NOT_A_KERNEL)
        found.append(entry)
    return tuple(sorted(found, key=lambda entry: (entry.name, entry.overload or "")))


def _with_signature(entry: Entry, table: bytes, texts: Texts, names: Sequence[str | None]) -> Entry:
    if not (count := signature.record_count(table)):
        return entry._replace(problem="it is a variable, a member function, or takes a variable number of arguments.")
    labelled = names if len(names) == count - 1 and not texts.sources else [None] * (count - 1)
    parameters = _parameters(entry, count - 1, texts) or [scan.Parameter("", name) for name in labelled]
    result, *types = signature.read_table(table, [parameter.type for parameter in parameters])
    found = signature.Signature(entry.name, result, tuple(types), tuple(parameter.name for parameter in parameters))
    return entry._replace(signature=found, problem=plans.problem_with(found))


@functools.lru_cache(maxsize=8)
def _declarations(name: str, texts: Texts) -> tuple[scan.Declaration, ...]:
    word = name.rpartition("::")[2].encode()
    mention = re.compile(rb"\b%s\s*\(" % re.escape(word))
    found = (item for text in texts.read() if word in text and mention.search(text) for item in scan.declarations(text))
    return tuple(item for item in found if f"::{item.name}".endswith(f"::{name}"))


def _parameters(entry: Entry, count: int, texts: Texts) -> Sequence[scan.Parameter] | None:
    """A wrong name would bind a keyword to the wrong parameter, so every candidate must agree."""
    name = entry.name.partition("<")[0].removeprefix("::")
    is_variant = "<" in entry.name
    declared = [
        item for item in _declarations(name, texts) if (len(item.parameters), item.template) == (count, is_variant)
    ]
    declared = [item for item in declared if item.name == name] or declared
    declared = [item for item in declared if item.defined] or declared
    picked = (entry.overload or "").replace(" ", "")
    declared = [item for item in declared if item.types.replace(" ", "") == picked] or declared
    if len({tuple(parameter.name for parameter in item.parameters) for item in declared}) != 1:
        return None
    return declared[0].parameters
