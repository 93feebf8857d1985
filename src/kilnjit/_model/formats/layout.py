"""Reads a C++ type's Layout from cached or bundled JSON. Every process does so for each struct type passed to C++."""

from __future__ import annotations

from typing import Any

from kilnjit._model.formats.report import type_from_json
from kilnjit._model.layout import Layout


def layout_from_json(data: dict[str, Any]) -> Layout:
    """Only kilnjit writes this data, and it is stored under a checksum, so the fields' types are not checked."""
    layout = Layout(**{name: data[name] for name in Layout._fields if name in data})
    return layout._replace(
        type=type_from_json(data["type"]),
        members=tuple(map(layout_from_json, data.get("members", ()))),
        enumerators=tuple((name, value) for name, value in layout.enumerators),
        virtual_functions=tuple(layout.virtual_functions),
        addresses=tuple(layout.addresses),
    )
