"""Describes a function's parameters and result, as the compiler reported them."""

import re
from typing import NamedTuple

# For each dtype, this matches the names of vectors of it, such as "float4", "__m256" or "__vector(4) float".
_FLOAT_VECTORS = {
    "float16": r"__half2(_raw)?",
    "bfloat16": r"__nv_bfloat162(_raw)?",
    "float32": r"float[1-4]|.*__vector.*\) float|__m(128|256|512)",
    "float64": r"double[1-4](_16a|_32a)?|.*__vector.*\) double|__m(128|256|512)d",
    "float8_e4m3fn": r"__nv_fp8x[24]_e4m3",
    "float8_e5m2": r"__nv_fp8x[24]_e5m2",
}
# This matches the text around an element type: all but "float4" in "const float4*" or "kilnjit::Tensor<float4, 2>".
_AROUND_ELEMENT = r"^(kilnjit::Tensor<)?(const )?|(\*|, \d+>)$"


class Type(NamedTuple):
    """The C++ type of a parameter or a result.

    `dtype` and `size` describe the value itself or, for a pointer or a tensor, its elements. The dtype of elements is
    a name from DTYPE_SIZES, or "void", "byte", "char", "address", or one of these:

    - "struct" is plain bytes.
    - "object" accepts bytes, but not an array of numbers.
    - "library_class", such as std::vector, accepts neither bytes nor an array of numbers.
    - "function" accepts only a raw address.
    """

    # This says how the call core treats the type: "pointer", "tensor", "integer", "real", "complex", "stream",
    # "record", "tensor_map" or "unsupported". A result may also be "none", "text" or "status".
    kind: str
    text: str  # This is the type as C++ spells it.
    dtype: str
    size: int
    align: int
    const: bool = False
    rank: int = 0


class Signature(NamedTuple):
    name: str
    result: Type
    types: tuple[Type, ...]
    names: tuple[str | None, ...]  # These come from a scan of the source. A name is None if the scan is not sure of it.

    def __str__(self) -> str:
        parameters = []
        for type, name in zip(self.types, self.names, strict=True):
            parameters.append(f"{type.text} {name}" if name else type.text)
        return f"{self.name}({', '.join(parameters)})"


def vector_element(type: Type) -> str | None:
    """Return the dtype inside the vector if `type` points to vectors of floats, such as float4 or __half2."""
    element_name = re.sub(_AROUND_ELEMENT, "", type.text)
    for dtype, pattern in _FLOAT_VECTORS.items():
        if re.fullmatch(pattern, element_name):
            return dtype
    return None
