"""A function's parameters as the compiler reported them, and what each takes from Python."""

import re
from typing import NamedTuple

_FLOAT_VECTORS = {
    "float16": r"__half2(_raw)?",
    "bfloat16": r"__nv_bfloat162(_raw)?",
    "float32": r"float[1-4]|.*__vector.*\) float|__m(128|256|512)",
    "float64": r"double[1-4](_16a|_32a)?|.*__vector.*\) double|__m(128|256|512)d",
    "float8_e4m3fn": r"__nv_fp8x[24]_e4m3",
    "float8_e5m2": r"__nv_fp8x[24]_e5m2",
}


class Type(NamedTuple):
    """A `struct` is plain bytes. An `object` takes no array of numbers, a `library_class` no bytes either, and a
    `function` only a raw address."""

    # How the call core treats it: pointer, tensor, integer, real, complex, stream, record, tensor_map; for a
    # result also none, text and status. Or "unsupported".
    kind: str
    text: str  # As C++ spells it.
    dtype: str  # Of the value or the elements. For elements also void, byte, char, address and the four above.
    size: int  # Likewise.
    align: int
    const: bool = False
    rank: int = 0


class Signature(NamedTuple):
    name: str
    result: Type
    types: tuple[Type, ...]
    names: tuple[str | None, ...]  # From a scan of the source, where that leaves no doubt.

    def __str__(self) -> str:
        pairs = zip(self.types, self.names, strict=True)
        return f"{self.name}({', '.join(f'{type.text} {name}' if name else type.text for type, name in pairs)})"


def vector_element(type: Type) -> str | None:
    """The dtype of the elements, if it points to a vector of floats such as float4 or __half2."""
    name = re.sub(r"^(kilnjit::Tensor<)?(const )?|(\*|, \d+>)$", "", type.text)
    return next((dtype for dtype, pattern in _FLOAT_VECTORS.items() if re.fullmatch(pattern, name)), None)
