"""Reads from a binary what the glue and the compiler put there: entry points and kernels."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Sequence

from kilnjit import _core
from kilnjit._bindings import parameter_names, scan, type_table
from kilnjit._bindings.glue import Request
from kilnjit._bindings.user_code import UserCode
from kilnjit._call import signature
from kilnjit._recipe.artifact import EntryPoint
from kilnjit._recipe.recipe import Source
from kilnjit._system import elf
from kilnjit._system.elf import Elf

NOT_A_KERNEL = "it is not a __global__ function."

_STO_CUDA_ENTRY = 0x10  # This bit of a symbol's st_other field marks a kernel.
# This matches the namespaces and ABI tags that compilers make up.
_ADDED_BY_COMPILER = r"\(anonymous namespace\)::|_INTERNAL_\w+::|_GLOBAL__N_\w+::|\[abi:\w+\]"
_QUALIFIED_NAME = r"\w+(::\w+)*"
_QUALIFIED_NAME_OR_VARIANT = r"\w+(::\w+)*(<.*>)?"


def readable(symbol: str) -> str:
    """Return a symbol as the source spells it, without the namespaces that compilers make up."""
    return re.sub(_ADDED_BY_COMPILER, "", _core.demangle(symbol))


def kernels(binary: Elf) -> list[elf.Symbol]:
    return [symbol for symbol in binary.symbols if _is_defined_function(symbol) and symbol.other & _STO_CUDA_ENTRY]


def _is_defined_function(symbol: elf.Symbol) -> bool:
    return symbol.type == elf.FUNCTION and bool(symbol.section)


def split_function(text: str) -> tuple[str, str | None]:
    """Return a demangled function's name, without a template's result type, and its parameter types."""
    if not text.endswith(")"):
        return text, None
    depth = 0
    for index in reversed(range(len(text))):
        if text[index] == ")":
            depth += 1
        elif text[index] == "(":
            depth -= 1
        if depth == 0:
            break
    return text[:index].removeprefix("void "), text[index + 1 : -1]


def hidden_functions(binary: Elf, source: Source, on_device: bool) -> list[Request]:
    """Return a request for each function that the binary defines and that the glue has not bound."""
    functions = _unbound_kernels(binary) if on_device else _unscanned_host_functions(binary, source)
    # Templates get binaries of their own anyway, unless there is just the one kernel.
    is_only_kernel = on_device and len(kernels(binary)) == 1
    pattern = _QUALIFIED_NAME_OR_VARIANT if is_only_kernel else _QUALIFIED_NAME
    usable = [(name, types) for name, types in functions if re.fullmatch(pattern, name) and name != "main"]
    overload_counts = collections.Counter(name for name, _ in usable)
    return [Request(name, types if overload_counts[name] > 1 else None) for name, types in usable]


def _unbound_kernels(binary: Elf) -> list[tuple[str, str | None]]:
    """Return the name and the parameter types of each kernel that no entry point refers to."""
    bound = {binary.pointee(symbol) for symbol in binary.symbols if symbol.name.startswith("kilnjit_entry_")}
    return [split_function(readable(symbol.name)) for symbol in kernels(binary) if symbol not in bound]


def _unscanned_host_functions(binary: Elf, source: Source) -> list[tuple[str, str | None]]:
    """Return the name and the parameter types of each global host function that the scan did not find."""
    scanned = {item.name for item in scan.declarations(source.text) if item.defined}
    # For each kernel, nvcc emits a host function of the same name, and a stub whose symbol contains that name.
    kernel_stubs = " ".join(symbol.name for symbol in binary.symbols if "__device_stub" in symbol.name)
    functions = []
    for symbol in binary.symbols:
        if not (_is_defined_function(symbol) and symbol.binding == elf.GLOBAL):
            continue
        name, types = split_function(readable(symbol.name))
        base_name = name.rpartition("::")[2]
        is_kernel = f"{len(base_name)}{base_name}" in kernel_stubs  # A mangled name is preceded by its length.
        if not (name in scanned or is_kernel or name.startswith("_")):
            functions.append((name, types))
    return functions


def entries(binary: Elf, on_device: bool, texts: UserCode, asked: bool = False) -> tuple[EntryPoint, ...]:
    """Return the binary's entry points, sorted by name.

    `asked` says that they were bound by request, and not as the plain functions of their source.
    """
    by_name = {symbol.name: symbol for symbol in binary.symbols if symbol.name.startswith("kilnjit_")}
    labelled: dict[str, EntryPoint] = {}
    names_in_label: dict[str, list[str | None]] = {}
    for symbol in by_name.values():
        if symbol.name.startswith("kilnjit_label_"):
            tag = symbol.name.removeprefix("kilnjit_label_")
            name, overload, problem, *names = json.loads(binary.value(symbol).rstrip(b"\0"))
            labelled[tag] = EntryPoint(name, overload, f"kilnjit_entry_{tag}", None, problem, tag)
            names_in_label[tag] = names
    mentions = parameter_names.search(labelled.values(), texts, asked)
    found = []
    for tag, entry in labelled.items():
        if not entry.problem:
            table = binary.value(by_name[f"kilnjit_table_{tag}"])
            entry = _with_signature(entry, table, mentions, [] if texts.sources else names_in_label[tag])
        if entry.signature:
            defaults = _defaults(binary, by_name, tag, len(entry.signature.types), on_device)
            entry = entry._replace(signature=entry.signature._replace(defaults=defaults))
        if on_device and not entry.problem:
            kernel = binary.pointee(by_name[entry.symbol])
            if kernel and kernel.other & _STO_CUDA_ENTRY:
                entry = entry._replace(symbol=kernel.name)
            else:
                entry = entry._replace(problem=NOT_A_KERNEL)
        found.append(entry)
    return tuple(sorted(found, key=lambda entry: (entry.name, entry.overload or "")))


def _defaults(
    binary: Elf, by_name: dict[str, elf.Symbol], tag: str, count: int, on_device: bool
) -> tuple[signature.Default, ...]:
    """Return the default arguments that the glue has evaluated for a function with `count` parameters."""
    found = []
    for position in range(count):
        symbol = by_name.get(f"kilnjit_default_{tag}_{position + 1}")
        if symbol is None:
            continue
        text = binary.value(by_name[f"kilnjit_text_{tag}_{position + 1}"]).rstrip(b"\0").decode(errors="replace")
        if not on_device:
            found.append(signature.Default(position, text, symbol=symbol.name))
        elif not binary.relocated_offsets(symbol):  # An address is known only once the binary is loaded.
            found.append(signature.Default(position, text, packed=binary.value(symbol)))
    return tuple(found)


def _with_signature(
    entry: EntryPoint, table: bytes, mentions: dict[str, parameter_names.Mentions], names: Sequence[str | None]
) -> EntryPoint:
    """Return the entry point with the signature that its table describes, and with any problem that this has.

    `names` are the parameter names in the label. They serve for a library whose source is not available.
    """
    if not type_table.record_count(table):
        return entry._replace(problem="it is a variable, a member function, or takes a variable number of arguments.")
    result, *types = type_table.read_table(table)
    if parameters := parameter_names.parameters(entry, types, mentions):
        names = [parameter.name for parameter in parameters]
        # Only the source's spelling tells cuComplex from float2, so the table is read again with the spellings.
        if any("Complex" in parameter.type for parameter in parameters):
            result, *types = type_table.read_table(table, [parameter.type for parameter in parameters])
    if len(names) != len(types):
        names = [None] * len(types)
    found = signature.Signature(entry.name, result, tuple(types), tuple(names))
    return entry._replace(signature=found, problem=type_table.problem_with(found))
