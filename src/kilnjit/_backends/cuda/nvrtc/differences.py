"""Finds what would make a source mean something else under NVRTC than under nvcc, so that `auto` can use nvcc.

Most differences make NVRTC fail, which is harmless. Most silent ones are in the preprocessor: nvcc defines the macros
of the host compiler and of the C library, and NVRTC does not.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Set
from typing import NamedTuple

from kilnjit._backends.workspace import Workspace
from kilnjit._bindings import include_scan, scan
from kilnjit._system import file_state

# Both compilers define these, with the same values. tests/backends/cuda/test_nvrtc_meaning.py compares them.
_AGREED_MACROS = re.compile(
    r"__CUDA_ARCH\w*|__CUDACC__|__CUDACC_VER_(MAJOR|MINOR)__|__cplusplus|__LP64__|__NVCC_DIAG_PRAGMA_SUPPORT__"
)
# The values of these names depend on the compiler, although `nvcc -dM` does not list them.
_COMPILER_DEPENDENT = re.compile(
    r"__has_\w+|__CHAR_UNSIGNED__|__CUDACC_VER_BUILD__|__USE_FAST_MATH__|__CUDA_FTZ|__CUDA_PREC_\w+"
)
# This matches a conditional or a #define, and captures its keyword and the rest of its line.
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if|ifdef|ifndef|elif|elifdef|elifndef|define)\b(.*)", re.M)
# Under NVRTC these types have another layout, and pow(float, int) is computed in float instead of double.
_OTHER_MEANING = re.compile(
    r"^[ \t]*#[ \t]*include[ \t]*<(complex|tuple|variant)>"
    r"|(?<!cuda::)\bstd::(complex|tuple|variant|make_tuple|tie)\b"
    r"|(?<![\w.>])(pow)\s*\(",
    re.M,
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")


class _FileFacts(NamedTuple):
    tested: set[str]  # These names occur in the file's #if lines.
    macros: dict[str, set[str]]  # Each macro that the file defines maps to the names in its expansion.
    name_of_other_meaning: str  # This is the first name that _OTHER_MEANING finds, if any.


class _Directive(NamedTuple):
    keyword: str
    names: list[str]


def find(workspace: Workspace, flags: Iterable[str], nvcc_macros: Callable[[], Set[str]]) -> str:
    """Return why the source that NVRTC has just compiled may mean something else under nvcc, or "" if it cannot."""
    files = [_read_header(path) for path in _headers_to_check(workspace)]
    files += [_read(source.text) for source in workspace.recipe.sources]
    for file in files:
        if file.name_of_other_meaning:
            return f"it uses {file.name_of_other_meaning}, which differs under NVRTC"

    defines = {}
    for flag in flags:
        if flag.startswith("-D"):
            name, _, value = flag.removeprefix("-D").partition("=")
            defines[name] = value
    tested = _tested_names(files, defines) - {"defined", *defines}
    doubtful = {name for name in tested if not _AGREED_MACROS.fullmatch(name)}
    differing = {name for name in doubtful if _COMPILER_DEPENDENT.fullmatch(name)}
    if doubtful and not differing:  # nvcc is asked only if its answer matters.
        differing = doubtful & set(nvcc_macros())
    if differing:
        return f"it tests {min(differing)}, which NVRTC and nvcc define differently"
    return ""


def _tested_names(files: list[_FileFacts], defines: dict[str, str]) -> set[str]:
    """Return the names that the files' #if lines test, directly or through the expansion of a macro."""
    macros = {name: set(_NAME.findall(value)) for name, value in defines.items()}
    for file in files:
        for name, expansion in file.macros.items():
            macros[name] = macros.get(name, set()) | expansion
    tested: set[str] = set()
    pending = [name for file in files for name in file.tested]
    while pending:
        name = pending.pop()
        if name not in tested:
            tested.add(name)
            pending += macros.get(name, ())
    return tested


def _headers_to_check(workspace: Workspace) -> Iterator[str]:
    """Yield the user's headers, apart from those of libraries that were written for both compilers.

    Such a library, like CUTLASS, is an include folder in which some header mentions __CUDACC_RTC__.
    """
    recipe = workspace.recipe
    own_folders = {os.path.dirname(workspace.real(source.path)) for source in recipe.sources}
    libraries = sorted({*recipe.roots, *workspace.settings.header_path} - own_folders, key=len, reverse=True)
    headers_by_library: dict[str, list[str]] = {}
    for path in workspace.observation().read:
        first_part, _, _ = path.partition("/")
        if path.startswith("/") or first_part in recipe.links:
            real = workspace.real(path)
            library = next((folder for folder in libraries if real.startswith(f"{folder}/")), "")
            headers_by_library.setdefault(library, []).append(real)
    for library, paths in headers_by_library.items():
        if not (library and any(map(_mentions_nvrtc, sorted(paths)))):
            yield from filter(os.path.isfile, paths)


@file_state.by_stamp
def _mentions_nvrtc(path: str) -> bool:
    return b"__CUDACC_RTC__" in include_scan.content(path)


@file_state.by_stamp
def _read_header(path: str) -> _FileFacts:
    return _read(include_scan.content(path))


def _read(source: bytes) -> _FileFacts:
    code = scan.code_of(source)
    tested: set[str] = set()
    macros: dict[str, set[str]] = {}
    directives = [_Directive(keyword, _NAME.findall(rest)) for keyword, rest in _DIRECTIVE.findall(code)]
    if _starts_with_include_guard(directives):
        del directives[0]
    for keyword, names in directives:
        if keyword != "define":
            tested.update(names)
        elif names:
            macro, *expansion = names
            macros.setdefault(macro, set()).update(expansion)
    other = _OTHER_MEANING.search(code)
    other_name = "".join(other.groups("")) if other else ""  # Only one of the groups has matched.
    return _FileFacts(tested, macros, other_name)


def _starts_with_include_guard(directives: list[_Directive]) -> bool:
    """Say whether a file starts with `#ifndef X` and `#define X`, where X is not a name reserved for compilers."""
    if len(directives) < 2:
        return False
    test, definition = directives[:2]
    if test.keyword != "ifndef" or definition.keyword != "define" or test.names != definition.names:
        return False
    return bool(test.names) and not test.names[0].startswith("_")
