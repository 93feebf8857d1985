"""Preprocesses the torch headers at the top of a source once, and the rest of the source at each build.

The *prefix* of a source is its leading `#include <...>` lines, as far as the last one that includes much of torch. The
cache keeps its preprocessed text, and the two things that the preprocessor needs to go on from there: the macros, and
the list of the headers that have `#pragma once`.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence

from kilnjit._backends.pruning import preprocessor_flags
from kilnjit._backends.workspace import Workspace
from kilnjit._bindings import scan
from kilnjit._system import parallel
from kilnjit.errors import CompileError, InterruptedBuildError

_LARGE_HEADER = r"torch/(extension|all|torch|types|script|python)\.h|ATen/ATen\.h"
_LEADING_LINE = re.compile(r"\s*#[ \t]*(?:include[ \t]*<([\w/.+-]+)>|line \d+)[ \t\r]*(?=\n)")
_ENTERED_FILE = re.compile(rb'\n# 1 "([^"\n]*)" 1')
_PRAGMA_ONCE = re.compile(rb"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.M)
# This macro differs between extensions. It is left undefined in the prefix, so that they can share one.
_EXTENSION_NAME = "TORCH_EXTENSION_NAME"
_COUNTER_PROBE = b"kilnjit_counter"


def headers_of(source: bytes) -> list[str]:
    """Return the headers in a source's prefix. There are none if it does not start by including torch."""
    code = scan.code_of(source)
    headers = []
    position = 0
    while match := _LEADING_LINE.match(code, position):
        position = match.end()
        if match[1] and match[1] not in headers:
            headers.append(match[1])
    while headers and not re.fullmatch(_LARGE_HEADER, headers[-1]):
        headers.pop()
    return headers


def including(headers: Iterable[str]) -> bytes:
    return "".join(f"#include <{header}>\n" for header in headers).encode()


def preprocess(workspace: Workspace, name: str, command: Sequence[str], unit: str) -> list[str]:
    """Preprocess the file `unit`. Return the names of the files that together hold the result, which start with `name`.

    `command` is the preprocessor with its flags.
    """
    if headers := headers_of(workspace.recipe.sources[0].text):
        try:
            if parts := _preprocess_in_two_parts(workspace, name, command, unit, headers):
                return parts
        except InterruptedBuildError:
            raise
        except CompileError:
            pass  # If the source is at fault, the plain run below reports that in the usual words.
    run_preprocessor(workspace, command, unit, f"{name}.whole.ii")
    return [f"{name}.whole.ii"]


def _preprocess_in_two_parts(
    workspace: Workspace, name: str, command: Sequence[str], unit: str, headers: Sequence[str]
) -> list[str] | None:
    """Do as `preprocess` does, from a cached prefix. Return None if the result could differ from a plain run's."""
    shared_command = shareable(command)
    files = [f"{name}.prefix.ii", f"{name}.macros.h", f"{name}.once", f"{name}.remap"]
    make = functools.partial(_make_prefix, name=name, command=shared_command, headers=headers)
    workspace.cached_step("torch-headers", [shared_command, headers], files, make)
    once_only = set(workspace.read(f"{name}.once").splitlines())
    if not once_only:
        return None

    # With -remap, g++ looks each #include up in a folder's header.gcc, which here leads to an empty file.
    overlay = f"{name}.overlay"
    os.makedirs(workspace.real(overlay), exist_ok=True)
    workspace.write(f"{overlay}/header.gcc", workspace.read(f"{name}.remap"))
    workspace.write(f"{overlay}/empty.h", b"")
    words = preprocessor_flags.without(command, preprocessor_flags.FORCED_INCLUDES)
    first_folder = next(index for index, word in enumerate(words) if word.startswith("-isystem"))
    words[first_folder:first_folder] = ["-remap", "-isystem", overlay, "-imacros", f"{name}.macros.h"]
    run_preprocessor(workspace, words, unit, f"{name}.rest.ii")

    # An #include that is relative to its own file passes the overlay by, and may have read a header a second time.
    if once_only & _entered_files(workspace.read(f"{name}.rest.ii")):
        return None
    return [f"{name}.prefix.ii", f"{name}.rest.ii"]


def shareable(command: Sequence[str]) -> list[str]:
    """Return the command in a form that more extensions have in common, for a step that holds no code of the user's.

    It lacks the flags that name the extension or its folder. -O1 and -O3 become -O2, which defines the same macros.
    """
    words = [word for word in command if not word.startswith((f"-D{_EXTENSION_NAME}=", "-fmacro-prefix-map="))]
    levels = [word for word in words if word.startswith("-O")]
    level = levels[-1] if levels else "-O0"
    if level in ("-O", "-O1", "-O3"):
        level = "-O2"
    return [*(word for word in words if word not in levels), level]


def run_preprocessor(workspace: Workspace, command: Sequence[str], source: str, output: str) -> None:
    depfile = f"{output}.d"
    workspace.run([*command, "-E", "-MD", "-MF", depfile, "-x", "c++", source, "-o", output])
    workspace.check_against_depfile(source, depfile=depfile)


def _make_prefix(workspace: Workspace, name: str, command: Sequence[str], headers: Sequence[str]) -> None:
    source = workspace.write(f"{name}.prefix.h", including(headers) + _COUNTER_PROBE + b" __COUNTER__\n")
    bare_command = preprocessor_flags.without(command, preprocessor_flags.FORCED_INCLUDES)
    empty_source = workspace.write(f"{name}.empty.h", b"")
    parallel.side_by_side(
        lambda: run_preprocessor(workspace, command, source, f"{name}.probed.ii"),
        lambda: _list_macros(workspace, command, source, f"{name}.final.h"),
        lambda: _list_macros(workspace, bare_command, empty_source, f"{name}.initial.h"),
    )
    initial_macros = _macros_in(workspace.read(f"{name}.initial.h"))
    final_macros = _macros_in(workspace.read(f"{name}.final.h"))
    text, _, after_probe = workspace.read(f"{name}.probed.ii").rpartition(_COUNTER_PROBE)
    counter = int(after_probe.split()[-1])
    workspace.write(f"{name}.prefix.ii", text + b"\n")
    workspace.write(f"{name}.macros.h", os.fsencode(_restoring_macros(initial_macros, final_macros, counter)))

    once_only = _once_only(workspace, _entered_files(text))
    folders = list(preprocessor_flags.system_folders(command))
    include_names = _include_names(workspace, map(os.fsdecode, once_only), folders)
    workspace.write(f"{name}.once", b"\n".join(once_only))
    workspace.write(f"{name}.remap", os.fsencode("".join(f"{item} empty.h\n" for item in include_names)))


def _list_macros(workspace: Workspace, command: Sequence[str], source: str, output: str) -> None:
    """Write the definitions of the macros that are defined at the end of a source."""
    # The run that writes the text reads the same files at the same time, so this one need not be observed.
    workspace.run([*command, "-E", "-dM", "-x", "c++", source, "-o", output], is_observed=False)


def _macros_in(listing: bytes) -> dict[str, str]:
    """Return each `#define` line of a listing, by the macro's name."""
    return {name: line for line, name in re.findall(r"^(#define ([^ (]+).*)", os.fsdecode(listing), re.M)}


def _restoring_macros(initial: dict[str, str], final: dict[str, str], counter: int) -> str:
    """Return a header that changes the initial macros into the final ones, and advances __COUNTER__."""
    lines = ["#pragma GCC system_header"]
    lines += [f"#undef {name}" for name, line in initial.items() if final.get(name) != line]
    # The space after a definition keeps a backslash at its end from joining it to the next line.
    lines += [f"{line} /**/" for name, line in final.items() if initial.get(name) != line]
    lines += ["#if __COUNTER__\n#endif"] * counter
    return "\n".join(lines) + "\n"


def _entered_files(preprocessed: bytes) -> set[bytes]:
    return {os.path.normpath(path) for path in set(_ENTERED_FILE.findall(preprocessed))}


def _once_only(workspace: Workspace, paths: Iterable[bytes]) -> list[bytes]:
    """Return the headers that have `#pragma once`. Return none if a header depends on the extension's name."""
    found = []
    for path in sorted(paths):
        with open(os.path.join(workspace.path, os.fsdecode(path)), "rb", buffering=0) as file:
            text = file.read()
        if _EXTENSION_NAME.encode() in text:
            return []
        if b"once" in text and _PRAGMA_ONCE.search(text):
            found.append(path)
    return found


def _include_names(workspace: Workspace, paths: Iterable[str], folders: Sequence[str]) -> list[str]:
    """Return each name with which `#include <name>` reaches one of these files through these folders."""
    folders = [os.path.normpath(folder) for folder in folders]

    @functools.cache
    def exists(folder: str, name: str) -> bool:
        parent = os.path.dirname(name)
        if parent and not exists(folder, parent):
            return False
        return os.path.exists(workspace.real(f"{folder}/{name}"))

    names = []
    for path in paths:
        for index, folder in enumerate(folders):
            name = path.removeprefix(f"{folder}/")
            is_in_folder = name != path and " " not in name
            if is_in_folder and not any(exists(earlier, name) for earlier in folders[:index]):
                names.append(name)
    return names
