"""Reads a type's layout, or a kernel's parameter names, from the debug information that a compiler has written.

NVIDIA's compilers describe each class as if it were translated to C: bases become fields named `__b_...`, enumerators
have mangled names, and namespaces are lost.
"""

from __future__ import annotations

import collections
import io
import re
from collections.abc import Iterator
from typing import Any

from kilnjit import _core
from kilnjit._cpp import type_table
from kilnjit._cpp.type_table import Record
from kilnjit._model.layout import Layout
from kilnjit._model.signature import ADDRESS_SIZE, Type

Entry = Any  # A debugging information entry (DIE) of pyelftools. None stands for void.

_CLASSES = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
_TRANSPARENT = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
# Maps DW_AT_encoding to a category of type_table.py.
_CATEGORIES = {
    2: "bool",
    3: "complex",
    4: "float",
    5: "signed",
    6: "signed",
    7: "unsigned",
    8: "unsigned",
    16: "unsigned",
}
_DW_OP_PLUS_UCONST = 0x23
# Names of the hidden fields that NVIDIA's compilers add for bases, virtual functions, virtual bases and padding.
_NVIDIA_BASE = "__b_"
_NVIDIA_VIRTUAL = ("__vptr", "__v_", "__p_")
_NVIDIA_PADDING = r"__nv_no_debug_dummy|__dummy"
# Used to restore the namespaces that NVIDIA's compilers drop. Each pattern matches "TypeName.first_field".
_NVIDIA_NAMESPACES = {
    "cutlass::": r"(half_t|bfloat16_t|tfloat32_t)\.storage",
    "c10::": r"(Half|BFloat16|Float8_\w+)\.x",
    "std::": r"complex<.*>\.(_M_value|__re_|__repr_|data)",
    "kilnjit::": r"Tensor<.*>\.data",
}
# CUDA's vector types are aligned to their size, up to 16 bytes. NVIDIA's debug information omits alignment.
_ALIGNED_VECTOR = r"(u?(char|short|int|long|longlong)|float|double)[24]|__half2|__nv_bfloat162"
_MAX_VECTOR_ALIGN = 16
MAX_DEPTH = 100  # Structs, bases and arrays may be nested this deep.
_MAX_MEMBERS = 1 << 18
_TOO_DEEP = f"its structs, bases and arrays are nested more than {MAX_DEPTH} deep"


class _Undescribable(Exception):
    """A struct cannot be passed field by field. The message says why."""


def read_layout(binary: bytes, variable: str, member: str, on_device: bool) -> Layout | None:
    """Return the layout of one member of a global variable, or None if the binary does not describe it."""
    try:
        for entry in _top_entries(binary, on_device):
            if entry.tag == "DW_TAG_variable" and _name(entry) == variable:
                holder, _ = _resolved(_type(entry))
                (held,) = [child for child in holder.iter_children() if _name(child) == member]
                return _outermost(_type(held))
    except RecursionError:  # pyelftools recurses into nested definitions.
        return Layout(Type("record", "struct", "struct", 0, 1), problem=_TOO_DEEP)
    return None


def parameter_names(cubin: bytes) -> dict[str, tuple[str | None, ...]]:
    """Map each function's symbol to its parameter names."""
    names = {}
    for entry in _top_entries(cubin, on_device=True):
        if entry.tag == "DW_TAG_subprogram":
            symbol = _value(entry, "DW_AT_MIPS_linkage_name", b"").decode() or _name(entry)
            parameters = [child for child in entry.iter_children() if child.tag == "DW_TAG_formal_parameter"]
            names[symbol] = tuple(_name(parameter) or None for parameter in parameters)
    return names


def _top_entries(binary: bytes, on_device: bool) -> Iterator[Entry]:
    from elftools.elf.elffile import ELFFile  # Importing it takes longer than a small compile.

    # A cubin stores the names inline in its debug information, so no relocation is needed.
    info = ELFFile(io.BytesIO(binary)).get_dwarf_info(relocate_dwarf_sections=not on_device, follow_links=False)
    for unit in info.iter_CUs():
        yield from unit.get_top_DIE().iter_children()


def _outermost(entry: Entry) -> Layout:
    """Describe a type. For a pointer to a struct, describe that struct."""
    entry, _ = _resolved(entry)
    if entry is not None and entry.tag == "DW_TAG_pointer_type":
        pointer = _pointer(entry)
        if pointer.type.dtype == "struct" and pointer.type.size:
            return _within_limits(_type(entry))._replace(target=pointer.target)
    return _within_limits(entry)


def _within_limits(entry: Entry) -> Layout:
    """Describe a type, omitting its fields if it is too deep or large. Count breadth first, to avoid deep recursion."""
    level = collections.Counter([_resolved(entry)[0]])
    member_count = 0
    for _ in range(1 + MAX_DEPTH):
        inner: collections.Counter[Entry] = collections.Counter()
        for type, count in level.items():
            for contained in _contained_types(type):
                inner[contained] += count
        member_count += inner.total()
        if member_count > _MAX_MEMBERS:
            return _without_fields(entry)._replace(problem=f"it has more than {_MAX_MEMBERS:,} fields")
        if not inner:
            return _layout(entry)
        level = inner
    return _without_fields(entry)._replace(problem=_TOO_DEEP)


def _contained_types(entry: Entry) -> list[Entry]:
    if entry is not None and entry.tag == "DW_TAG_array_type":
        return [_resolved(_type(entry))[0]]
    if entry is None or entry.tag not in _CLASSES:
        return []
    return [_resolved(_type(child))[0] for child in entry.iter_children() if _takes_room(child)]


def _takes_room(child: Entry) -> bool:
    is_static = "DW_AT_declaration" in child.attributes
    return child.tag in ("DW_TAG_member", "DW_TAG_inheritance") and not is_static


def _without_fields(entry: Entry) -> Layout:
    written = _typedef_name(entry)
    return Layout(type_table.type_of(_record("value", _resolved(entry)[0], written), written))


def _of_parameter(entry: Entry) -> Layout:
    """Describe a callback's parameter or result. Omit a struct's fields, which could recurse into the callback."""
    resolved, _ = _resolved(entry)
    return _without_fields(entry) if resolved is not None and resolved.tag in _CLASSES else _layout(entry)


def _layout(entry: Entry) -> Layout:
    written = _typedef_name(entry)
    entry, _ = _resolved(entry)
    if entry is None:
        return Layout(Type("none", "void", "void", 0, 1))
    if entry.tag == "DW_TAG_pointer_type":
        return _pointer(entry)
    if entry.tag == "DW_TAG_array_type":
        return _array(entry)
    record = _record("value", entry, written)
    type = type_table.type_of(record, written)
    if entry.tag == "DW_TAG_enumeration_type":
        return Layout(type, "enum", enumerators=tuple(_enumerators(entry, type)))
    if entry.tag not in _CLASSES or type.kind != "record":
        return Layout(type)
    try:
        fields = tuple(_fields(entry, 0))
        for name, count in collections.Counter(field.name for field in fields).items():
            if count > 1:
                raise _Undescribable(f"it has two fields named {name!r}")
    except _Undescribable as problem:
        return Layout(type, problem=str(problem), virtual_functions=tuple(dict.fromkeys(_virtual_functions(entry))))
    return _struct(type, record.name, fields)


def _struct(type: Type, name: str, fields: tuple[Layout, ...]) -> Layout:
    if re.match(r"((cuda::)?std::)?array<", name) and [field.shape for field in fields] == ["array"]:
        array = fields[0]
        return Layout(array.type._replace(text=type.text), "array", array.members, array.length)
    if name.startswith("kilnjit::Tensor<"):
        data, shape, _ = fields
        dtype = "uint8" if data.type.dtype == "byte" else data.type.dtype
        return Layout(data.type._replace(kind="tensor", text=name, dtype=dtype, rank=shape.length))
    if type.dtype == "library_class" or re.match(r"(cuda::)?std::(?!pair<)", name):
        return Layout(type, problem="its fields are private to its library")
    if type.dtype != "struct":  # A number type that Python cannot convert to, such as an 8-bit float.
        return Layout(type)
    return Layout(type, "struct", fields)


def _pointer(entry: Entry) -> Layout:
    target, const = _resolved(_type(entry))
    while target is not None and target.tag == "DW_TAG_array_type":
        target, element_const = _resolved(_type(target))
        const = const or element_const
    target_written = _typedef_name(_type(entry))
    record = _record("pointer", target, target_written)._replace(const=const)
    type = type_table.type_of(record, target_written)
    if record.category != "function":
        return Layout(type, target=record.name)
    members = [_of_parameter(_type(target))]
    for child in target.iter_children():
        if child.tag == "DW_TAG_unspecified_parameters":
            return Layout(type, problem="it takes a variable number of arguments")
        members.append(_of_parameter(_type(child)))
    result, *parameters = [member.type.text for member in members]
    return Layout(type._replace(text=f"{result} (*)({', '.join(parameters)})"), "function", tuple(members))


def _array(entry: Entry) -> Layout:
    layout = _layout(_type(entry))
    for length in reversed([_length(child) for child in entry.iter_children()]):
        element = layout.type
        # An array of numbers accepts a Python array of the same dtype. Any other array accepts raw bytes.
        is_numbers = element.kind in ("integer", "real", "complex") or layout.shape == "array"
        dtype = element.dtype if is_numbers else "struct"
        if element.text == "char":
            dtype = "char"
        name, bracket, bounds = element.text.partition("[")
        type = Type("record", f"{name}[{length}]{bracket}{bounds}", dtype, length * layout.size, element.align)
        layout = Layout(type, "array", (layout,), length)
    return layout


def _length(subrange: Entry) -> int:
    if "DW_AT_upper_bound" in subrange.attributes:
        # The bound of an empty array is -1, which some compilers write as the largest unsigned number.
        return int(_value(subrange, "DW_AT_upper_bound") + 1) % 2**32
    return max(int(_value(subrange, "DW_AT_count", 0)), 0)


def _fields(entry: Entry, start: int) -> Iterator[Layout]:
    """Yield a class's fields, with bases and anonymous members flattened."""
    for child in entry.iter_children():
        name = _name(child)
        if not _takes_room(child) or re.match(_NVIDIA_PADDING, name):
            continue
        if _value(child, "DW_AT_artificial") or _value(child, "DW_AT_virtuality") or name.startswith(_NVIDIA_VIRTUAL):
            raise _Undescribable("it has a virtual function or a virtual base")
        type, _ = _resolved(_type(child))
        if name and not name.startswith(_NVIDIA_BASE):
            offset, bit_offset = divmod(_first_bit(child, type), 8)
            bit_size = _value(child, "DW_AT_bit_size", 0)
            layout = _layout(_type(child))
            yield layout._replace(name=name, offset=start + offset, bit_offset=bit_offset, bit_size=bit_size)
        elif type.tag in _CLASSES:
            if "DW_AT_declaration" in type.attributes:
                raise _Undescribable(f"the compiler has not described its base {_name(type)}")
            is_base = child.tag == "DW_TAG_inheritance" or name.startswith(_NVIDIA_BASE)
            for field in _fields(type, start + _first_bit(child, type) // 8):
                yield field._replace(is_inherited=True) if is_base else field


def _virtual_functions(entry: Entry) -> Iterator[str]:
    """Yield the names of a class's virtual functions, starting with the inherited ones."""
    for child in entry.iter_children():
        if child.tag == "DW_TAG_inheritance":
            yield from _virtual_functions(_resolved(_type(child))[0])
        elif _value(child, "DW_AT_virtuality") and not _value(child, "DW_AT_artificial"):
            yield _name(child)  # Implicit destructors are skipped above, because only some compilers list them.


def _first_bit(member: Entry, type: Entry) -> int:
    if "DW_AT_data_bit_offset" in member.attributes:
        return int(_value(member, "DW_AT_data_bit_offset"))
    location = _value(member, "DW_AT_data_member_location", 0)
    if isinstance(location, list):  # DWARF 2 stores an opcode and then a LEB128 number.
        operation, *digits = location
        if operation != _DW_OP_PLUS_UCONST:
            raise _Undescribable("one of its fields has no fixed offset")
        location = sum((digit & 0x7F) << 7 * place for place, digit in enumerate(digits))
    if "DW_AT_bit_offset" not in member.attributes:
        return int(8 * location)
    # This offset counts from the most significant bit of the storage unit. In a packed struct it can be negative.
    from_top = _signed(member.attributes["DW_AT_bit_offset"])
    unit_size = _value(member, "DW_AT_byte_size") or _value(type, "DW_AT_byte_size")
    return int(8 * (location + unit_size) - from_top - _value(member, "DW_AT_bit_size"))


def _signed(attribute: Any) -> int:
    bits = {"DW_FORM_data4": 32, "DW_FORM_data8": 64}.get(attribute.form, 0)
    is_negative = bits and attribute.value >= 1 << (bits - 1)
    return int(attribute.value - (1 << bits) if is_negative else attribute.value)


def _enumerators(entry: Entry, type: Type) -> Iterator[tuple[str, int]]:
    modulus = 1 << (8 * type.size)
    for child in entry.iter_children():
        value = _value(child, "DW_AT_const_value") % modulus
        if type.dtype.startswith("int") and value >= modulus // 2:
            value -= modulus
        name = _name(child)
        if name.startswith("_Z"):
            name = _core.demangle(name).rpartition("::")[2]
        yield name, value


def _record(form: str, entry: Entry, written: str) -> Record:
    """Describe a type from `_resolved` as a type_table.Record. An unnamed type gets the name `written`."""
    if entry is None:
        return Record(form, "void", "void", 0, 0)
    name = type_table.clean_name(_qualified_name(entry) or written)
    size = _value(entry, "DW_AT_byte_size", 0)
    if entry.tag == "DW_TAG_subroutine_type":
        return Record(form, "function", "void()", 0, 0)
    if entry.tag == "DW_TAG_pointer_type":
        return Record(form, "address", "void*", ADDRESS_SIZE, ADDRESS_SIZE)
    if entry.tag in _CLASSES:
        is_vector = re.fullmatch(_ALIGNED_VECTOR, name)
        align = min(size, _MAX_VECTOR_ALIGN) if is_vector else _value(entry, "DW_AT_alignment", 1)
        return Record(form, "struct", name or "struct", size, align)
    if entry.tag == "DW_TAG_enumeration_type":
        return Record(form, _enum_category(entry), name or "enum", size, size)
    if entry.tag != "DW_TAG_base_type":
        # A reference or a pointer to a member occupies space in a struct, although its entry may state no size.
        return Record(form, "other", name or "a reference", size or ADDRESS_SIZE, 1)
    category = _CATEGORIES.get(_value(entry, "DW_AT_encoding"), "other")
    if name == "char":
        category = "char" if category == "signed" else "unsigned_char"
    elif size > ADDRESS_SIZE and name != "long double" and category != "complex":
        category = "other"
    return Record(form, category, name, size, size // 2 if category == "complex" else size)


def _enum_category(entry: Entry) -> str:
    underlying, _ = _resolved(_type(entry))
    if underlying is not None:
        return _CATEGORIES[_value(underlying, "DW_AT_encoding")]
    has_negative = any(_value(child, "DW_AT_const_value") < 0 for child in entry.iter_children())
    return "signed" if has_negative else "unsigned"


def _qualified_name(entry: Entry) -> str:
    name = _name(entry)
    if not name:
        return ""
    parent = entry.get_parent()
    if parent.tag != "DW_TAG_compile_unit":
        return "::".join(filter(None, [_qualified_name(parent), name]))
    first_field = next(map(_name, entry.iter_children()), "")
    for namespace, pattern in _NVIDIA_NAMESPACES.items():
        if re.fullmatch(pattern, f"{name}.{first_field}"):
            return namespace + name
    return name


def _resolved(entry: Entry) -> tuple[Entry, bool]:
    """Return the type behind any typedefs and qualifiers, and whether it is const."""
    const = False
    while entry is not None and entry.tag in _TRANSPARENT:
        const = const or entry.tag == "DW_TAG_const_type"
        entry = _type(entry)
    is_void = entry is not None and entry.tag == "DW_TAG_unspecified_type" and _name(entry) == "void"
    return None if is_void else entry, const


def _typedef_name(entry: Entry) -> str:
    """Return the innermost typedef's name, which may be a C struct's only name."""
    name = ""
    while entry is not None and entry.tag in _TRANSPARENT:
        name = _name(entry) or name
        entry = _type(entry)
    return name


def _type(entry: Entry) -> Entry:
    return entry.get_DIE_from_attribute("DW_AT_type") if "DW_AT_type" in entry.attributes else None


def _name(entry: Entry) -> str:
    return "" if entry is None else str(_value(entry, "DW_AT_name", b"").decode(errors="replace"))


def _value(entry: Entry, attribute: str, default: Any = None) -> Any:
    return entry.attributes[attribute].value if attribute in entry.attributes else default
