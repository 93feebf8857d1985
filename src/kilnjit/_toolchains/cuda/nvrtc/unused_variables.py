"""Removes from a kernel's binary the unused variables that libraries' headers define.

NVRTC always emits every static constant that the headers declare, and CUTLASS declares about a thousand. So we have
NVRTC produce PTX, delete the unused variables from the PTX, and assemble it with a ptxas of the same release.
"""

from __future__ import annotations

import collections
import functools
import os
import re
from typing import NamedTuple

from kilnjit._cpp import demangling, variables
from kilnjit._system import elf, processes
from kilnjit._toolchains.cuda import toolkits
from kilnjit._toolchains.setbacks import ignoring_errors
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import ToolchainError

_WORTHWHILE_COUNT = 200  # With fewer variables to drop, starting ptxas costs more time than it saves.
# Matches the line that defines a variable with a mangled name, and captures that name.
_DEFINITION = re.compile(rb"^\.global \.align \d+ \.\w+ (_Z\w+)[^\n]*\n", re.M)
_MANGLED_NAME = re.compile(rb"\b_Z\w+")
# A cubin's note lists the assembler's name, release, build and options, each terminated by a NUL.
_TOOL_NOTE = re.compile(rb"\0ptxas\0([^\0]+)\0[^\0]*\0([^\0]+)\0")
_versions: dict[str, str] = {}


class Assembler(NamedTuple):
    """The release and options of NVRTC's built-in ptxas, as recorded in a cubin."""

    release: str
    options: tuple[str, ...]


def assembler_if_worthwhile(cubin: bytes, ptx: bytes) -> Assembler | None:
    """Read the Assembler from a cubin of just the headers. Return None if it has none, or few variables are unused."""
    binary = elf.read_elf(cubin, 0)
    if not binary or ptx.count(b"\n") - drop(ptx).count(b"\n") < _WORTHWHILE_COUNT:
        return None
    for section in binary.sections:
        if section.name == ".note.nv.tkinfo" and (note := _TOOL_NOTE.search(binary.content(section))):
            return Assembler(os.fsdecode(note[1]), tuple(os.fsdecode(note[2]).split()))
    return None


def drop(ptx: bytes) -> bytes:
    """Remove unreferenced variables from PTX, except those that users can look up with `Kernel.symbol`."""
    uses = collections.Counter(_MANGLED_NAME.findall(ptx))

    def kept(definition: re.Match[bytes]) -> bytes:
        return b"" if uses[definition[1]] == 1 and _is_hidden(definition[1]) else definition[0]

    return _DEFINITION.sub(kept, ptx)


@functools.lru_cache(maxsize=1 << 14)
def _is_hidden(symbol: bytes) -> bool:
    return not variables.may_be_users(demangling.readable(symbol.decode()), on_device=True)


def find_ptxas(assembler: Assembler, workspace: Workspace) -> str | None:
    """Find a ptxas of exactly the same release as NVRTC's built-in assembler."""
    for toolkit in toolkits.search(workspace.settings):
        for path in (f"{folder}/ptxas" for folder in toolkit.folders("bin")):
            if path not in _versions and os.path.isfile(path):
                try:
                    _versions[path] = processes.run([path, "--version"], workspace.settings).output
                except ToolchainError:
                    continue
            if assembler.release in _versions.get(path, "").splitlines():
                return path
    return None


def assemble(ptx: bytes, ptxas: str, assembler: Assembler, workspace: Workspace) -> tuple[bytes, str] | None:
    """Return the cubin and the log, or None if ptxas fails. The build is then retried with NVRTC's own assembler."""
    command = [ptxas, *assembler.options, workspace.write("trimmed.ptx", ptx), "-o", "trimmed.cubin"]
    with ignoring_errors():
        finished = workspace.run_apart(command)  # ptxas is not recorded as an input: the cache key covers its release.
        return workspace.read("trimmed.cubin"), workspace.with_real_paths(finished.errors)
    return None
