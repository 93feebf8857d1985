"""Reads the table in which kilnjit/detail/bind.h describes a function's result and parameters."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import ADDRESS_SIZE, Signature, Type

MAX_ALIGN = 128
MAX_STRUCT_BYTES = 1 << 20

# These three mirror KjRecord, KjForm and KjCategory in kilnjit/detail/bind.h.
_RECORD = "<BBBBII112sI"
_CONTAINERS = ("string", "vector", "optional", "tuple")
_FORMS = ("value", "const reference", "pointer", "tensor", "reference", "by address", "span", *_CONTAINERS)
_CATEGORIES = (
    "other void bool signed unsigned char float struct address complex unsigned_char object function quad".split()
)
# The C++ names of each dtype, for number types that are structs or compiler extensions.
_SPELLINGS = {
    "float16": "__half __half_raw _Float16 __fp16 half cutlass::half_t c10::Half",
    "bfloat16": "__nv_bfloat16 __nv_bfloat16_raw __bf16 cutlass::bfloat16_t c10::BFloat16",
    "float32": "_Float32 cutlass::tfloat32_t",
    "float64": "_Float64",
    "float8_e4m3fn": "__nv_fp8_e4m3 cutlass::float_e4m3_t c10::Float8_e4m3fn",
    "float8_e5m2": "__nv_fp8_e5m2 cutlass::float_e5m2_t c10::Float8_e5m2",
    "float8_e8m0fnu": "__nv_fp8_e8m0 cutlass::float_ue8m0_t c10::Float8_e8m0fnu",
    "float8_e4m3fnuz": "c10::Float8_e4m3fnuz",
    "float8_e5m2fnuz": "c10::Float8_e5m2fnuz",
    "uint8": "char8_t",
}
_DTYPE_BY_NAME = {name: dtype for dtype, names in _SPELLINGS.items() for name in names.split()}
# Captures "float" in "std::complex<float>", "__complex__ float" and "float _Complex".
_COMPLEX = r"(?:(?:cuda::)?std|thrust|cutlass|c10)::complex<(.+)>|(?:__complex__|_Complex) (.+)|(.+) _Complex"
_COMPLEX_OF = {"float": "complex64", "double": "complex128", "float16": "complex32"}
# Classes that cannot be built from raw bytes, because they hold pointers or have other invariants, even if they have no
# destructor. The pattern matches torch's views, and everything in std:: except the plain types listed.
_LIBRARY_CLASS = (
    r"(cuda::)?std::(?!(array|pair|tuple|complex|atomic|byte|bitset|optional|chrono|integral_constant|barrier|latch"
    r"|counting_semaphore)\b).*|c10::(ArrayRef|basic_string_view|HeaderOnlyArrayRef)<.*|at::TensorAccessor<.*"
)
# These types can be passed as plain structs, because their copy constructors only copy the bytes.
_PACKED = ("__half2", "__nv_bfloat162")
# Dtypes to rename when they are the element type of a pointer or a tensor.
_AS_ELEMENT = {"other": "struct", "quad": "object", "unsigned_char": "char"}
_ELEMENT_KINDS = ("integer", "real", "complex", "record", "pointer", "encoded")
# Matches default template arguments that clutter a type's name: the traits and allocators that NVIDIA's compilers spell
# out for strings and vectors, and a span's dynamic extent.
_DEFAULT_TEMPLATE_ARGUMENTS = r", std::(char_traits|allocator)<[^<>]*>|, 18446744073709551615U?L?"
_UNSUPPORTED_BY_VALUE = ("other", "address", "object", "function", "quad")
_INLINE_NAMESPACE = r"::__\d+(?=::)|::__cxx11|::THRUST_\w+_NS"  # Matches "::__1" in "std::__1::complex".
_POINTER_TO_POINTER = r"\*[\w ]*(\*|\[)"  # As in "char**", "char* const*" and "char*[]".
_CPP_TYPES = {
    "value": "{name}",
    "const reference": "const {name}&",
    "pointer": "{element}*",
    "reference": "{element}&",
    "by address": "{element}&",
    "tensor": "kilnjit::Tensor<{element}, {rank}>",
}
_PLAIN_NAMES = {
    "__nv_bool": "bool",
    "long int": "long",
    "short int": "short",
    "long long int": "long long",
    "long unsigned int": "unsigned long",
    "short unsigned int": "unsigned short",
    "long long unsigned int": "unsigned long long",
}


class Record(NamedTuple):
    """The compiler's description of one type. For a pointer or a tensor, the fields describe the element type."""

    form: str
    category: str
    name: str
    size: int
    align: int
    const: bool = False
    rank: int = 0
    is_c: bool = False  # If true, `name` is the whole type as it was written.
    extent: int = 0  # For a pointer to an array: the array's total number of elements, over all dimensions.


def read_table(table: bytes, spellings: Sequence[str] = ()) -> list[Type]:
    """Return the result's type, followed by the parameters' types.

    `spellings` are the parameters' types as the source writes them, if those are known.
    """
    records = map(_read_record, struct.iter_unpack(_RECORD, table))
    written = iter(["", *spellings])  # The result's spelling is not needed.
    result, *types = [_with_elements(record, records, next(written, "")) for record in records]
    return [_as_result(result), *types]


def read_type(record: bytes) -> Type:
    """Return the type described by a single record that is stored outside a table."""
    return type_of(_read_record(struct.unpack(_RECORD, record)))


def with_array_size(type: Type, size: int) -> Type:
    """Return the type of a parameter that is declared as an array of this many bytes."""
    if type.kind != "pointer" or not type.size:
        return type
    return type._replace(extent=max(type.extent, size // type.size))


def record_count(table: bytes) -> int:
    return len(table) // struct.calcsize(_RECORD)


def _read_record(fields: tuple[int, int, int, int, int, int, bytes, int]) -> Record:
    form, category, const, rank, size, align, raw_name, extent = fields
    text = raw_name.rstrip(b"\0").decode(errors="replace")
    # For C, kilnjit puts "=" before the name. For C++, the name is cut from __PRETTY_FUNCTION__, which ends in "]".
    is_c = text.startswith("=")
    name = clean_name(text[1:] if is_c else text.removesuffix("]"))
    return Record(_FORMS[form], _CATEGORIES[category], name, size, align, bool(const), rank, is_c, extent)


def _with_elements(record: Record, following: Iterator[Record], written: str = "") -> Type:
    """Return a record's type. For a span or a container, this takes its elements' records from `following`."""
    if record.form != "span" and record.form not in _CONTAINERS:
        return type_of(record, written)
    elements = tuple(_with_elements(next(following), following) for _ in range(record.rank))
    text = re.sub(_DEFAULT_TEMPLATE_ARGUMENTS, "", record.name).replace("basic_string<char>", "string")
    text = text.replace("basic_string_view<char>", "string_view")
    if record.form == "span":
        return elements[0]._replace(kind="span", text=text)
    can_pass = all(element.kind in _ELEMENT_KINDS and element.dtype != "library_class" for element in elements)
    kind = "encoded" if can_pass else "unsupported"
    # A class can be passed as raw bytes only if it owns no resources. Otherwise, report size 0 to forbid raw bytes.
    size = record.size if record.category == "struct" else 0
    text = f"const {text}&" if record.const else text
    return Type(kind, text, record.form, size, ADDRESS_SIZE, const=True, elements=elements)


def type_of(record: Record, written: str = "") -> Type:
    """Return the type that a record describes. `written` is its spelling in the source, if that is known."""
    form, category, name, size, align, const, rank, is_c, extent = record
    # A name from C may be a typedef, so trust the name only if the category is unknown.
    trusted_name = "" if is_c and category != "other" else name
    dtype = _dtype(category, trusted_name, size, written)
    if is_c:  # C gives the whole type, as it was written.
        text = name
        name = name.removeprefix("struct ").rstrip("* ")
        if dtype == "struct" and re.search(_POINTER_TO_POINTER, text):
            dtype = "address"
        if name in ("cudaStream_t", "CUstream"):
            name = "CUstream_st"
    else:  # C++ gives only the name of the element type.
        text = _CPP_TYPES[form].format(name=name, element=f"const {name}" if const else name, rank=rank)

    if form == "pointer" and name == "CUstream_st":
        return Type("stream", "cudaStream_t", "uint64", 8, 8)
    if form == "by address":
        return type_of(record._replace(form="pointer"))._replace(text=text, is_reference=True)
    if form in ("pointer", "tensor"):
        dtype = _AS_ELEMENT.get(dtype, dtype)
        if form == "pointer" and dtype == "uint8":
            dtype = "byte"
        if dtype == "function":  # The compiler reports the function's own type, whose size means nothing.
            size = 0
            align = 1
            if not is_c:
                text = re.sub(r" ?\(", " (*)(", name, count=1)  # Turns "int(float)" into "int (*)(float)".
        return Type(form, text, dtype, size, max(align, 1), const, rank, extent=extent)

    is_incomplete = size == 0 and dtype != "void"
    if form == "reference" or dtype in _UNSUPPORTED_BY_VALUE or is_incomplete:
        kind = "unsupported"
    elif name in ("CUtensorMap_st", "cute::TmaDescriptor"):  # Under NVRTC, CuTe declares a struct of its own.
        kind = "tensor_map"
        text = text.replace(name, "CUtensorMap")
    elif dtype in ("struct", "library_class") or dtype.startswith("float8"):
        kind = "record"
    elif dtype in ("char", "unsigned_char"):
        kind = "integer"
        dtype = "int8" if dtype == "char" else "uint8"
    elif "int" in dtype or dtype == "bool":
        kind = "integer"
    elif dtype == "void":
        kind = "none"
    elif dtype.startswith("complex"):
        kind = "complex"
    else:
        kind = "real"
    return Type(kind, text, dtype, size, max(align, 1))


def clean_name(name: str) -> str:
    """Normalise a type's name, so that every compiler's spelling gives the same result."""
    name = re.sub(_INLINE_NAMESPACE, "", name)
    return _PLAIN_NAMES.get(name, name).replace(" *", "*").replace(" >", ">")


def _dtype(category: str, name: str, size: int, written: str) -> str:
    """Return a type's dtype. Trust `name` only if it is consistent with the compiler's category and size."""
    is_users_half = name == "half" and category != "other"  # Only Ascend's compiler has a built-in `half`.
    named = _DTYPE_BY_NAME.get(name)
    if named and DTYPE_SIZES[named] == size and not is_users_half:
        return named
    if match := re.fullmatch(_COMPLEX, name):
        part = match[1] or match[2] or match[3]
        complex_dtype = _COMPLEX_OF.get(_DTYPE_BY_NAME.get(part, part), "")
        if DTYPE_SIZES.get(complex_dtype) == size:
            return complex_dtype
        return "struct" if category == "struct" else "other"
    if category in ("struct", "object") and re.fullmatch(_LIBRARY_CLASS, name):
        return "library_class"
    if name in ("__float128", "_Float128") and category == "other":
        return "quad"
    # cuComplex is another name for float2, so only the declaration's text can tell them apart.
    if category == "complex" or (name in ("float2", "double2") and re.search(r"\bcu\w*Complex\b", written)):
        return f"complex{8 * size}"
    if category == "signed":
        return f"int{8 * size}"
    if category == "unsigned":
        return f"uint{8 * size}"
    if category == "float":
        return "longdouble" if size > 8 else f"float{8 * size}"
    return "struct" if name in _PACKED else category


def _as_result(type: Type) -> Type:
    if type.text in ("cudaError", "cudaError_enum"):
        return type._replace(kind="status", text="CUresult" if type.text == "cudaError_enum" else "cudaError_t")
    if type.kind == "pointer" and type.dtype == "char" and type.const:
        return type._replace(kind="text")
    if type.kind == "span":
        return Type("record", type.text, "library_class", 2 * ADDRESS_SIZE, ADDRESS_SIZE)
    return type._replace(kind="unsupported") if type.kind == "tensor" else type


def problem_with(signature: Signature) -> str:
    """Say why Python cannot call a function of this signature, or return "" if it can."""
    for index, type in enumerate((signature.result, *signature.types)):
        too_large = type.kind == "record" and (type.align > MAX_ALIGN or type.size > MAX_STRUCT_BYTES)
        if type.kind != "unsupported" and not too_large:
            continue
        if index == 0:
            return f"it returns {type.text}. Return a number, a plain struct, a standard container or a pointer."
        if too_large:
            advice = f"A struct may have at most {MAX_STRUCT_BYTES:,} bytes and an alignment of {MAX_ALIGN}."
        elif type.text.endswith("&"):
            advice = "Make the function take it by value or through a pointer."
        else:
            advice = "If this class owns resources, make the function take it by reference or through a pointer."
        name_or_position = signature.names[index - 1] or index
        return f"parameter {name_or_position!r} has the type {type.text}. {advice}"
    return ""
