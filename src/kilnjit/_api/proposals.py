"""Checks declarations found by kilnjit's token scan, which may be wrong, against what the compiler reports."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from kilnjit._api.prototypes import UNKNOWN_DEFAULT, Prototype
from kilnjit._cpp import templates
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit.errors import ArgumentError

_BUILT_IN_WORD = r"true|false|nullptr|bool|char|short|int|long|signed|unsigned|float|double|u?int\d+_t"
_ADVICE = "Give the function a single declaration, outside any macro, or give its template arguments, as in f[...]."


def check_declaration(prototype: Prototype, entry: EntryPoint) -> None:
    """Raise ArgumentError unless the compiler confirms the scanned template parameters and default values."""
    declared = entry.declared
    # Old prebuilt binaries have no `declared` to compare with. A prototype with `kinds` came from the compiler itself.
    if declared is None or prototype.kinds:
        return
    names = tuple(parameter.name or "" for parameter in prototype.template_parameters)
    if names and names != declared.template_names:
        raise _mismatch(entry, f"the template parameters <{', '.join(names)}>")
    template_defaults = dict(enumerate(declared.template_defaults))
    for position, parameter in enumerate(prototype.template_parameters):
        if _differs(parameter.default, template_defaults.get(position, ""), names):
            raise _mismatch(entry, f"the default {parameter.name} = {parameter.default}")
    defaults = dict(enumerate(declared.defaults))
    for position, text in prototype.defaults.items():
        if _differs(text, defaults.get(position, ""), ()):
            raise _mismatch(entry, f"the default {prototype.parameters[position].name} = {text}")


def check_deduction(prototype: Prototype, entry: EntryPoint, dtypes: Mapping[int, str]) -> None:
    """Raise ArgumentError if an element type that was deduced from an array's dtype has another size once compiled."""
    assert entry.signature is not None
    type_names = {parameter.name for parameter in prototype.template_parameters if parameter.is_type}
    types = dict(enumerate(entry.signature.types))
    for position, dtype in dtypes.items():
        array = templates.array_type(prototype.parameters[position].type)
        if array and array.element in type_names:
            type = types.get(position)
            if type is None or type.dtype == "struct" or type.size != DTYPE_SIZES[dtype]:
                raise _mismatch(entry, f"a parameter of the type {prototype.parameters[position].type}")
    # The remaining checks are possible only if the compiler confirmed a declaration.
    if entry.declared and entry.declared.template_names:
        check_declaration(prototype._replace(defaults={}), entry)


def _differs(proposed: str | None, confirmed: str, names: Collection[str]) -> bool:
    """Say whether two default values differ.

    kilnjit uses the scanned default, `proposed`, only if each of its identifiers is built in, like `true` or `int`, or
    is in `names`. Otherwise a wrong scan does no harm, so the defaults count as equal.
    """
    if proposed is None or proposed == UNKNOWN_DEFAULT:
        return False
    is_plain = all(word in names or re.fullmatch(_BUILT_IN_WORD, word) for word in templates.names_in(proposed))
    return is_plain and proposed.replace(" ", "") != confirmed.replace(" ", "")


def _mismatch(entry: EntryPoint, what: str) -> ArgumentError:
    return ArgumentError(f"the compiler built {entry.signature}, and does not confirm that it has {what}. {_ADVICE}")
