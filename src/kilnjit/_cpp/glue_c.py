"""Generates the glue (wrapper code) for C functions. The glue's macros are in include/kilnjit/detail/bind_c.h.

C cannot extract the parameter types from a function's type. So the glue spells out the types that kilnjit found by
scanning the source, and the compiler confirms them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from kilnjit._cpp.declaration import Declaration, DeclaredParameter
from kilnjit._cpp.glue_text import literal, optional_part
from kilnjit._cpp.tokens import identifiers

_FIRST_BOUND = r"^([^\[(]*)\[([^\]]*)\]"  # In "float[n][4]", this captures "float" and "n".
_BOUND_QUALIFIERS = r"\b(static|const|volatile|restrict|__restrict|__restrict__)\b|^\s*\*\s*$"
# Matches "(*)[4]" in "float(*)[4]", and "[][4]" in "float[][4]".
_POINTER_TO_ARRAYS = r"(\(\*[\w ]*\)|\[\])(\[[^\]]*\])+$"
# Captures "float" and "n" in "float(*)[n]" and in "float[][n]".
_POINTER_TO_ROWS = r"([^\[(]*)(?:\(\*[\w ]*\)|\[\])\[([^\]]*)\]"
# Matches a built-in type or a pointer to one. `bind` describes these fully, so `measurements` skips them.
_BUILT_IN = r"(?:(?:const|volatile|void|_Bool|char|short|int|long|signed|unsigned|float|double)\b ?)+(?:\*[\w ]*|\[\])?"


def bind(tag: str, name: str, declaration: Declaration | None) -> list[str]:
    parameters = declaration.parameters if declaration else ()
    aliases = []
    typedefs = []
    flat_typedefs = []
    arguments = []
    records = []
    for index, parameter in enumerate(parameters):
        alias = f"kilnjit_{tag}_{index}"
        written = _written(parameter, parameters)
        # A pointer to arrays is checked as a pointer to their elements.
        flat = re.sub(_POINTER_TO_ARRAYS, "*", written)
        aliases.append(alias)
        typedefs.append(f"typedef KILNJIT_DECAY({written}) {alias};")
        flat_typedefs.append(f"typedef KILNJIT_DECAY({flat}) {alias}_flat;")
        arguments.append(f"*({alias}*)kj_args[{index}]")
        # The "=" tells type_table.py that the text is a complete C type, spelled as in the source.
        records.append(f"KILNJIT_RECORD({alias}_flat, 0, {literal('=' + written)})")
    result = literal("=" + (declaration.result if declaration else ""))
    type_list = ", ".join(aliases) or "void"
    return [
        *typedefs,
        *flat_typedefs,
        # If the compiler has a built-in with this name, a direct call would use the built-in. Call through a pointer.
        f"#if KILNJIT_HAS_BUILTIN(__builtin_{name})",
        f"static __typeof__({name})* volatile kilnjit_callee_{tag} = {name};",
        "#else",
        f"#define kilnjit_callee_{tag} {name}",
        "#endif",
        f"KILNJIT_BIND({tag}, {name}, {result}, ({type_list}), ({', '.join(arguments)}), {', '.join(records)})",
    ]


def _written(parameter: DeclaredParameter, all_parameters: Sequence[DeclaredParameter]) -> str:
    """Return a parameter's type as it can be written outside the parameter list."""
    type = _without_first_bound(parameter.type)
    # Only 2-D variable-length arrays are supported. A function that takes `float x[a][b][c]` cannot be called.
    rows = re.fullmatch(_POINTER_TO_ROWS, type)
    if rows and identifiers(rows[2]) & {other.name for other in all_parameters}:
        return f"{rows[1]}(*)[]"  # This type is compatible with rows of any length.
    return type


def _without_first_bound(type: str) -> str:
    """Drop an array parameter's first bound. The bound is not part of the type, and may name another parameter."""
    return re.sub(_FIRST_BOUND, r"\1[]", type)


def measurements(tag: str, declaration: Declaration | None, failed: Collection[str]) -> list[str]:
    """Return glue that describes each pointee type. Omit the `failed` parts: an incomplete type does not compile."""
    lines = []
    parameters = declaration.parameters if declaration else ()
    for index, parameter in enumerate(parameters):
        part = f"{tag}_target{index}"
        written = _written(parameter, parameters)
        if part not in failed and not re.fullmatch(_BUILT_IN, written) and not written.endswith("(*)[]"):
            measure = f"KILNJIT_MEASURE({tag}_{index}, kilnjit_{tag}_{index}, {literal('=' + written)})"
            lines += [optional_part(part), measure]
    return lines


def test(tag: str, function_tag: str, name: str, parameters: Sequence[DeclaredParameter]) -> list[str]:
    """Return the glue that tests whether a scanned declaration matches the function. See `confirmation.py`."""
    lines = []
    types = []
    sizes = []
    for index, parameter in enumerate(parameters):
        if not parameter.type:
            types.append(f"kilnjit_{function_tag}_{index}")
            sizes.append("0")
            continue
        alias = f"kilnjit_written_{tag}_{index}"
        lines.append(f"typedef __typeof__({_without_first_bound(parameter.type)}) {alias};")
        types.append(alias)
        first_bound = re.match(_FIRST_BOUND, parameter.type)
        if not first_bound:
            lines.append(f"KILNJIT_SIZE_IF_ARRAY({alias})")
            sizes.append(f"{alias}_size")
        elif count := re.sub(_BOUND_QUALIFIERS, "", first_bound[2]).strip():
            sizes.append(f"KILNJIT_SIZE_WITH_BOUND({alias}, {count})")
        else:
            sizes.append("0")
    return [*lines, f"KILNJIT_TEST({tag}, {function_tag}, {name}, ({', '.join(types)}), {', '.join(sizes)})"]
