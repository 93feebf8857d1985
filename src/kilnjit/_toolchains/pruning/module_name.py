"""Removes a module's name from the expansion of PYBIND11_MODULE, so that renaming the module needs no recompile.

The expansion uses the fixed name NEUTRAL. A tiny separate object defines the real name and its PyInit_ function.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from kilnjit._toolchains.workspace import Workspace

MACRO = "TORCH_EXTENSION_NAME"
NEUTRAL = "kilnjit_module"
OBJECT = "module_name.o"

_PREFIXES = rb"\b(PyInit_|pybind11_init_|pybind11_exec_|pybind11_module_def_)"
_DECLARATION = b'extern "C" __attribute__((weak, visibility("hidden"))) const char kilnjit_module_name[];\n'
_LINE_MARKER = rb'\n# (\d+) ".*\n'
# Code that uses any of these could notice that its enclosing function was renamed.
_SHOWS_FUNCTION = rb"__func__|__FUNCTION__|__PRETTY_FUNCTION__|__builtin_FUNCTION|source_location|SourceLocation|typeid"
_SOURCE = """
#pragma GCC visibility push(hidden)
extern "C" const char kilnjit_module_name[] = "{name}";
extern "C" void* PyInit_kilnjit_module();
#pragma GCC visibility pop
extern "C" __attribute__((visibility("default"))) void* PyInit_{name}() {{ return PyInit_kilnjit_module(); }}
"""


def of(command: Sequence[str]) -> str | None:
    names = [word.removeprefix(f"-D{MACRO}=") for word in command if word.startswith(f"-D{MACRO}=")]
    return names[-1] if names and re.fullmatch(r"\w+", names[-1], re.A) else None


def removed_from(preprocessed: bytes, name: str) -> bytes | None:
    """Replace `name` with NEUTRAL in the expansion of PYBIND11_MODULE. Return None if that is impossible or unsafe."""
    if f"pybind11_init_{name}".encode() not in preprocessed:
        return None
    identifier = re.compile(_PREFIXES + name.encode() + rb"\b")
    found = list(identifier.finditer(preprocessed))
    if len(found) < 2:
        return None
    start, end = found[0].start(), found[-1].end()
    expansion = preprocessed[start:end]
    # A macro expands to one line, though line markers may split it. A span of several lines would include user code.
    line_numbers = set(re.findall(_LINE_MARKER, expansion))
    if len(line_numbers) > 1 or b"\n" in re.sub(_LINE_MARKER, b"", expansion) or b"PyInit_" not in expansion:
        return None
    if re.search(_SHOWS_FUNCTION, preprocessed[end:]):
        return None
    expansion = identifier.sub(rb"\1" + NEUTRAL.encode(), expansion)
    expansion = expansion.replace(f'"{name}"'.encode(), b"kilnjit_module_name")
    return _DECLARATION + preprocessed[:start] + expansion + preprocessed[end:]


def compile_object(workspace: Workspace, command: Sequence[str], name: str) -> None:
    """Compile OBJECT, which defines the module's real name. `command` is g++ with its flags."""
    source = workspace.write("module_name.ii", _SOURCE.format(name=name).encode())
    workspace.run([*command, "-w", "-c", source, "-o", OBJECT])
