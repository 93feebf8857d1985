"""Reads the table in which kilnjit/detail/bind.h describes a function's result and parameters."""

from __future__ import annotations

import re
import struct

from kilnjit._call.dtypes import DTYPE_SIZES
from kilnjit._call.signature import Signature, Type

MAX_ALIGN = 128
MAX_STRUCT_BYTES = 1 << 20

# These three mirror KjRecord, KjForm and KjCategory in kilnjit/detail/bind.h.
_RECORD = "<BBBBII116s"
_FORMS = ("value", "const reference", "pointer", "tensor", "reference")
_CATEGORIES = (
    "other void bool signed unsigned char float struct address complex unsigned_char object function quad".split()
)
# For each dtype, these are the number types that the compiler sees as structs or as extensions.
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
# This captures "float" in "std::complex<float>", "__complex__ float" and "float _Complex".
_COMPLEX = r"(?:(?:cuda::)?std|thrust|cutlass|c10)::complex<(.+)>|(?:__complex__|_Complex) (.+)|(.+) _Complex"
_COMPLEX_OF = {"float": "complex64", "double": "complex128", "float16": "complex32"}
# These classes keep addresses or other invariants in their bytes, whether or not they have a destructor.
# The pattern matches all of std:: but the plain types that it lists, and also torch's views.
_LIBRARY_CLASS = (
    r"(cuda::)?std::(?!(array|pair|tuple|complex|atomic|byte|bitset|optional|chrono|integral_constant|barrier|latch"
    r"|counting_semaphore)\b).*|c10::(ArrayRef|basic_string_view|HeaderOnlyArrayRef)<.*|at::TensorAccessor<.*"
)
# CUDA's packed pairs have copy constructors, but those only copy the bytes.
_PACKED = ("__half2", "__nv_bfloat162")
# These dtypes are renamed when they are those of a pointer's or a tensor's elements.
_AS_ELEMENT = {"other": "struct", "quad": "object", "unsigned_char": "char"}
_UNSUPPORTED_BY_VALUE = ("other", "address", "object", "function", "quad")
_INLINE_NAMESPACE = r"::__\d+(?=::)|::__cxx11|::THRUST_\w+_NS"  # This matches "::__1" in "std::__1::complex".
_POINTER_TO_POINTER = r"\*[\w ]*(\*|\[)"  # This is found in "char**", "char* const*" and "char*[]".
_PLAIN_NAMES = {
    "__nv_bool": "bool",
    "long int": "long",
    "short int": "short",
    "long long int": "long long",
    "long unsigned int": "unsigned long",
    "short unsigned int": "unsigned short",
    "long long unsigned int": "unsigned long long",
}


def read_table(table: bytes, spellings: list[str] | None = None) -> list[Type]:
    """Return the result's type, followed by the parameters' types.

    `spellings` are the parameters' types as the source writes them, if those are known.
    """
    records = list(struct.iter_unpack(_RECORD, table))
    if not spellings:
        spellings = [""] * (len(records) - 1)
    written = ["", *spellings]  # The result's spelling is not needed.
    types = [_read_type(record, spelling) for record, spelling in zip(records, written, strict=True)]
    return [_as_result(types[0]), *types[1:]]


def record_count(table: bytes) -> int:
    return len(table) // struct.calcsize(_RECORD)


def _read_type(record: tuple[int, int, int, int, int, int, bytes], written: str) -> Type:
    form_index, category_index, const, rank, size, align, raw_name = record
    form = _FORMS[form_index]
    category = _CATEGORIES[category_index]
    name = _clean_name(raw_name)
    is_c = raw_name.startswith(b"=")
    # A name from C may be a typedef's, so it is used only if the category says nothing.
    trusted_name = "" if is_c and category != "other" else name
    dtype = _dtype(category, trusted_name, size, written)
    if is_c:  # C gives the whole type, as it was written.
        text = name
        name = name.removeprefix("struct ").rstrip("* ")
        if dtype == "struct" and re.search(_POINTER_TO_POINTER, text):
            dtype = "address"
        if name in ("cudaStream_t", "CUstream"):
            name = "CUstream_st"
    else:
        text = _spell_cpp_type(form, name, bool(const), rank)

    if form == "pointer" and name == "CUstream_st":
        return Type("stream", "cudaStream_t", "uint64", 8, 8)
    if form in ("pointer", "tensor"):
        dtype = _AS_ELEMENT.get(dtype, dtype)
        if form == "pointer" and dtype == "uint8":
            dtype = "byte"
        if dtype == "function":  # The compiler gives the function's type, and no size that means anything.
            size = 0
            align = 1
            if not is_c:
                text = re.sub(r" ?\(", " (*)(", name, count=1)  # This turns "int(float)" into "int (*)(float)".
        return Type(form, text, dtype, size, max(align, 1), bool(const), rank)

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


def _spell_cpp_type(form: str, name: str, const: bool, rank: int) -> str:
    """Return the whole type, such as "const float*". C++ reports only the name of the element type."""
    element = f"const {name}" if const else name
    if form == "value":
        return name
    if form == "pointer":
        return f"{element}*"
    if form == "reference":
        return f"{element}&"
    if form == "tensor":
        return f"kilnjit::Tensor<{element}, {rank}>"
    return f"const {name}&"


def _clean_name(raw_name: bytes) -> str:
    """Return a record's type name in one spelling, whichever compiler wrote it."""
    name = raw_name.rstrip(b"\0").decode(errors="replace")
    # C's glue puts "=" before a name. C++ takes the name from __PRETTY_FUNCTION__, which ends in "]".
    name = name[1:] if name.startswith("=") else name.removesuffix("]")
    name = re.sub(_INLINE_NAMESPACE, "", name)
    return _PLAIN_NAMES.get(name, name).replace(" *", "*").replace(" >", ">")


def _dtype(category: str, name: str, size: int, written: str) -> str:
    """Return a type's dtype. Its name counts only if the category and size that the compiler reports agree with it."""
    is_users_half = name == "half" and category != "other"  # Only Ascend's compiler has a built-in `half`.
    named = _dtype_of_name(name)
    if named and DTYPE_SIZES[named] == size and not is_users_half:
        return named
    if match := re.fullmatch(_COMPLEX, name):
        part = match[1] or match[2] or match[3]
        complex_dtype = _COMPLEX_OF.get(_dtype_of_name(part) or part, "")
        if DTYPE_SIZES.get(complex_dtype) == size:
            return complex_dtype
        return "struct" if category == "struct" else "other"
    if category in ("struct", "object") and re.fullmatch(_LIBRARY_CLASS, name):
        return "library_class"
    if name in ("__float128", "_Float128") and category == "other":
        return "quad"
    # cuComplex is another name for float2, so only the source can tell them apart. A wrong guess from the
    # source can only narrow what the parameter accepts.
    if category == "complex" or (name in ("float2", "double2") and re.search(r"\bcu\w*Complex\b", written)):
        return f"complex{8 * size}"
    if category == "signed":
        return f"int{8 * size}"
    if category == "unsigned":
        return f"uint{8 * size}"
    if category == "float":
        return "longdouble" if size > 8 else f"float{8 * size}"
    return "struct" if name in _PACKED else category


def _dtype_of_name(name: str) -> str | None:
    return next((dtype for dtype, names in _SPELLINGS.items() if name in names.split()), None)


def _as_result(type: Type) -> Type:
    """Return the type with the kind that it has when a function returns it."""
    if type.text in ("cudaError", "cudaError_enum"):
        return type._replace(kind="status", text="CUresult" if type.text == "cudaError_enum" else "cudaError_t")
    if type.kind == "pointer" and type.dtype == "char" and type.const:
        return type._replace(kind="text")
    return type._replace(kind="unsupported") if type.kind == "tensor" else type


def problem_with(signature: Signature) -> str:
    """Say why Python cannot call a function of this signature, or return "" if it can."""
    for index, type in enumerate((signature.result, *signature.types)):
        too_large = type.kind == "record" and (type.align > MAX_ALIGN or type.size > MAX_STRUCT_BYTES)
        if type.kind != "unsupported" and not too_large:
            continue
        if index == 0:
            return (
                f"it returns {type.text}. Return a number or a trivially copyable struct, or write through a pointer."
            )
        if too_large:
            advice = f"A struct may have at most {MAX_STRUCT_BYTES:,} bytes and an alignment of {MAX_ALIGN}."
        elif type.text.endswith("&"):
            advice = "Take it by value or through a pointer."
        else:
            advice = "Python can pass numbers, pointers to data, streams and trivially copyable structs."
        name_or_position = signature.names[index - 1] or index
        return f"parameter {name_or_position!r} has the type {type.text}. {advice}"
    return ""
