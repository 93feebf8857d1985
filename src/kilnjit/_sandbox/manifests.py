"""Helpers for reading a manifest, which describes a saved call's arguments, memory regions and arrays (views)."""

from __future__ import annotations

import re

from kilnjit._model.formats.capture import Argument, Manifest, NoteKind, View

RESULT = "the result"  # Names what a call returns, as a parameter's name names an argument.
GRADIENT = "the gradient of "
VECTOR_BYTES = 16  # Kernels often take a vectorised path if an address is a multiple of this.


def views_in(manifest: Manifest, region: int) -> list[View]:
    return [view for view in manifest.views if view.region == region]


def arguments_and_fields(manifest: Manifest) -> list[Argument]:
    return [item for argument in manifest.arguments for item in (argument, *argument.fields)]


def has_tensor_map(manifest: Manifest, region: int) -> bool:
    return any(argument.map and argument.region == region for argument in arguments_and_fields(manifest))


def notes_of(manifest: Manifest, wanted: NoteKind) -> list[str]:
    return [text for text, kind in zip(manifest.notes, manifest.note_kinds, strict=True) if kind == wanted]


def base_name(name: str) -> str:
    """Return a name without its template arguments and parameters, such as `ns::f` for `ns::f<4>(int)`."""
    return re.split(r"[<(]", name)[0]
