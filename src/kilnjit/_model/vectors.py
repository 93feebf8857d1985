"""Recognises vector types, such as float4, __half2 and __m128i, and says which array dtypes they accept."""

import re

from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import Type

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
# Maps the prefix of a CUDA vector type, such as "float" in float4, to the element dtype.
CUDA_ELEMENTS = {
    "char": "int8",
    "uchar": "uint8",
    "short": "int16",
    "ushort": "uint16",
    "int": "int32",
    "uint": "uint32",
    "long": "int64",
    "ulong": "uint64",
    "longlong": "int64",
    "ulonglong": "uint64",
    "float": "float32",
    "double": "float64",
    "__half": "float16",
    "__nv_bfloat16": "bfloat16",
}
_FP8_FORMATS = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e8m0": "float8_e8m0fnu"}
# Maps the suffix of an x86 vector type, such as "d" in __m256d, to the element dtype.
_X86_ELEMENTS = {"": "float32", "d": "float64", "i": "int64", "h": "float16", "bh": "bfloat16"}
_REAL_ELEMENTS = {"float": "float32", "double": "float64", "_Float16": "float16", "__bf16": "bfloat16"}
_INTEGER_BITS = {"char": 8, "short": 16, "long": 64, "int": 32}  # In order of precedence: "long int" has 64 bits.

# Matches the text around an element type: all but "float4" in "const float4*" or "kilnjit::Tensor<float4, 2>".
_AROUND_ELEMENT = r"^(kilnjit::Tensor<|std::span<)?((const|volatile) )*|( const)? ?([*&][\w ]*|\[\d*\]|(, \w+)?>)$"
# g++ spells a vector as "__vector(4) float", and clang with an attribute before or after its element type.
_VECTOR_MARK = r"__vector\(\d+\)|__attribute__\(\((__)?(ext_vector_type|neon_vector_type|vector_size).*\)\)"
# Extra array dtypes accepted for each element dtype. A complex number is a pair of floats, and C++ code often stores
# 16-bit floats in uint16_t.
_STAND_INS = {
    "float16": ("complex32",),
    "float32": ("complex64",),
    "float64": ("complex128",),
    "uint16": ("float16", "bfloat16"),
}


def element_name(type: Type) -> str:
    """Return the element type of a pointer, a span or a tensor, as C++ spells it."""
    return re.sub(_AROUND_ELEMENT, "", type.text)


def element_dtype(type: Type) -> str | None:
    """If the elements of a pointer, a span or a tensor are vectors, return the dtype of their lanes."""
    if type.dtype != "struct":
        return None
    name = element_name(type)
    if match := re.fullmatch(r"__m(?:128|256|512)([a-z]*)(_u)?", name):
        return _X86_ELEMENTS.get(match[1])
    if re.search(_VECTOR_MARK, name) and "<" not in name:
        return _number_dtype(re.sub(_VECTOR_MARK, "", name).split())
    if match := re.fullmatch(r"__nv_fp8x[24]_(\w+)", name):
        return _FP8_FORMATS.get(match[1])
    match = re.fullmatch(r"(\w+?)([1-4])(_16a|_32a|_raw)?", name)
    if not match or match[1] not in CUDA_ELEMENTS:
        return None
    dtype = CUDA_ELEMENTS[match[1]]
    # Check the size, because host code may define an unrelated struct with a name like float4.
    return dtype if type.size == int(match[2]) * DTYPE_SIZES[dtype] else None


def array_dtypes(type: Type) -> tuple[str, ...]:
    """Return the dtypes that an array for this parameter may have, or () if its elements are not vectors."""
    dtype = element_dtype(type)
    if dtype is None:
        return ()
    # __m128i holds integers of any width, although the compiler reports it as a vector of long long.
    if dtype == "int64" and re.search(rf"__m\d+i|({_VECTOR_MARK}).*long long", type.text):
        return _INTEGERS
    return with_stand_ins(dtype)


def pointee_dtype(type: Type) -> str:
    """Return the dtype of T for a T**, or "" unless T is spelt as a built-in number type."""
    match = re.fullmatch(r"([\w ]+)\*[\w ]*(\*[\w ]*|\[\d*\])", type.text)
    words = [word for word in match[1].split() if word not in ("const", "volatile")] if match else []
    return _number_dtype(words) or ""


def with_stand_ins(dtype: str) -> tuple[str, ...]:
    return (dtype, *_STAND_INS.get(dtype, ()))


def _number_dtype(words: list[str]) -> str | None:
    if dtype := _REAL_ELEMENTS.get(" ".join(words)):
        return dtype
    bits = next((bits for word, bits in _INTEGER_BITS.items() if word in words), None)
    if bits is None or "double" in words:
        return None
    return f"uint{bits}" if "unsigned" in words else f"int{bits}"
