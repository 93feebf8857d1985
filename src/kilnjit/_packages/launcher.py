"""Implements `kilnjit cc`: does a compiler's command through kilnjit, or else runs the command unchanged."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from kilnjit._build import clock_macros
from kilnjit._build.obtain import obtain
from kilnjit._model import relocation
from kilnjit._model.artifact import ALL_KERNELS_NOTE, Artifact
from kilnjit._model.recipe import ON_DEMAND, Recipe
from kilnjit._packages import command as commands
from kilnjit._packages import command_recipe, stand_ins
from kilnjit._packages.command import CompileCommand, Depfile, UnknownCommand
from kilnjit._system import environment, file_state, log, processes, scratch, settings
from kilnjit._system.elf import read_elf
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda.on_demand import interception
from kilnjit._toolchains.toolchain import PACKAGE_LINK
from kilnjit._toolchains.workspace import BINARY_SUFFIX
from kilnjit.errors import ArgumentError, CompileError, InterruptedBuildError, ToolchainError

# pip hides a build's output, so `kilnjit install` names a file here. It gets a line for each note.
NOTES_VARIABLE = "_KILNJIT_NOTES"
DEFERRED_NOTE = "deferred"
OUTPUT_NOTE = "wrote "
_CMAKE_TEST = r"/CMake(Scratch|Tmp)/|/CMakeCUDA\w+\.cu"
# With one of these variables, the compiler writes a depfile that its command does not mention.
_DEPFILE_VARIABLES = ("DEPENDENCIES_OUTPUT", "SUNPRO_DEPENDENCIES")
_ASSEMBLERS_INCLUDE = rb"\.(incbin|include)\b"


def launch(words: Sequence[str]) -> NoReturn:
    """Do the command `words`, and exit with its status."""
    current = settings.read()
    defers_kernels = current.defers_kernels
    name, *arguments = stand_ins.real_command(words, current)
    compiler = current.which(name)
    if not compiler:
        raise ToolchainError(f"{name!r} is not a program that can be run.")
    try:
        _compile(compiler, arguments, current)
    except InterruptedBuildError:
        raise
    except (UnknownCommand, ArgumentError, CompileError, ToolchainError, OSError) as problem:
        # After a compile error too, the compiler's own messages and status are what the caller expects.
        reason = _first_line(problem)
        log.info(f"{name} runs unchanged: {reason}")
        source = next((word for word in arguments if word.endswith(".cu")), "")
        if defers_kernels and source and not re.search(_CMAKE_TEST, os.path.abspath(source)):
            _note(f"{ALL_KERNELS_NOTE}{os.path.basename(source)}, since {reason}", current)
        sys.exit(_run_unchanged(compiler, arguments, current))
    sys.exit(0)


def _run_unchanged(compiler: str, arguments: Sequence[str], current: Settings) -> int:
    """Run the command. An object that it writes may pass another source's on-demand kernel to the CUDA runtime."""
    output = commands.object_of(compiler, arguments) if current.defers_kernels else None
    if not output:
        processes.become([compiler, *arguments])
    status = processes.run_in_foreground([compiler, *arguments], environment.snapshot())
    binary = Path(output).read_bytes() if status == 0 and os.path.isfile(output) else b""
    if read_elf(binary) and interception.may_be_needed(binary, is_lto=False):
        _intercept(output, binary, compiler, current)
    return status


def _intercept(output: str, binary: bytes, compiler: str, current: Settings) -> None:
    name = os.path.basename(output)
    try:
        artifact = obtain(*command_recipe.of_object(name, binary, compiler, current))
    except (CompileError, ToolchainError) as problem:
        # The object is as good as an ordinary build's. The runtime refuses only a kernel that has no code yet.
        _note(f"{name} cannot use another source's on-demand kernels, since {_first_line(problem)}", current)
        return
    scratch.write_whole(os.path.abspath(output), artifact.binary)
    note_output(output, current)


def _first_line(problem: Exception) -> str:
    return str(problem).partition("\n")[0].rstrip(".")


def note_output(path: str, current: Settings) -> None:
    """Tell `kilnjit install` of a file that a later ordinary build must not reuse."""
    if current.defers_kernels and current.get(NOTES_VARIABLE):
        _note(OUTPUT_NOTE + os.path.abspath(path), current)


def _compile(compiler: str, arguments: Sequence[str], current: Settings) -> None:
    if any(map(current.get, _DEPFILE_VARIABLES)):
        raise UnknownCommand("a variable asks for a depfile")
    if commands.is_nvcc(compiler):
        if variables := current.nvcc_stage_variables:  # They may hold relative paths, or ask for other outputs.
            raise UnknownCommand(f"nvcc takes flags from {' and '.join(variables)}")
        arguments = [*current.words("NVCC_PREPEND_FLAGS"), *arguments, *current.words("NVCC_APPEND_FLAGS")]
    command = commands.parse(compiler, arguments)
    if command.host_compiler:
        host_compiler, *host_flags = stand_ins.real_command([command.host_compiler], current)
        if host_flags:
            raise UnknownCommand("its host compiler has flags of its own")
        command = command._replace(host_compiler=host_compiler)
    recipe, current = command_recipe.of(command, compiler, current)
    artifact = obtain(recipe, current)
    if artifact.why_uncacheable and not clock_macros.is_the_reason(artifact.why_uncacheable):
        raise UnknownCommand(artifact.why_uncacheable)  # The depfile could lack a header.
    if name := _hidden_by_working_folder(command, artifact):
        raise UnknownCommand(f"the assembler may read {name} from the working folder")

    if os.path.exists(command.output) and not os.path.isfile(command.output):
        raise UnknownCommand(f"{command.output} is not a file")
    if command.depfile:
        with open(command.depfile.path, "wb") as file:
            file.write(os.fsencode(_rules(command, command.depfile, recipe, artifact, current)))
    scratch.write_whole(os.path.abspath(command.output), artifact.binary)

    notes = artifact.report.all_kernels_notes()
    note_output(command.output, current)
    if sys.stderr:
        sys.stderr.writelines(line for line in artifact.report.log.splitlines(True) if line.rstrip() not in notes)
    for note in notes:
        _note(note, current)
    if command.lang == "cuda" and ON_DEMAND in recipe.modes and not notes and current.get(NOTES_VARIABLE):
        _note(DEFERRED_NOTE, current)


def _hidden_by_working_folder(command: CompileCommand, artifact: Artifact) -> str:
    """Return a name that the build found in an include folder, but that `.incbin` would find here first, or ""."""
    paths = [resolve(path, artifact.links) for path, state in artifact.inputs.items() if file_state.is_content(state)]
    hidden = []
    for folder in command.folders_as_given:
        names = [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]
        hidden += [name for name in filter(os.path.isfile, names) if not os.path.samefile(name, f"{folder}/{name}")]
    if not hidden:
        return ""
    texts = (Path(path).read_bytes() for path in [command.source, *paths] if not re.search(BINARY_SUFFIX, path))
    return hidden[0] if any(re.search(_ASSEMBLERS_INCLUDE, text) for text in texts) else ""


def _note(line: str, current: Settings) -> None:
    if path := current.get(NOTES_VARIABLE):
        with open(path, "a", errors="surrogateescape") as file:
            file.write(f"{line}\n")
    else:
        log.say(line)


def _rules(command: CompileCommand, depfile: Depfile, recipe: Recipe, artifact: Artifact, current: Settings) -> str:
    """Return the text of a depfile."""
    headers = []
    for path, state in artifact.inputs.items():
        is_users = relocation.is_user_file(path, recipe, current.header_path)
        is_wanted = is_users or (depfile.lists_system_headers and not re.search(BINARY_SUFFIX, path))
        if file_state.is_content(state) and is_wanted and not path.startswith(f"{PACKAGE_LINK}/"):
            headers.append(resolve(path, artifact.links))
    paths = dict.fromkeys([command.source, *headers])
    source, *listed = (commands.quoted_for_make(_as_given(path, command)) for path in paths)
    rules = [f"{' '.join(depfile.targets)}: " + " \\\n ".join([source, *listed])]
    if depfile.has_phony_rules:
        rules += [f"{header}:" for header in listed]
    return "\n".join(rules) + "\n"


def _as_given(path: str, command: CompileCommand) -> str:
    """Spell a path's folder as the command did. make finds the rule for a generated header by that spelling."""
    folders = [folder for folder in command.folders_as_given if path.startswith(f"{folder}/")]
    if not folders:
        return path
    innermost = max(folders, key=len)
    return os.path.join(command.folders_as_given[innermost], path.removeprefix(f"{innermost}/")).removeprefix("./")
