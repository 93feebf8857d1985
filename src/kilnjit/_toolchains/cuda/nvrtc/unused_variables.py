"""Removes unused library variables from a kernel's binary.

NVRTC emits every static constant that the headers declare, and CUTLASS has about a thousand. It has no option to leave
them out. So NVRTC stops at PTX, the variables are deleted from that, and ptxas of the same release assembles it.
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

_WORTHWHILE_COUNT = 200  # With fewer variables to drop, starting ptxas takes longer than it saves.
# Matches the line that defines a variable with a mangled name, and captures that name.
_DEFINITION = re.compile(rb"^\.global \.align \d+ \.\w+ (_Z\w+)[^\n]*\n", re.M)
_MANGLED_NAME = re.compile(rb"\b_Z\w+")
# A cubin's note has the name of its assembler, the release, the build and the options, each ended by a NUL.
_TOOL_NOTE = re.compile(rb"\0ptxas\0([^\0]+)\0[^\0]*\0([^\0]+)\0")
_versions: dict[str, str] = {}


class Assembler(NamedTuple):
    """How NVRTC has run its own ptxas, according to a cubin that it built."""

    release: str
    options: tuple[str, ...]


def assembler_if_worthwhile(cubin: bytes, ptx: bytes) -> Assembler | None:
    """Examine a build of the headers alone. Return None if it has few unused variables, or names no assembler."""
    binary = elf.read_elf(cubin, 0)
    if not binary or ptx.count(b"\n") - drop(ptx).count(b"\n") < _WORTHWHILE_COUNT:
        return None
    for section in binary.sections:
        if section.name == ".note.nv.tkinfo" and (note := _TOOL_NOTE.search(binary.content(section))):
            return Assembler(os.fsdecode(note[1]), tuple(os.fsdecode(note[2]).split()))
    return None


def drop(ptx: bytes) -> bytes:
    """Return the PTX without the variables that nothing refers to, and that `Kernel.symbol` would not find."""
    uses = collections.Counter(_MANGLED_NAME.findall(ptx))

    def kept(definition: re.Match[bytes]) -> bytes:
        return b"" if uses[definition[1]] == 1 and _is_hidden(definition[1]) else definition[0]

    return _DEFINITION.sub(kept, ptx)


@functools.lru_cache(maxsize=1 << 14)
def _is_hidden(symbol: bytes) -> bool:
    return not variables.may_be_users(demangling.readable(symbol.decode()), on_device=True)


def find_ptxas(assembler: Assembler, workspace: Workspace) -> str | None:
    """Return the path of a ptxas of exactly the same release as the one inside NVRTC."""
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
    """Return the cubin and the log, or None if ptxas fails. NVRTC is then left to report the failure."""
    command = [ptxas, *assembler.options, workspace.write("trimmed.ptx", ptx), "-o", "trimmed.cubin"]
    with ignoring_errors():
        finished = workspace.run_apart(command)  # It reads only the PTX, and the cache key has its release.
        return workspace.read("trimmed.cubin"), workspace.with_real_paths(finished.errors)
    return None
