"""Preprocesses the torch headers at the top of a source only once. Each build preprocesses just the rest.

A source's *prefix* is its leading `#include <...>` lines, up to the last large torch header. The preprocessor's state
after each large header is cached as a *layer* (see layers.py). Sources that start alike share their first layers.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence

from kilnjit._cpp.tokens import code_of
from kilnjit._toolchains.pruning import layers, module_name
from kilnjit._toolchains.pruning.layers import Layer, Preprocessor, UsesPoisonedMacro
from kilnjit._toolchains.setbacks import ignoring_errors
from kilnjit._toolchains.workspace import Workspace

_LARGE_HEADER = r"torch/(extension|all|torch|types|script|python)\.h|ATen/ATen\.h"
_LEADING_LINE = re.compile(r"\s*#[ \t]*(?:include[ \t]*<([\w/.+-]+)>|line \d+)[ \t\r]*(?=\n)")
# The headers use macros with these prefixes, so their -D flags are never removed from the command.
_HEADERS_OWN_MACRO = r"_|NDEBUG|USE_|AT_|C10_|CUB_|CUDA_|THRUST_|Py|PYBIND11_|TORCH_"


def headers_of(source: bytes) -> list[str]:
    """Return the headers in a source's prefix. The list is empty if no leading #include is a large torch header."""
    code = code_of(source)
    headers = []
    position = 0
    while match := _LEADING_LINE.match(code, position):
        position = match.end()
        if match[1] and match[1] not in headers:
            headers.append(match[1])
    while headers and not re.fullmatch(_LARGE_HEADER, headers[-1]):
        headers.pop()
    return headers


def preprocess(workspace: Workspace, name: str, command: Sequence[str], unit: str) -> list[str]:
    """Preprocess the file `unit`. Return the files that, in order, hold the result. Their names start with `name`.

    `command` is the preprocessor with its flags.
    """
    if workspace.recipe.framework:
        command = [*command, "-dD"]  # Keep #define lines: native/pruner must know which macros the user defines.
    headers = headers_of(workspace.recipe.sources[0].text)
    if headers and workspace.takes_short_route and workspace.recipe.framework:
        with ignoring_errors():  # If the source has an error, the ordinary preprocessor run below reports it.
            if parts := _preprocess_after_prefix(workspace, name, command, unit, headers):
                return parts
    layers.run_preprocessor(workspace, command, unit, f"{name}.whole.ii")
    return [f"{name}.whole.ii"]


def _shareable(command: Sequence[str], macros: Sequence[str]) -> list[str]:
    """Normalise the command, so that more extensions share one cached prefix.

    Remove -fmacro-prefix-map and the -D flags of `macros`. Turn -O1 and -O3 into -O2, which predefines the same macros.
    """
    words = [word for word in command if _defined_by(word) not in macros]
    words = [word for word in words if not word.startswith("-fmacro-prefix-map=")]
    levels = [word for word in words if word.startswith("-O")]
    level = levels[-1] if levels else "-O0"
    if level in ("-O", "-O1", "-O3"):
        level = "-O2"
    return [*(word for word in words if word not in levels), level]


def _preprocess_after_prefix(
    workspace: Workspace, name: str, command: Sequence[str], unit: str, headers: Sequence[str]
) -> list[str] | None:
    """Preprocess, starting from a cached prefix. Return None if that might change the result."""
    stack = _obtain_prefix(workspace, name, command, headers)
    if not stack:
        return None
    rest = f"{name}.rest.ii"
    layers.run_preprocessor(workspace, layers.continuing(workspace, command, stack[-1]), unit, rest)
    text = layers.without_restored_macros(workspace.read(rest))
    if layers.repeats_a_header(workspace, stack[-1], text):
        return None
    workspace.write(rest, text)
    return [*(layer.text for layer in stack), rest]


def _obtain_prefix(workspace: Workspace, name: str, command: Sequence[str], headers: Sequence[str]) -> list[Layer]:
    """Return a prefix's layers. For more cache hits, omit the user's -D flags unless a header uses one of them."""
    own_macros = {macro for macro in map(_defined_by, command) if macro and not re.match(_HEADERS_OWN_MACRO, macro)}
    for left_out in [own_macros, set()] if own_macros else [set()]:
        poisoned = sorted({module_name.MACRO, *left_out})
        shared_command = _shareable(command, poisoned)
        # `#pragma GCC poison` detects any use of these macros by a header, but not a use inside a -D definition.
        # So skip this attempt if a remaining flag mentions one of the macros.
        if set(poisoned).isdisjoint(re.findall(r"\w+", " ".join(shared_command))):
            with contextlib.suppress(UsesPoisonedMacro):
                return _obtain_layers(workspace, name, Preprocessor(shared_command, poisoned), headers)
    return []


def _obtain_layers(workspace: Workspace, name: str, preprocessor: Preprocessor, headers: Sequence[str]) -> list[Layer]:
    """Return a layer for each large header that no earlier layer includes. Stop at the first unusable layer."""
    stack: list[Layer] = []
    pending = []
    for header in headers:
        base = stack[-1] if stack else None
        if base and layers.has_included(workspace, base, header):
            continue
        pending.append(header)
        if re.fullmatch(_LARGE_HEADER, header):
            layer = layers.obtain(workspace, f"{name}.layer{len(stack)}", preprocessor, pending, base)
            if not layer:
                break
            stack.append(layer)
            pending = []
    return stack


def _defined_by(flag: str) -> str | None:
    match = re.match(r"-D(\w+)", flag, re.A)
    return match[1] if match else None
