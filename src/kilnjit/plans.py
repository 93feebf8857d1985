"""Turns a signature into the description from which the call core makes its Plan (native/plan.cpp)."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping

from kilnjit.signature import DTYPE_SIZES, Signature, Type, vector_element

MAX_ALIGN = 128
MAX_STRUCT_BYTES = 1 << 20
_UNTYPED = ("void", "byte", "char", "struct")
# The arrays that a parameter takes, if they are not just those of its own dtype.
_ACCEPTED = {
    **dict.fromkeys(_UNTYPED, ("any",)),
    "address": ("address", "int64", "uint64"),
    "object": ("record", "uint8"),
    "library_class": ("record",),
    "function": (),
}
_NARROWABLE = (*_UNTYPED, "object", "library_class", "uint16")  # By dtypes=.
_FLOATS = tuple(name for name in DTYPE_SIZES if "float" in name)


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


def describe(
    signature: Signature, target: str, callback: Callable[..., object] | None, thunk: int, dtypes: Mapping[str, str]
) -> tuple[object, ...]:
    pairs = list(zip(signature.types, signature.names, strict=True))
    narrowed = [
        type._replace(dtype=dtypes[name]) if name in dtypes and type.dtype in _NARROWABLE else type
        for type, name in ((type, name or "") for type, name in pairs)
    ]
    parameters = tuple(_parameter(new, old, name, target) for new, (old, name) in zip(narrowed, pairs, strict=True))
    result = _parameter(signature.result, signature.result, None, target)
    return signature._replace(types=tuple(narrowed)), target, callback, thunk, result, parameters


def _parameter(type: Type, declared: Type, name: str | None, target: str) -> tuple[object, ...]:
    pointer = type.kind == "pointer"
    size = 8 if type.kind in ("pointer", "text") else 8 + 16 * type.rank if type.kind == "tensor" else type.size
    accepts: tuple[str, ...] = _ACCEPTED.get(type.dtype, (type.dtype,))
    if pointer and declared.dtype == type.dtype == "uint16":
        accepts += ("float16", "bfloat16")
    if type.kind == "record" and type.dtype != "library_class":
        accepts = ("any",)
    # Programs use a vector of floats just to move bytes too, so other floats get a warning and no refusal.
    element = vector_element(type) if type.dtype == "struct" and type.kind != "record" else None
    doubtful = tuple(name for name in _FLOATS if name != element) if element else ()
    takes_stream = pointer and declared.dtype == "void"
    takes_text = pointer and type.dtype == "char" and type.const and target != "kernel"
    return (
        name and sys.intern(name),
        type.kind,
        type.dtype,
        accepts,
        doubtful,
        size,
        type.align,
        type.rank,
        type.size,
        not type.const,
        takes_stream,
        takes_text,
    )
