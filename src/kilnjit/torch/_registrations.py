"""Finds out what a library registers with torch, and whether this process has already registered the same thing.

A duplicate registration aborts the process, because an exception cannot be caught while a library loads. So the binary
is first scanned for signs of a duplicate. If there are any, a trial load in a forked child decides.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable

from kilnjit import _core
from kilnjit._api.binary import Binary
from kilnjit._sandbox.extension.loaded import CUSTOM_CLASS
from kilnjit._system import forks
from kilnjit._system.elf import OBJECT, Elf, ElfSymbol
from kilnjit.errors import LoadError

# Byte strings that show that a binary registers a custom class, a fallback, a legacy-style operator or a c10::Registry
# entry. Registering any of these twice is fatal.
_MARKS = (
    CUSTOM_CLASS,
    b"registerCustomClass",
    b"7Library9_fallback",
    b"17RegisterOperators",
    b"16registerOperator",
    b"RegisterPrivateUse1HooksInterface",
    b"Key already registered",
)
_DEFINES_OPERATORS = (b"7Library4_def", b"aoti_torch_library_def")
_REGISTRAR = r"_Z[LN].*TORCH_LIBRARY\w*_static_init_"
_ABOUT_A_REPEAT = r"(?i)already|duplicate|multiple|twice|only a single|only .*once"
_TRIAL_SECONDS = 10


def registrars(binary: Binary) -> list[ElfSymbol]:
    """Return the static objects of the TORCH_LIBRARY macros, which register operators while the library is loading."""
    symbols = Elf(binary.artifact.binary).symbols if b"_static_init_" in binary.artifact.binary else []
    return [item for item in symbols if item.type == OBJECT and re.match(_REGISTRAR, item.name)]


def namespaces(registrars: list[ElfSymbol]) -> set[str]:
    """Return the namespaces that these registrars define. TORCH_LIBRARY_FRAGMENT and TORCH_LIBRARY_IMPL define none."""
    matches = [re.search(r"TORCH_LIBRARY_static_init_(\w+)$", _core.demangle(item.name)) for item in registrars]
    return {match[1] for match in matches if match}


def operators() -> set[str]:
    return {name.partition(".")[0] for name in sys.modules["torch"]._C._dispatch_get_all_op_names()}


def check_namespace_is_free(name: str, namespace: str) -> None:
    try:
        sys.modules["torch"].library.Library(namespace, "DEF")._destroy()
    except (RuntimeError, ValueError) as error:
        raise LoadError(
            f"the extension {name} has TORCH_LIBRARY({namespace}), but another library has that namespace. "
            "Use TORCH_LIBRARY_FRAGMENT, or another namespace."
        ) from error


def kinds_in(name: str, binary: Binary) -> set[object]:
    """Return tags for what the extension may register permanently. Two builds that share a tag may clash.

    A tag is one of _MARKS, or (name, folder) for a folder of linked libraries, which may have their own registries.
    """
    with_torch = [mark for mark in _MARKS if mark in binary.artifact.binary]
    with_own_libraries = [(name, folder) for folder in binary.recipe.run_paths]
    return {*with_torch, *with_own_libraries}


def defines_operators(binary: Binary) -> bool:
    return any(mark in binary.artifact.binary for mark in _DEFINES_OPERATORS)


def may_define(binary: Binary, operators: Iterable[str]) -> bool:
    """Say whether a binary may define one of these operators, whose names are like "namespace::name"."""
    if not defines_operators(binary):
        return False
    content = binary.artifact.binary
    return any(all(part.encode() in content for part in operator.split("::")) for operator in operators)


def find_repeat(load: Callable[[], object]) -> str:
    """Call `load` in a forked child. If a duplicate registration aborts the child, return the error message.

    Otherwise return "". Any other failure may be due only to the child lacking its parent's threads and GPU.
    """
    for line in forks.last_words(load, _TRIAL_SECONDS).splitlines():
        if re.search(_ABOUT_A_REPEAT, line):
            return line.strip().removeprefix("what():").strip()
    return ""
