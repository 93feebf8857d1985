"""Reads a kernel's parameter names from debug information, when a macro hides the declaration from the source scan.

Only NVRTC needs this, because it cannot output preprocessed text. With other compilers, kilnjit scans that text.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kilnjit._cpp import dwarf, glue
from kilnjit._cpp.glue import Binding
from kilnjit._model.artifact import EntryPoint
from kilnjit._toolchains.setbacks import ignoring_errors
from kilnjit._toolchains.workspace import Workspace


def added_to(
    entries: Sequence[EntryPoint], workspace: Workspace, compile: Callable[[str, str], bytes]
) -> list[EntryPoint]:
    unnamed = [entry for entry in entries if _lacks_names(entry)]
    # Skip templates that may come from a header library. Their debug build is slow, as it has no precompiled header.
    is_library_variant = any("<" in entry.name for entry in unnamed) and bool(workspace.user_code().headers)
    if not unnamed or is_library_variant:
        return list(entries)
    (source,) = workspace.recipe.sources
    requests = [Binding(f"::{entry.name}", entry.overload) for entry in unnamed]
    head = glue.head(source, workspace.spell(source.path), requests, kernels=True)
    names = {}
    with ignoring_errors():  # Some kernels compile only when they are optimised.
        names = dwarf.parameter_names(compile(head, glue.bindings(source, requests)))
    return [_with_names(entry, names.get(entry.symbol, ())) if entry in unnamed else entry for entry in entries]


def _lacks_names(entry: EntryPoint) -> bool:
    names = entry.signature.names if entry.signature and not entry.problem else ()
    return bool(names) and not any(names)


def _with_names(entry: EntryPoint, names: tuple[str | None, ...]) -> EntryPoint:
    assert entry.signature is not None
    given = [name for name in names if name]
    # Give up if names repeat, as they do for the elements of a parameter pack.
    if len(names) != len(entry.signature.types) or len(set(given)) < len(given):
        return entry
    return entry._replace(signature=entry.signature._replace(names=names))
