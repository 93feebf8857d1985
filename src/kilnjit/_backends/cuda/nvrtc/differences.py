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
AGREED_MACROS = re.compile(
    r"__CUDA_ARCH\w*|__CUDACC__|__CUDACC_VER_(MAJOR|MINOR)__|__cplusplus|__LP64__|__NVCC_DIAG_PRAGMA_SUPPORT__"
)
# The answers of these depend on the compiler, although `nvcc -dM` does not list them.
_COMPILER_QUESTIONS = re.compile(
    r"__has_\w+|__CHAR_UNSIGNED__|__CUDACC_VER_BUILD__|__USE_FAST_MATH__|__CUDA_FTZ|__CUDA_PREC_\w+"
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(if|ifdef|ifndef|elif|elifdef|elifndef|define)\b(.*)", re.M)
# Under NVRTC these types have another layout, and pow(float, int) is computed in float instead of double.
_OTHER_MEANING = re.compile(
    r"^[ \t]*#[ \t]*include[ \t]*<(complex|tuple|variant)>"
    r"|(?<!cuda::)\bstd::(complex|tuple|variant|make_tuple|tie)\b"
    r"|(?<![\w.>])(pow)\s*\(",
    re.M,
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")


class _Text(NamedTuple):
    tested: set[str]  # The names in its #if lines.
    macros: dict[str, set[str]]  # The names that each of its macros expands to.
    name_of_other_meaning: str


def difference(workspace: Workspace, flags: Iterable[str], nvcc_macros: Callable[[], Set[str]]) -> str:
    """Why the source that NVRTC has just compiled may mean something else under nvcc. Empty if there is no reason."""
    texts = [*map(_read_header, _unaware_headers(workspace))]
    texts += (_read(source.text) for source in workspace.recipe.sources)
    if names := [text.name_of_other_meaning for text in texts if text.name_of_other_meaning]:
        return f"it uses {names[0]}, which differs under NVRTC"

    given = dict(flag[2:].partition("=")[::2] for flag in flags if flag.startswith("-D"))
    macros = {name: set(_NAME.findall(value)) for name, value in given.items()}
    for text in texts:
        for name, expansion in text.macros.items():
            macros[name] = macros.get(name, set()) | expansion
    tested: set[str] = set()
    pending = [name for text in texts for name in text.tested]
    while pending:
        if (name := pending.pop()) not in tested:
            tested.add(name)
            pending += macros.get(name, ())

    unknown = {name for name in tested - {"defined", *given} if not AGREED_MACROS.fullmatch(name)}
    differing = set(filter(_COMPILER_QUESTIONS.fullmatch, unknown)) or (unknown and unknown & nvcc_macros())
    return f"it tests {min(differing)}, which NVRTC and nvcc define differently" if differing else ""


def _unaware_headers(workspace: Workspace) -> Iterator[str]:
    """The user's headers, apart from the libraries among them that were written for both compilers.

    Such a library, like CUTLASS, is an include folder in which some header mentions __CUDACC_RTC__.
    """
    recipe = workspace.recipe
    own_folders = {os.path.dirname(workspace.real(source.path)) for source in recipe.sources}
    libraries = sorted({*recipe.roots, *workspace.settings.header_path} - own_folders, key=len, reverse=True)
    groups: dict[str, list[str]] = {}
    for path in workspace.observation().read:
        if path[0] == "/" or path.partition("/")[0] in recipe.links:
            real = workspace.real(path)
            library = next((folder for folder in libraries if real.startswith(f"{folder}/")), "")
            groups.setdefault(library, []).append(real)
    for library, paths in groups.items():
        if not (library and any(map(_mentions_nvrtc, sorted(paths)))):
            yield from filter(os.path.isfile, paths)


@file_state.by_stamp
def _mentions_nvrtc(path: str) -> bool:
    return b"__CUDACC_RTC__" in include_scan.content(path)


@file_state.by_stamp
def _read_header(path: str) -> _Text:
    return _read(include_scan.content(path))


def _read(source: bytes) -> _Text:
    code = scan.code_of(source)
    tested: set[str] = set()
    macros: dict[str, set[str]] = {}
    directives = [(keyword, _NAME.findall(rest)) for keyword, rest in _DIRECTIVE.findall(code)]
    # An include guard is the file's own, unless its name is one that is reserved for compilers.
    guard = directives[0][1] if len(directives) > 1 and directives[0][0] == "ifndef" else []
    if guard and directives[1] == ("define", guard) and not guard[0].startswith("_"):
        del directives[0]
    for keyword, names in directives:
        if keyword != "define":
            tested.update(names)
        elif names:
            macros.setdefault(names[0], set()).update(names[1:])
    other = _OTHER_MEANING.search(code)
    other_name = "".join(other.groups("")) if other else ""  # Only one of the groups has matched.
    return _Text(tested, macros, other_name)
