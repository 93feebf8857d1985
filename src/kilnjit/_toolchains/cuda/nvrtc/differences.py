"""Detects code that behaves differently under NVRTC and nvcc, so that compiler="auto" can switch to nvcc.

Most differences make NVRTC fail, and nvcc then takes over. Differences that depend on C++ types are fixed, or turned
into errors, by the headers in stdlib/. This module searches the source text for the rest, and picks nvcc when in doubt.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

from kilnjit._cpp import include_scan, tokens
from kilnjit._cpp.tokens import identifiers
from kilnjit._system import file_state, graphs
from kilnjit._toolchains.cuda.nvrtc import agreed_names, options, trusted
from kilnjit._toolchains.workspace import Workspace

_RESERVED_NAME = re.compile(r"_[_A-Z]")
_NVRTCS_OWN_MACRO = "__CUDACC_RTC"
# Macros that the host's C library defines under nvcc, but NVRTC lacks. Hard-coded, since nvcc may not be installed.
_NVCCS_OWN_MACROS = re.compile(r"BYTE_ORDER|(BIG|LITTLE)_ENDIAN|M_[A-Z_0-9]+[a-z]\w*")
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "elifdef", "elifndef")
_DEFINED_TEST = re.compile(r"\bdefined[\s(]+\w+")

# NVRTC ignores these attributes and pragmas, with a warning at most. It honours __attribute__((packed)), though.
_IGNORED_BY_NVRTC = re.compile(
    r"\b_*(vector_size|scalar_storage_order|ms_struct|push_macro|no_unique_address)_*\b"
    r"|\bgnu_*\s*::?\s*_*(packed|aligned|mode|cleanup)"
    r"|__attribute__[^;{]*\b_*(cleanup)_*\s*\("
)
# NVRTC also ignores an attribute that follows a type's closing brace, as in `struct S {...} __attribute__((packed));`.
# This captures the first word after a closing brace, and the rest of its statement.
_AFTER_BRACE = re.compile(r"\}(?=(?:\s|#.*)*+(\w+)([^;{}]*))")
_ALIGNING_MACROS = frozenset({"__align__", "__builtin_align__", "CUTE_ALIGNAS"})
_ATTRIBUTE_WORDS = _ALIGNING_MACROS | {"__attribute__", "__attribute"}
_LAYOUT_WORDS = _ALIGNING_MACROS | {"aligned", "__aligned__", "packed", "__packed__", "mode", "__mode__"}
# Given `#define F(x, ...) g(x, ##__VA_ARGS__)`, both compilers drop the comma for `F(1)`, but only NVRTC for `F(1,)`.
_PASTED_COMMA = re.compile(r",\s*##")
# `, ##` is harmless in a printf call: a comma that nvcc kept would be a syntax error, not a silent difference.
_PASTED_COMMA_IN_PRINTF = re.compile(r"\bprintf\s*\([^()\n]*,\s*##")
# Both compilers define these names, but with different values.
_OTHER_VALUES = frozenset({"signaling_NaN", "traps", "max_align_t", "__CUDACC_VER_BUILD__"})
_UNDERLYING_TYPE = frozenset({"underlying_type", "underlying_type_t", "__underlying_type"})
_WIDE_INTEGERS = frozenset({"__int128", "__int128_t", "__uint128_t"})
# Name -> header in stdlib/ that makes the name match nvcc. Without that header, the source may get libcu++'s version.
_GUARDED_BY_HEADER = {
    "numeric_limits": "limits",
    "array": "array",
    **dict.fromkeys(("copysign", "isfinite", "isinf", "isnan", "signbit"), "cmath"),
}
# Captures each name in `std`, but not those in `cuda::std`.
_STD = re.compile(r"(?<!cuda::)\bstd\s*::\s*(\w+)")
_STD_AS_NAMESPACE = re.compile(r"\bnamespace\s+(\w+\s*=\s*)?(::)?std\b|#\s*define\s+\w+\s+(::)?std\b(?!::)")
# With libcu++, a class derived from optional may put members in optional's padding, unlike under nvcc.
_OPTIONAL_AS_BASE = re.compile(r"(?:\b(?:public|protected|private)|(?<!:):)\s*std::optional\b")
# An enum without an explicit underlying type is signed under NVRTC, and unsigned under nvcc.
_UNTYPED_ENUM = re.compile(r"\benum\b\s*(?!class\b|struct\b)\w*\s*\{")

# These global functions return int under NVRTC, and bool under nvcc. The std:: versions do not differ.
_CLASSIFIER = re.compile(r"(?<![\w.])(?<!->)(?<!\w::)(isnan|isinf|isfinite|signbit)\b")
# Contexts in which it makes no difference whether a call returns int or bool.
_CONVERTS_WHAT_FOLLOWS = re.compile(
    r"(?:[!*+|&^]|[=!]="  # an operator
    r"|\b(?:if|while|assert)\s*\("  # a condition
    r"|(?:\]|\*\w+|\b(?:bool|int) \w+)\s*=)\s*\Z"  # an assignment to an element, or to an explicitly typed variable
)
_CONVERTS_WHAT_PRECEDES = re.compile(r"\s*(?:[?*+|&^]|[=!]=)")
_DEDUCED_RETURN_TYPE = re.compile(r"\bauto\b|\]\s*(?:[({]|__\w+__)")  # Matches a lambda too.
_CONTEXT_LENGTH = 80


class NvrtcDifference(NamedTuple):
    text: str  # A clause, such as "it uses std::tuple, which may differ under NVRTC".
    # True if NVRTC's build is an acceptable fallback should nvcc fail. That holds if only the standard library differs,
    # but not if NVRTC takes a different #if branch or ignores an attribute.
    is_valid_alone: bool = False


class _FileFacts(NamedTuple):
    names: set[str]
    tested: set[str]  # The names in the file's #if lines.
    expanded: set[str]  # The subset of `tested` that is evaluated, and not just checked with `defined`.
    macros: dict[str, set[str]]  # Maps each macro that the file defines to the names in its expansion.
    ignored: str  # An attribute or a pragma that NVRTC ignores.
    std_names: set[str]
    library_use: str  # A use of the standard library that may differ.
    has_untyped_enum: bool
    pastes_comma: bool
    after_braces: set[tuple[str, str]]  # What _AFTER_BRACE captures.


def find(
    workspace: Workspace, flags: Iterable[str], nvcc_macros: Callable[[], Set[str]] | None
) -> NvrtcDifference | None:
    """Return a reason why nvcc might compile this source differently, or None. Call it after NVRTC has run.

    `nvcc_macros` returns nvcc's predefined macros. Pass None if nvcc is not installed.
    """
    defines = {}
    for flag in flags:
        if flag.startswith("-D"):
            name, _, value = flag.removeprefix("-D").partition("=")
            defines[name] = value
    recipe = workspace.recipe
    files = [_read_header(path) for path in trusted.other_headers(workspace)]
    files += [_read(source.text) for source in recipe.sources]
    files += [_read(os.fsencode(text)) for text in (*defines.values(), *(recipe.entries or ()))]

    macros = _all_macros(files, defines)
    tested = _tested_names(files, macros) - {"defined", "__VA_ARGS__", *defines}
    nvrtcs_own = {name for name in tested if name.startswith(_NVRTCS_OWN_MACRO)}
    if macro := _differing_macro(tested - nvrtcs_own, files, nvcc_macros):
        return NvrtcDifference(f"it tests {macro}, which NVRTC and nvcc may define differently")
    if ignored := next((file.ignored for file in files if file.ignored), ""):
        return NvrtcDifference(f"it uses {ignored}, which NVRTC ignores")
    if _has_layout_after_brace(files, macros):
        return NvrtcDifference("it has an attribute after a type's closing brace, which NVRTC ignores")
    if any(file.pastes_comma for file in files):
        return NvrtcDifference("it has a macro with `, ##`, which NVRTC may expand differently")
    if use := _library_use(files, workspace):
        return NvrtcDifference(f"it uses {use}, which may differ under NVRTC", is_valid_alone=True)
    if nvrtcs_own and nvcc_macros:  # If nvcc is not installed, the source's #if branch for NVRTC is the right one.
        return NvrtcDifference(f"it tests {min(nvrtcs_own)}", is_valid_alone=True)
    return None


def _differing_macro(tested: set[str], files: list[_FileFacts], nvcc_macros: Callable[[], Set[str]] | None) -> str:
    doubtful = {name for name in tested if not agreed_names.MACROS.fullmatch(name)}
    for name in sorted(doubtful):
        is_compilers = _RESERVED_NAME.match(name) and not agreed_names.NOT_NVRTCS.fullmatch(name)
        if _NVCCS_OWN_MACROS.fullmatch(name) or (is_compilers and not _is_users_macro(name, files)):
            return name
    if doubtful and nvcc_macros:  # `nvcc_macros()` may run nvcc, so call it only if a name is in doubt.
        return min(doubtful & set(nvcc_macros()), default="")
    return ""


def _is_users_macro(name: str, files: list[_FileFacts]) -> bool:
    """Say whether a reserved name is just an include guard in the user's files, such as _KERNELS_H_."""
    return bool(re.search(r"_(H|HPP|CUH|INCLUDED)_*$", name)) and any(name in file.macros for file in files)


def _library_use(files: list[_FileFacts], workspace: Workspace) -> str:
    for name in sorted({name for file in files for name in file.std_names}):
        if not agreed_names.is_in_std(name):
            return f"std::{name}"
        header = _GUARDED_BY_HEADER.get(name)
        if header and f"{options.STDLIB}/{header}" not in workspace.observation().read:
            return f"std::{name} without <{header}>"
    for file in files:
        if file.library_use:
            return file.library_use
    names = {name for file in files for name in file.names}
    if other_values := names & _OTHER_VALUES:
        return min(other_values)
    stems = {agreed_names.stem(name) for name in names if name.startswith(("is_", "has_")) or "integral" in name}
    if names & _UNDERLYING_TYPE and any(file.has_untyped_enum for file in files):
        return "the underlying type of an enum that does not declare one"
    if names & _WIDE_INTEGERS and (traits := stems & agreed_names.INTEGER_TRAITS):
        return f"{min(traits)} and __int128"
    if names & {"pair", "make_pair"} and (traits := stems & agreed_names.TRIVIALITY_TRAITS):
        return f"{min(traits)} and pair"
    return ""


def _has_layout_after_brace(files: list[_FileFacts], macros: dict[str, set[str]]) -> bool:
    for first, rest in (pair for file in files for pair in file.after_braces):
        if first in _ATTRIBUTE_WORDS or first in macros:
            names = graphs.reachable([first, *identifiers(rest)], macros)
            if names & _ATTRIBUTE_WORDS and names & _LAYOUT_WORDS:
                return True
    return False


def _tested_names(files: list[_FileFacts], macros: dict[str, set[str]]) -> set[str]:
    """Return the names that the files' #if lines test, directly or through the expansion of a macro."""
    expanded = graphs.reachable((name for file in files for name in file.expanded), macros)
    return expanded.union(*(file.tested for file in files))


def _all_macros(files: list[_FileFacts], defines: dict[str, str]) -> dict[str, set[str]]:
    """Map each macro to the names in any of its definitions."""
    macros = {name: identifiers(value) for name, value in defines.items()}
    for file in files:
        for name, expansion in file.macros.items():
            macros[name] = macros.get(name, set()) | expansion
    return macros


@file_state.by_stamp
def _read_header(path: str) -> _FileFacts:
    return _read(include_scan.content(path))


def _read(source: bytes) -> _FileFacts:
    code = tokens.code_of(source)
    directives = [line for line in re.findall(tokens.DIRECTIVE, code) if line[0] in (*_CONDITIONALS, "define")]
    if _starts_with_include_guard(directives):
        del directives[0]
    tests = [rest for keyword, rest in directives if keyword in _CONDITIONALS]
    expressions = [_DEFINED_TEST.sub("", rest) for keyword, rest in directives if keyword in ("if", "elif")]
    macros: dict[str, set[str]] = {}
    for name, body in re.findall(tokens.DEFINE, code):
        macros.setdefault(name, set()).update(identifiers(body))
    ignored = _IGNORED_BY_NVRTC.search(code)
    return _FileFacts(
        names=identifiers(code),
        tested=identifiers(" ".join(tests)),
        expanded=identifiers(" ".join(expressions)),
        macros=macros,
        ignored="".join(ignored.groups("")) if ignored else "",  # Only one of the groups has matched.
        std_names=set(_STD.findall(code)),
        library_use=_first_library_use(code),
        has_untyped_enum=bool(_UNTYPED_ENUM.search(code)),
        pastes_comma=bool(_PASTED_COMMA.search(_PASTED_COMMA_IN_PRINTF.sub("", code))),
        after_braces=set(_AFTER_BRACE.findall(code)),
    )


def _first_library_use(code: str) -> str:
    if _STD_AS_NAMESPACE.search(code):
        return "namespace std as a whole"
    if "optional" in code and _OPTIONAL_AS_BASE.search(code):
        return "std::optional as a base"
    for classifier in _CLASSIFIER.finditer(code):
        if not _result_is_converted(code, classifier):
            return f"the type that {classifier[1]} returns"
    return ""


def _result_is_converted(code: str, function: re.Match[str]) -> bool:
    """Say whether the matched function is called in a context where its return type cannot matter, such as `if`."""
    call = re.compile(r"\s*\(").match(code, function.end())
    if not call:
        return False
    end = tokens.find_closing(code, call.end() - 1) + 1
    before = code[max(0, function.start() - _CONTEXT_LENGTH) : function.start()].removesuffix("::")
    if before.split()[-1:] == ["return"] and not _DEDUCED_RETURN_TYPE.search(code):
        return True
    return bool(_CONVERTS_WHAT_FOLLOWS.search(before) or _CONVERTS_WHAT_PRECEDES.match(code, end))


def _starts_with_include_guard(directives: list[tuple[str, str]]) -> bool:
    """Say whether a file starts with `#ifndef X` and `#define X`, where X is not a name reserved for compilers."""
    if len(directives) < 2:
        return False
    (first, tested), (second, defined) = directives[:2]
    name = tested.strip()
    is_guard = (first, second) == ("ifndef", "define") and defined.split() in ([name], [name, "1"])
    return is_guard and not name.startswith("_")
