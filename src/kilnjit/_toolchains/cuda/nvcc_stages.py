"""Asks nvcc which programs it would run for a .cu file, so that kilnjit can run those programs directly."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit._toolchains.cuda.tools import NVCC_VARIABLES
from kilnjit._toolchains.pruning import preprocessor_flags
from kilnjit._toolchains.setbacks import BodiesNeeded, FullBuildNeeded
from kilnjit._toolchains.workspace import Workspace

Command = list[str]

# These variables tell NVIDIA's programs where their own files are.
_PASSED_VARIABLES = ("CICC_PATH", "NVVMIR_LIBRARY_DIR", "LD_LIBRARY_PATH")
_NVIDIA_PROGRAMS = ("cudafe++", "cicc", "ptxas", "fatbinary")
_EXTERNAL_FUNCTION = r"\.extern\s+\.func\s+(?:\([^)]*\)\s*)?([\w$]+)"
_SYSTEM_CALLS = ("vprintf", "malloc", "free", "__assertfail")  # The driver defines these functions.


class Stages(NamedTuple):
    """The commands of one compile. `preprocess` and `compile_host` hold only arguments for the host compiler."""

    variables: dict[str, str]
    preprocess: list[Command]  # One for the host code, and one for each virtual architecture.
    cudafe: list[Command]  # Turns the host code into plain C++.
    cicc: list[Command]  # Each compiles the device code to PTX for one virtual architecture.
    ptxas: list[Command]
    fatbinary: list[Command]
    compile_host: list[Command]


def ask(workspace: Workspace, command: Sequence[str]) -> Stages:
    """Return the stages of an nvcc command. Raise FullBuildNeeded if a stage runs an unknown program."""
    serial = _without_threads(command)  # With threads, nvcc lists its stages with a shell's redirections.
    listing = workspace.run([*serial, "-dryrun"], NVCC_VARIABLES, keeps_messages=False).errors
    workspace.commands[-1] = list(command)  # The report shows the real command, without -dryrun.
    variables: dict[str, str] = {}
    found: dict[str, list[Command]] = {name: [] for name in ("-E", *_NVIDIA_PROGRAMS, "-c")}
    for line in re.findall(r"^#\$ (.*)", listing, re.M):
        if assignment := re.fullmatch(r"(\w+)=(.*)", line):
            variables[assignment[1]] = assignment[2]
            continue
        program, *arguments = shlex.split(line)
        name = os.path.basename(program)
        if name in _NVIDIA_PROGRAMS:
            found[name].append([_find_program(workspace, program, variables), *arguments])
        elif mode := next((flag for flag in ("-E", "-c") if flag in arguments), None):
            found[mode].append(preprocessor_flags.joined(arguments))
        elif name != "rm":
            raise FullBuildNeeded(f"nvcc has an unusual stage for these flags ({name})")
    env = {name: variables[name] for name in _PASSED_VARIABLES if name in variables}
    return Stages(env, found["-E"], found["cudafe++"], found["cicc"], found["ptxas"], found["fatbinary"], found["-c"])


def _without_threads(command: Sequence[str]) -> Command:
    kept = []
    rest = iter(command)
    for word in rest:
        if word in ("-t", "--threads"):
            next(rest, None)
        elif not re.fullmatch(r"(-t=?|--threads=)\d+", word):
            kept.append(word)
    return kept


def value_of(command: Command, flag: str) -> str:
    """Return a flag's value, which either follows `=` or is the next word."""
    for index, word in enumerate(command):
        if word == flag:
            return command[index + 1]
        if word.startswith(f"{flag}="):
            return word.removeprefix(f"{flag}=")
    raise FullBuildNeeded(f"this nvcc runs {os.path.basename(command[0])} without the flag {flag}")


def without_workspace(command: Command) -> Command:
    """Make the source's path relative. The workspace's path differs in each build, and would defeat the cache."""
    path = value_of(command, "--orig_src_path_name")
    return [os.path.basename(path) if word == path else word for word in command]


def only_flags(stage: Command, source: str) -> Command:
    """Return a host compiler stage's flags, without -E, -c, -x, -o and the source file."""
    flags = preprocessor_flags.without(stage, ("-x", "-o"))
    return [flag for flag in flags if flag not in ("-E", "-c", source)]


def with_toolkit_as_system(flags: Command) -> Command:
    """Turn the toolkit's -I flags into -isystem flags, as torch does."""
    result = []
    for flag in flags:
        is_toolkit = flag.startswith("-I") and "/bin/.." in flag
        result += ["-isystem", flag.removeprefix("-I")] if is_toolkit else [flag]
    return result


def check_calls(workspace: Workspace, stages: Stages) -> None:
    """Raise BodiesNeeded if PTX calls a function that kilnjit pruned as unused. Skip PTX that ptxas checks anyway."""
    for ptx in (value_of(stage, "-o") for stage in stages.cicc):
        if not any(ptx in stage for stage in stages.ptxas):
            check_calls_in(os.fsdecode(workspace.read(ptx)))


def check_calls_in(ptx: str) -> None:
    for name in re.findall(_EXTERNAL_FUNCTION, ptx):
        if name not in _SYSTEM_CALLS:
            raise BodiesNeeded(f"its pruned source left {name} undefined")


def _find_program(workspace: Workspace, program: str, variables: dict[str, str]) -> str:
    """Resolve a program's name in nvcc's dry run to a file, as the shell would."""
    if "/" in program:
        return program.replace("$CICC_PATH", variables.get("CICC_PATH", ""))
    for folder in variables.get("PATH", "").split(":"):
        if os.path.isfile(workspace.real(f"{folder}/{program}")):
            return f"{folder}/{program}"
    raise FullBuildNeeded(f"nvcc's {program} was not found")
