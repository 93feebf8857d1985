"""The schema of a Report (what a build found out about its binary), as stored in local or remote caches and bundles.

Every cache hit reads a report, so fields are converted by hand instead of through the slower `validation.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from kilnjit._model.artifact import Declared, EntryPoint, Report, Variable, VariableUse
from kilnjit._model.formats.json_data import field
from kilnjit._model.signature import Default, Signature, Type

JsonObject = dict[str, Any]

# For Type, Default and Variable: the name and type of each field that needs no conversion.
_TYPE = {"kind": str, "text": str, "dtype": str, "size": int, "align": int, "const": bool, "rank": int}
_DEFAULT = {"position": int, "text": str, "symbol": str}
_VARIABLE = {"name": str, "symbol": str, "is_state": bool}


def to_json(report: Report) -> JsonObject:
    return {
        "entries": [_entry_to_json(entry) for entry in report.entries],
        "variables": [_write(variable, _VARIABLE) for variable in report.variables],
        "kernels": report.kernels,
        "command": list(report.command),
        "log": report.log,
        "routes": [{"source": name, "why_full_build": reason} for name, reason in report.routes],
        "variable_uses": None if report.variable_uses is None else [use._asdict() for use in report.variable_uses],
    }


def from_json(data: JsonObject) -> Report:
    """Load a report. Damaged data raises a ValueError, a TypeError or a KeyError."""
    uses = data.get("variable_uses")
    return Report(
        entries=tuple(map(_entry_from_json, data["entries"])),
        variables=tuple(Variable(**_read(variable, _VARIABLE)) for variable in data["variables"]),
        kernels=data["kernels"],
        command=tuple(data["command"]),
        log=data["log"],
        routes=tuple((route["source"], route["why_full_build"]) for route in data.get("routes", ())),
        variable_uses=None if uses is None else tuple(VariableUse(**use) for use in uses),
    )


def _type_to_json(type: Type) -> JsonObject:
    data = _write(type, _TYPE)
    if type.elements:
        data["elements"] = [_type_to_json(element) for element in type.elements]
    if type.is_reference:
        data["is_reference"] = True
    if type.extent:
        data["extent"] = type.extent
    if type.map_use:
        data["map_use"] = type.map_use
    return data


def type_from_json(data: JsonObject) -> Type:
    return Type(
        **_read(data, _TYPE),
        elements=tuple(map(type_from_json, data.get("elements", ()))),
        is_reference=bool(data.get("is_reference")),
        extent=field(data, "extent", int, 0),
        map_use=str(data.get("map_use", "")),
    )


def _entry_to_json(entry: EntryPoint) -> JsonObject:
    return {
        **_write(entry, ("name", "overload", "symbol", "problem", "tag")),
        "signature": _signature_to_json(entry.signature) if entry.signature else None,
        "declared": entry.declared._asdict() if entry.declared else None,
    }


def _entry_from_json(data: JsonObject) -> EntryPoint:
    return EntryPoint(
        name=field(data, "name", str),
        overload=_optional_text(data, "overload"),
        symbol=field(data, "symbol", str),
        problem=field(data, "problem", str),
        signature=_signature_from_json(data["signature"]) if data["signature"] else None,
        tag=str(data.get("tag", data["symbol"])),
        declared=_declared_from_json(data["declared"]) if data.get("declared") else None,
    )


def _declared_from_json(data: JsonObject) -> Declared:
    return Declared(**{name: tuple(field(data, name, list)) for name in Declared._fields})


def _signature_to_json(signature: Signature) -> JsonObject:
    parameters = zip(signature.names, signature.types, strict=True)
    return {
        "name": signature.name,
        "result": _type_to_json(signature.result),
        "parameters": [{"name": name, "type": _type_to_json(type)} for name, type in parameters],
        "defaults": [_default_to_json(default) for default in signature.defaults],
    }


def _signature_from_json(data: JsonObject) -> Signature:
    return Signature(
        name=field(data, "name", str),
        result=type_from_json(data["result"]),
        types=tuple(type_from_json(parameter["type"]) for parameter in data["parameters"]),
        names=tuple(_optional_text(parameter, "name") for parameter in data["parameters"]),
        defaults=tuple(map(_default_from_json, data.get("defaults", ()))),
    )


def _default_to_json(default: Default) -> JsonObject:
    return {**_write(default, _DEFAULT), "packed": default.packed.hex()}


def _default_from_json(data: JsonObject) -> Default:
    packed = bytes.fromhex(field(data, "packed", str))
    return Default(**_read(data, _DEFAULT), packed=packed)


def _write(value: object, fields: Iterable[str]) -> JsonObject:
    return {name: getattr(value, name) for name in fields}


def _read(data: JsonObject, fields: Mapping[str, type]) -> JsonObject:
    return {name: field(data, name, expected) for name, expected in fields.items()}


def _optional_text(data: JsonObject, name: str) -> str | None:
    return None if data[name] is None else field(data, name, str)
