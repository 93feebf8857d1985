"""Reads the table in which kilnjit/detail/bind.h describes a function's result and parameters."""

from __future__ import annotations

import re
import struct

from kilnjit._call.dtypes import DTYPE_SIZES
from kilnjit._call.signature import Signature, Type

# The layout and the two lists of kilnjit/detail/bind.h.
_RECORD = "<BBBBII116s"
_FORMS = ("value", "const reference", "pointer", "tensor", "reference")
_CATEGORIES = (
    "other void bool signed unsigned char float struct address complex unsigned_char object function quad".split()
)
# Number types that the compiler sees as structs or extensions.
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
_COMPLEX = r"(?:(?:cuda::)?std|thrust|cutlass|c10)::complex<(.+)>|(?:__complex__|_Complex) (.+)|(.+) _Complex"
_COMPLEX_OF = {"float": "complex64", "double": "complex128", "float16": "complex32"}
# These keep addresses or other invariants in their bytes, whether or not they have a destructor.
_LIBRARY_CLASS = (
    r"(cuda::)?std::(?!(array|pair|tuple|complex|atomic|byte|bitset|optional|chrono|integral_constant|barrier|latch"
    r"|counting_semaphore)\b).*|c10::(ArrayRef|basic_string_view|HeaderOnlyArrayRef)<.*|at::TensorAccessor<.*"
)
# CUDA's packed pairs have copy constructors, which only copy.
_PACKED = ("__half2", "__nv_bfloat162")
_AS_ELEMENT = {"other": "struct", "quad": "object", "unsigned_char": "char"}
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
    """The result's type, then the parameters'. `spellings` are the parameters as written, if they are known."""
    records = list(struct.iter_unpack(_RECORD, table))
    written = ["", *(spellings or [""] * (len(records) - 1))]
    types = [_type(record, spelling) for record, spelling in zip(records, written, strict=True)]
    return [_as_result(types[0]), *types[1:]]


def record_count(table: bytes) -> int:
    return len(table) // struct.calcsize(_RECORD)


def _type(record: tuple[int, int, int, int, int, int, bytes], written: str) -> Type:
    form_index, category, const, rank, size, align, raw = record
    form, name = _FORMS[form_index], _clean(raw)
    is_c = raw.startswith(b"=")
    dtype = _dtype(_CATEGORIES[category], "" if is_c and _CATEGORIES[category] != "other" else name, size, written)
    element = f"const {name}" if const else name
    if is_c:  # C gives the whole type, as it was written.
        text, name = name, name.removeprefix("struct ").rstrip("* ")
        dtype = "address" if dtype == "struct" and re.search(r"\*[\w ]*(\*|\[)", text) else dtype
        name = {"cudaStream_t": "CUstream_st", "CUstream": "CUstream_st"}.get(name, name)
    elif form == "tensor":
        text = f"kilnjit::Tensor<{element}, {rank}>"
    else:
        text = {"value": name, "pointer": f"{element}*", "reference": f"{element}&"}.get(form, f"const {name}&")

    if form == "pointer" and name == "CUstream_st":
        return Type("stream", "cudaStream_t", "uint64", 8, 8)
    if form in ("pointer", "tensor"):
        dtype = _AS_ELEMENT.get(dtype, dtype)
        dtype = "byte" if (form, dtype) == ("pointer", "uint8") else dtype
        if dtype == "function":  # The compiler gives the function's type, and no size that means anything.
            text, size, align = text if is_c else re.sub(r" ?\(", " (*)(", name, count=1), 0, 1
        return Type(form, text, dtype, size, max(align, 1), bool(const), rank)
    if (
        form == "reference"
        or dtype in ("other", "address", "object", "function", "quad")
        or not (size or dtype == "void")
    ):
        kind = "unsupported"
    elif name in ("CUtensorMap_st", "cute::TmaDescriptor"):  # Under NVRTC, CuTe declares a struct of its own.
        kind, text = "tensor_map", text.replace(name, "CUtensorMap")
    elif dtype in ("struct", "library_class") or dtype.startswith("float8"):
        kind = "record"
    elif dtype in ("char", "unsigned_char"):
        kind, dtype = "integer", "int8" if dtype == "char" else "uint8"
    elif "int" in dtype or dtype == "bool":
        kind = "integer"
    else:
        kind = "none" if dtype == "void" else "complex" if dtype.startswith("complex") else "real"
    return Type(kind, text, dtype, size, max(align, 1))


def _clean(raw: bytes) -> str:
    name = raw.rstrip(b"\0").decode(errors="replace")
    name = name[1:] if name.startswith("=") else name.removesuffix("]")
    name = re.sub(r"::__\d+(?=::)|::__cxx11|::THRUST_\w+_NS", "", name)  # Inline namespaces.
    return _PLAIN_NAMES.get(name, name).replace(" *", "*").replace(" >", ">")


def _dtype(category: str, name: str, size: int, written: str) -> str:
    """A name counts only if the compiler's category and size agree with it. C's may be a typedef's."""
    is_users_half = name == "half" and category != "other"  # It is built into Ascend's compiler alone.
    if (named := _named_number(name)) and DTYPE_SIZES[named] == size and not is_users_half:
        return named
    if match := re.fullmatch(_COMPLEX, name):
        part = match[1] or match[2] or match[3]
        complex_dtype = _COMPLEX_OF.get(_named_number(part) or part, "")
        if DTYPE_SIZES.get(complex_dtype) == size:
            return complex_dtype
        return "struct" if category == "struct" else "other"
    if category in ("struct", "object") and re.fullmatch(_LIBRARY_CLASS, name):
        return "library_class"
    if name in ("__float128", "_Float128") and category == "other":
        return "quad"
    # cuComplex is another name for float2, so only the source can tell them apart. This can only narrow.
    if category == "complex" or (name in ("float2", "double2") and re.search(r"\bcu\w*Complex\b", written)):
        return f"complex{8 * size}"
    if category in ("signed", "unsigned"):
        return f"{'u' * (category == 'unsigned')}int{8 * size}"
    if category == "float":
        return "longdouble" if size > 8 else f"float{8 * size}"
    return "struct" if name in _PACKED else category


def _named_number(name: str) -> str | None:
    return next((dtype for dtype, names in _SPELLINGS.items() if name in names.split()), None)


def _as_result(type: Type) -> Type:
    if type.text in ("cudaError", "cudaError_enum"):
        return type._replace(kind="status", text="CUresult" if type.text == "cudaError_enum" else "cudaError_t")
    if type.kind == "pointer" and type.dtype == "char" and type.const:
        return type._replace(kind="text")
    return type._replace(kind="unsupported") if type.kind == "tensor" else type


MAX_ALIGN = 128
MAX_STRUCT_BYTES = 1 << 20


def problem_with(signature: Signature) -> str:
    """Why Python cannot call a function of this signature, if it cannot."""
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
        return f"parameter {signature.names[index - 1] or index!r} has the type {type.text}. {advice}"
    return ""
