"""Describes a function's parameters and result, as the compiler reported them."""

import re
from typing import NamedTuple

ADDRESS_SIZE = 8
_STREAM_TYPES = ("cudaStream_t", "CUstream", "CUstream_st*", "aclrtStream")


def is_stream(type: str, name: str | None, kind: str = "") -> bool:
    """Say whether a parameter is a stream. Ascend code and some CUDA code use void*, so the name is checked too.

    `type` is the C++ spelling. `kind` is the Type.kind reported by the compiler, or "" if not known yet.
    """
    type = type.removeprefix("const ").removesuffix("&")
    if kind == "stream" or type in _STREAM_TYPES:
        return True
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name or "")  # "upstream" is one word, and "hStream" is two.
    return type == "void*" and "stream" in map(str.lower, words)


class Type(NamedTuple):
    """The C++ type of a parameter or a result.

    `dtype` and `size` describe the value itself or, for a pointer or a tensor, its elements. The dtype of elements is
    a name from DTYPE_SIZES, or "void", "byte", "char", "address", or one of these:

    - "struct" is a plain struct, which can be passed as bytes.
    - "object" can also be passed as bytes. Unlike a "struct", it cannot be passed as an array of numbers.
    - "library_class" is a class like std::vector, which cannot be passed as bytes or as an array of numbers.
    - "function" is the pointee of a function pointer, which cannot be passed as an array.
    """

    # How kilnjit's C++ core passes the type: "pointer", "tensor", "integer", "real", "complex", "stream",
    # "record", "tensor_map", "span", "encoded" or "unsupported". A result may also be "none", "text" or "status".
    # An "encoded" type is a container, whose dtype is "string", "vector", "optional" or "tuple".
    kind: str
    text: str  # As C++ spells it.
    dtype: str
    size: int
    align: int
    const: bool = False
    rank: int = 0
    elements: tuple["Type", ...] = ()  # The element types of a container.
    is_reference: bool = False  # True for a "pointer" that C++ declares as a reference.
    extent: int = 0  # A "pointer" that is declared as an array, as in `float x[8]`, needs this many elements.
    map_use: str = ""  # For a "tensor_map": whether the kernel "stores" or "loads" through it. "" if unknown.

    def is_stream(self, name: str | None) -> bool:
        is_void_pointer = self.kind == "pointer" and self.dtype == "void"
        return is_stream("void*" if is_void_pointer else self.text, name, self.kind)

    @property
    def packed_size(self) -> int:
        """Return the number of bytes that the C++ core packs for a value of this type."""
        if self.kind in ("pointer", "text"):
            return ADDRESS_SIZE
        if self.kind in ("span", "encoded"):  # Packed as an address and a size.
            return 2 * ADDRESS_SIZE
        if self.kind == "tensor":  # The address is followed by the shape and the strides, as 64-bit integers.
            return ADDRESS_SIZE + 2 * 8 * self.rank
        return self.size


class Default(NamedTuple):
    position: int  # The index, from 0, of the parameter that has this default argument.
    text: str  # The expression, as written in the source.
    packed: bytes = b""  # For a kernel: the value's bytes.
    symbol: str = ""  # For a host function: a symbol that points to a generated function, which evaluates `text`.


class Field(NamedTuple):
    """A field, at any depth, of a struct argument."""

    label: str  # Such as "params.shape[2]".
    type: Type
    owner: int  # The position of the argument.
    offset: int  # In bytes, from the start of the argument's struct.


class Signature(NamedTuple):
    name: str
    result: Type
    types: tuple[Type, ...]
    names: tuple[str | None, ...]  # Names come from a source scan, and are None unless the compiler confirms them.
    defaults: tuple[Default, ...] = ()
    # Filled in by _call/fields.py, for each struct argument that can be passed as a dict or a tuple.
    fields: tuple[Field, ...] = ()
    struct_sizes: tuple[tuple[int, int], ...] = ()  # Pairs of the argument's position and the struct's size.

    def label(self, index: int) -> str:
        """Return the parameter's name, or "argN" if unknown. Saved calls (captures) and `Field.label` use this name."""
        return self.names[index] or f"arg{index}"

    def __str__(self) -> str:
        parameters = []
        for type, name in zip(self.types, self.names, strict=True):
            parameters.append(f"{type.text} {name}" if name else type.text)
        return f"{self.name}({', '.join(parameters)})"
