"""The layouts of CUDA's vector types, such as float3 and dim3. They are fixed, so no compile is needed."""

from __future__ import annotations

import re

from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.layout import Layout
from kilnjit._model.signature import Type
from kilnjit._model.vectors import CUDA_ELEMENTS

_DTYPES = {name: dtype for name, dtype in CUDA_ELEMENTS.items() if name.isalpha()} | {"dim": "uint32"}


def layout_of(type: Type) -> Layout | None:
    """Return a vector type's layout, or None for other types. Go by name, as CUDA code cannot reuse these names."""
    match = re.fullmatch(r"([a-z]+)([1-4])", type.text)
    if not match or match[1] not in _DTYPES or (match[1] == "dim" and match[2] != "3"):
        return None
    dtype = _DTYPES[match[1]]
    size = DTYPE_SIZES[dtype]
    element = Type("real" if dtype.startswith("float") else "integer", dtype, dtype, size, size)
    names = "xyzw"[: int(match[2])]
    fields = [Layout(element, name=name, offset=index * size) for index, name in enumerate(names)]
    return Layout(type, "struct", tuple(fields))
