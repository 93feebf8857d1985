"""Guesses a function's parameter names from its C++ source, for messages. pybind11 often has only "arg0"."""

from __future__ import annotations

import functools
import re

from kilnjit._cpp import scan
from kilnjit._sandbox.extension.loaded import LoadedExtension

# Matches what follows the name in `m.def("name", &function)`, with or without torch's wrapper.
_BOUND_FUNCTION = rb'"\s*,\s*(?:torch::wrap_pybind_function\w*\s*\(\s*)?&?\s*([\w:]+)'


@functools.lru_cache(maxsize=256)
def parameters_of(extension: LoadedExtension, path: str, count: int) -> list[str] | None:
    """Return the parameters' names, if every C++ function that may be behind `path` has the same ones."""
    texts = [source.text for source in extension.recipe.sources] if extension.recipe else []
    name = path.rpartition(".")[2]
    bindings = [re.findall(rb'def\s*\(\s*"' + re.escape(name.encode()) + _BOUND_FUNCTION, text) for text in texts]
    cpp_names = {found.decode().rpartition("::")[2] for in_text in bindings for found in in_text}
    if extension.factory:
        cpp_names = {name}
    declarations = [item for text in texts for item in scan.declarations(text) if item.space == "host"]
    declarations = [item for item in declarations if item.name.rpartition("::")[2] in cpp_names]
    declarations = [item for item in declarations if item.defined] or declarations
    spellings = {tuple(parameter.name or "" for parameter in item.parameters) for item in declarations}
    spellings = {names for names in spellings if len(names) == count and all(names)}
    return list(spellings.pop()) if len(spellings) == 1 else None
