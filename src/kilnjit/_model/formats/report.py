"""The schema of a Report, as cache entries, remote entries and bundles hold it.

Every cache hit reads one, so the fields are spelled out here instead of going through the slower `validation.py`.
"""

from __future__ import annotations

from typing import Any

from kilnjit._model.artifact import Declared, EntryPoint, Report, Variable, VariableUse
from kilnjit._model.formats.json_data import field
from kilnjit._model.signature import Default, Signature, Type

JsonObject = dict[str, Any]


def to_json(report: Report) -> JsonObject:
    return {
        "entries": [_entry_to_json(entry) for entry in report.entries],
        "variables": [_variable_to_json(variable) for variable in report.variables],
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
        variables=tuple(map(_variable_from_json, data["variables"])),
        kernels=data["kernels"],
        command=tuple(data["command"]),
        log=data["log"],
        routes=tuple((route["source"], route["why_full_build"]) for route in data.get("routes", ())),
        variable_uses=None if uses is None else tuple(VariableUse(**use) for use in uses),
    )


def type_to_json(type: Type) -> JsonObject:
    data = {
        "kind": type.kind,
        "text": type.text,
        "dtype": type.dtype,
        "size": type.size,
        "align": type.align,
        "const": type.const,
        "rank": type.rank,
    }
    if type.elements:
        data["elements"] = [type_to_json(element) for element in type.elements]
    if type.is_reference:
        data["is_reference"] = True
    if type.extent:
        data["extent"] = type.extent
    if type.map_use:
        data["map_use"] = type.map_use
    return data


def type_from_json(data: JsonObject) -> Type:
    return Type(
        kind=field(data, "kind", str),
        text=field(data, "text", str),
        dtype=field(data, "dtype", str),
        size=field(data, "size", int),
        align=field(data, "align", int),
        const=field(data, "const", bool),
        rank=field(data, "rank", int),
        elements=tuple(map(type_from_json, data.get("elements", ()))),
        is_reference=bool(data.get("is_reference")),
        extent=field(data, "extent", int, 0),
        map_use=str(data.get("map_use", "")),
    )


def _entry_to_json(entry: EntryPoint) -> JsonObject:
    return {
        "name": entry.name,
        "overload": entry.overload,
        "symbol": entry.symbol,
        "signature": _signature_to_json(entry.signature) if entry.signature else None,
        "problem": entry.problem,
        "tag": entry.tag,
        "declared": entry.declared._asdict() if entry.declared else None,
    }


def _entry_from_json(data: JsonObject) -> EntryPoint:
    return EntryPoint(
        name=field(data, "name", str),
        overload=_optional_text(data, "overload"),
        symbol=field(data, "symbol", str),
        signature=_signature_from_json(data["signature"]) if data["signature"] else None,
        problem=field(data, "problem", str),
        tag=str(data.get("tag", data["symbol"])),
        declared=_declared_from_json(data["declared"]) if data.get("declared") else None,
    )


def _declared_from_json(data: JsonObject) -> Declared:
    return Declared(
        template_names=tuple(field(data, "template_names", list)),
        template_defaults=tuple(field(data, "template_defaults", list)),
        defaults=tuple(field(data, "defaults", list)),
    )


def _signature_to_json(signature: Signature) -> JsonObject:
    parameters = zip(signature.names, signature.types, strict=True)
    return {
        "name": signature.name,
        "result": type_to_json(signature.result),
        "parameters": [{"name": name, "type": type_to_json(type)} for name, type in parameters],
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
    return {
        "position": default.position,
        "text": default.text,
        "packed": default.packed.hex(),
        "symbol": default.symbol,
    }


def _default_from_json(data: JsonObject) -> Default:
    return Default(
        position=field(data, "position", int),
        text=field(data, "text", str),
        packed=bytes.fromhex(field(data, "packed", str)),
        symbol=field(data, "symbol", str),
    )


def _variable_to_json(variable: Variable) -> JsonObject:
    return {"name": variable.name, "symbol": variable.symbol, "is_state": variable.is_state}


def _variable_from_json(data: JsonObject) -> Variable:
    return Variable(
        name=field(data, "name", str),
        symbol=field(data, "symbol", str),
        is_state=field(data, "is_state", bool),
    )


def _optional_text(data: JsonObject, name: str) -> str | None:
    return None if data[name] is None else field(data, name, str)
