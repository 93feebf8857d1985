"""Rewrites the module that `load_inline` generates for `functions=`, so that it needs none of pybind11's templates.

include/kilnjit/detail/module.h holds the code that replaces those templates.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from kilnjit._cpp.tokens import code_of
from kilnjit._toolchains.pruning import preprocessor_flags, support
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.workspace import Workspace

_START = b"PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {\n"
_DEFINITION = rb'  m\.def\(("[\w:]+"), torch::wrap_pybind_function\(([\w:]+)\), (".*")\);\n'
# The parameter is called `m`, as in torch's code, so that a user's function named `m` fails in the same way.
_NEW_START = b"""#include <kilnjit/detail/module.h>
extern "C" __attribute__((visibility("hidden"))) void kilnjit_define_functions(void* m) {
"""
_NEW_DEFINITION = rb"  ::kilnjit::module::define(m, \1, \2, \3);\n"
_TYPES = b"#include <kilnjit/detail/module_types.h>\n"
_DECLARATION = r"[\w\s:<>,&]+\([\w\s:<>,&=.+-]*\)\s*"
# A source that only declares functions can do without these headers.
_NEEDLESS_HEADER = r"vector|tuple|string|(torch/(extension|torch|types)|ATen/ATen|cuda|cuda_runtime)\.h"
_NEEDLESS_INCLUDE = rf"(?m)^[ \t]*#include *<({_NEEDLESS_HEADER})>"
_CONVERTER = rb"_ZN7kilnjit6module9ConverterI\w+\0"
_EXTENSION_HEADER = "#include <torch/extension.h>\n"


def rewritten(workspace: Workspace, command: Sequence[str]) -> bytes | None:
    """Return the source's text with the module rewritten, or None if it has no generated module."""
    recipe = workspace.recipe
    # The new module uses precompiled pybind11 casters (see support.py). An -include header could define other casters.
    if any(word.startswith(preprocessor_flags.FORCED_INCLUDES) for word in command):
        return None
    includes, text = recipe.split_implicit_includes(recipe.sources[0])
    users_text, start, definitions = text.rpartition(_START)
    if includes != _EXTENSION_HEADER or not start or not re.fullmatch(rb"(%s)+\}" % _DEFINITION, definitions):
        return None
    return users_text + _NEW_START + re.sub(_DEFINITION, _NEW_DEFINITION, definitions)


def without_headers(workspace: Workspace, command: Sequence[str]) -> bytes | None:
    """If the user's text only declares functions, return a source that needs no torch headers. Otherwise None."""
    text = rewritten(workspace, command)
    has_own_folder = any(folder in workspace.recipe.links for folder in preprocessor_flags.searched_folders(command))
    if text is None or workspace.settings.keeps_all_bodies or has_own_folder:
        return None
    users_text, start, definitions = text.rpartition(_NEW_START)
    code = re.sub(_NEEDLESS_INCLUDE, "", code_of(users_text))
    statements = [statement for statement in code.split(";") if statement.strip()]
    # Each signature must mention Tensor. Any other declaration might clash with a C function in the omitted headers.
    if not all(re.fullmatch(_DECLARATION, statement) and "Tensor" in statement for statement in statements):
        return None
    return _TYPES + re.sub(_NEEDLESS_INCLUDE.encode(), b"", users_text) + start + definitions


def suits(workspace: Workspace, unit: Unit) -> bool:
    """Say whether this source is sure to use the same pybind11 casters as the precompiled object from support.py."""
    if unit.module_name or support.PYBIND11 not in unit.usable_support:
        return False
    later_text = b"".join(map(workspace.read, unit.parts[1:]))
    return len(unit.parts) > 1 and b"type_caster" not in later_text and b"handle_type_name" not in later_text


def has_converters(support_object: bytes, users_object: bytes) -> bool:
    """Say whether the support object has a converter for each type in the module's functions."""
    return all(symbol in support_object for symbol in set(re.findall(_CONVERTER, users_object)))
