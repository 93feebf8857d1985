"""Reads a binary's entry points and kernels from its symbols."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from kilnjit._cpp import confirmation, glue, scan, tokens, type_table
from kilnjit._cpp.confirmation import Confirmed
from kilnjit._cpp.demangling import readable
from kilnjit._cpp.glue import Binding, GlueSymbols
from kilnjit._model import signature
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.recipe import Source
from kilnjit._system import elf
from kilnjit._system.elf import Elf

NOT_A_KERNEL = "it is not a __global__ function."

_STO_CUDA_ENTRY = 0x10  # This bit of a symbol's st_other field marks a kernel.
_QUALIFIED_NAME = r"\w+(::\w+)*"
_QUALIFIED_NAME_OR_VARIANT = r"\w+(::\w+)*(<.*>)?"


def kernels(binary: Elf) -> list[elf.ElfSymbol]:
    return [symbol for symbol in binary.symbols if _is_defined_function(symbol) and symbol.other & _STO_CUDA_ENTRY]


def _is_defined_function(symbol: elf.ElfSymbol) -> bool:
    return symbol.type == elf.FUNCTION and bool(symbol.section)


def split_function(text: str) -> tuple[str, str | None]:
    """Split a demangled function into its name and its parameter types. Drop the "void " before a template's name."""
    if not text.endswith(")"):
        return text, None
    opening = tokens.find_opening(text, len(text) - 1)
    return text[:opening].removeprefix("void "), text[opening + 1 : -1]


def hidden_functions(binary: Elf, source: Source, on_device: bool) -> list[Binding]:
    """Return a Binding for each function that the binary defines but the glue (generated wrapper code) has missed."""
    functions = _unbound_kernels(binary) if on_device else _unscanned_host_functions(binary, source)
    # Skip template instances, since each is built separately on demand. Keep one if it is this binary's only kernel.
    is_only_kernel = on_device and len(kernels(binary)) == 1
    pattern = _QUALIFIED_NAME_OR_VARIANT if is_only_kernel else _QUALIFIED_NAME
    usable = [(name, types) for name, types in functions if re.fullmatch(pattern, name) and name != "main"]
    overload_counts = collections.Counter(name for name, _ in usable)
    return [Binding(name, types if overload_counts[name] > 1 else None) for name, types in usable]


def _unbound_kernels(binary: Elf) -> list[tuple[str, str | None]]:
    """Return the name and the parameter types of each kernel that no entry point refers to."""
    bound = {binary.pointee(symbol) for symbol in binary.symbols if symbol.name.startswith("kilnjit_entry_")}
    return [split_function(readable(symbol.name)) for symbol in kernels(binary) if symbol not in bound]


def _unscanned_host_functions(binary: Elf, source: Source) -> list[tuple[str, str | None]]:
    """Return the name and the parameter types of each global host function that the scan did not find."""
    scanned = {item.name for item in scan.declarations(source.text) if item.defined}
    # nvcc emits a host function for each kernel. Recognise and skip it by the stub whose symbol contains its name.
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


def without_names(binary: Elf, source: Source, request_count: int) -> set[int]:
    """Return the indices of the Bindings whose parameter names are unknown, because no declaration was confirmed."""
    by_name = GlueSymbols(binary)
    confirmed = confirmation.read(by_name)
    prefix = glue.symbol_prefix(source)
    unnamed = set()
    for number in range(request_count):
        table = by_name.get(f"kilnjit_table_{prefix}_{number}")
        if table and f"{prefix}_{number}" not in confirmed:
            data = binary.value(table)
            if type_table.record_count(data) and len(type_table.read_table(data)) > 1:
                unnamed.add(number)
    return unnamed


def entries(binary: Elf, on_device: bool) -> tuple[EntryPoint, ...]:
    by_name = GlueSymbols(binary)
    confirmed = confirmation.read(by_name)
    found = []
    for tag in by_name.tags("kilnjit_label_"):
        # `stored_names` are parameter names. Only Ascend libraries built by an older kilnjit have them in the label.
        name, overload, problem, *stored_names = by_name.parsed(f"kilnjit_label_{tag}")
        entry = EntryPoint(name, overload, f"kilnjit_entry_{tag}", None, problem, tag)
        if not entry.problem:
            entry = _with_signature(entry, by_name, confirmed.get(tag, []), stored_names, on_device)
        if on_device and not entry.problem:
            kernel = binary.pointee(by_name[entry.symbol])
            if kernel and kernel.other & _STO_CUDA_ENTRY:
                entry = entry._replace(symbol=kernel.name)
            else:
                entry = entry._replace(problem=NOT_A_KERNEL)
        found.append(entry)
    return tuple(sorted(found, key=lambda entry: (entry.name, entry.overload or "")))


def _with_signature(
    entry: EntryPoint,
    by_name: GlueSymbols,
    confirmed: Sequence[Confirmed],
    names: Sequence[str | None],
    on_device: bool,
) -> EntryPoint:
    """Fill in an entry point's signature from its type table, and its `problem` if Python cannot call it."""
    table = by_name.value(f"kilnjit_table_{entry.tag}")
    if not type_table.record_count(table):
        return entry._replace(problem="it is a variable, a member function, or takes a variable number of arguments.")
    naming = confirmation.naming(confirmed)
    # cuComplex is a typedef of float2, so only the source's text tells them apart.
    spellings = naming.types if naming else ()
    if any(item.types != spellings for item in confirmed if item.is_definition):
        spellings = ()
    result, *types = type_table.read_table(table, spellings)
    for position, size in enumerate(confirmation.array_sizes(confirmed, len(types))):
        if measured := by_name.get(f"kilnjit_target_{entry.tag}_{position}"):
            types[position] = type_table.read_type(by_name.binary.value(measured))
        types[position] = type_table.with_array_size(types[position], size)
    if naming:
        names = naming.names
    if len(names) != len(types):
        names = [None] * len(types)
    defaults = [_default(by_name, confirmed, position, on_device) for position in range(len(types))]
    found = signature.Signature(entry.name, result, tuple(types), tuple(names), tuple(filter(None, defaults)))
    declared = confirmation.declared(confirmed, len(types))
    return entry._replace(signature=found, problem=type_table.problem_with(found), declared=declared)


def _default(
    by_name: GlueSymbols, confirmed: Sequence[Confirmed], position: int, on_device: bool
) -> signature.Default | None:
    """Return a parameter's default. Return None if the glue failed to evaluate it in any declaration that gives it."""
    text = confirmation.default_text(confirmed, position)
    names = [f"kilnjit_default_{item.tag}_{position + 1}" for item in confirmed if item.defaults[position]]
    if not text or not all(name in by_name for name in names):
        return None
    symbol = by_name[names[0]]
    text = text.encode(errors="surrogateescape").decode(errors="replace")
    if not on_device:
        return signature.Default(position, text, symbol=symbol.name)
    if by_name.binary.relocated_offsets(symbol):  # An address is known only once the binary is loaded.
        return None
    return signature.Default(position, text, packed=by_name.value(symbol.name))
