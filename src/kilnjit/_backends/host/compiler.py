"""Compiles and links with g++ or clang++."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence

from kilnjit._backends.host.toolchain import Compiler
from kilnjit._backends.toolchain import PACKAGE_LINK, Toolchain
from kilnjit._backends.workspace import Output, Workspace
from kilnjit._bindings import repair, symbols
from kilnjit._recipe.artifact import Artifact, Report
from kilnjit._recipe.recipe import TEXT_FOLDER, Recipe, with_real_paths
from kilnjit._system.elf import Elf, read_elf
from kilnjit.errors import ArgumentError, CompileError

SUFFIXES = {"object": ".o", "shared": ".so", "executable": ".out", "header": ".gch"}
DEPFILE_FLAGS = ("-MD", "-MF", "unit.d")
_MAX_LOG = 1 << 16


def compile(
    recipe: Recipe, toolchain: Toolchain[Compiler], workspace: Workspace, objects: Sequence[Artifact]
) -> Output:
    _check_kind(recipe)
    build = link if len(recipe.sources) > 1 else compile_source
    return build(recipe, toolchain.tools, workspace, objects)


def command(recipe: Recipe, toolchain: Toolchain[Compiler], output: str) -> list[str]:
    """One command that builds all the sources."""
    _check_kind(recipe)
    sources = [word for source in recipe.sources for word in ("-x", source.lang, source.path)]
    lang = "c" if all(source.lang == "c" for source in recipe.sources) else "c++"
    mode = ["-c"] if recipe.kind == "object" and len(recipe.sources) == 1 else ["-x", "none", *link_flags(recipe)]
    words = [*compile_flags(recipe, toolchain.tools, lang), *sources, *mode]
    return [*toolchain.tools.command, *with_real_paths(words, {**recipe.links, **toolchain.links}), "-o", output]


def _check_kind(recipe: Recipe) -> None:
    if recipe.kind not in SUFFIXES:
        raise ArgumentError(f"kind={recipe.kind!r} needs CUDA source. Use a .cu file, or lang='cuda'.")


def code_flags(recipe: Recipe, compiler: Compiler) -> list[str]:
    """What every host compile gets, nvcc's included."""
    flags = ["-fPIC", "-fno-semantic-interposition"]
    if recipe.entries is not None:
        flags.append("-fvisibility-inlines-hidden")
    if recipe.has_line_info:  # With DWARF 5, the addr2line that perf uses names the including file.
        flags.append("-gdwarf-4")
    if compiler.family == "gcc":
        # A unique symbol is shared by all libraries in a process. A canonical path would be an absolute one.
        flags += "-fno-gnu-unique", "-fno-canonical-system-headers"
    return flags


def compile_flags(recipe: Recipe, compiler: Compiler, lang: str) -> list[str]:
    flags = ["-O3", *code_flags(recipe, compiler)]
    if lang == "c":
        flags = [flag for flag in flags if flag != "-fvisibility-inlines-hidden"]
    if recipe.std and ("++" in recipe.std) == (lang == "c++"):
        flags.append(f"-std={recipe.std}")
    elif lang == "c++":
        flags.append("-std=c++17")
    extras = {"fast_math": ["-ffast-math"], "lineinfo": ["-g1"], "debug": ["-g", "-Og"], "lto": ["-flto"]}
    flags += (flag for feature in recipe.features for flag in extras[feature])
    own = [flag for flag in (*recipe.flags, *recipe.host_flags) if lang == "c++" or not re.match(r"-std=\w+\+\+", flag)]
    return [*flags, f"-I{PACKAGE_LINK}/include", *recipe.preprocessor, *own]


def link_flags(recipe: Recipe) -> list[str]:
    if recipe.kind == "object":  # Several sources as one object.
        return ["-r", "-nostdlib"]
    # -Bsymbolic: a library's calls reach its own functions, even if the process has others of the same names.
    mode = ["-shared", "-Wl,-Bsymbolic"] if recipe.kind == "shared" else []
    return [*mode, *recipe.link_flags, *run_path_flags(recipe.run_paths), "-lm"]


def run_path_flags(folders: Iterable[str]) -> list[str]:
    return [word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")]


def compile_source(recipe: Recipe, compiler: Compiler, workspace: Workspace, headers: Sequence[Artifact]) -> Output:
    """One process compiles a single source, and links it too."""
    (source,) = recipe.sources
    flags = [workspace.spell(flag) for flag in compile_flags(recipe, compiler, source.lang)]
    flags += (f"-fmacro-prefix-map={os.path.dirname(source.path)}/=", "-pipe")
    name, made = "unit.c" if source.lang == "c" else "unit.cpp", "output" + SUFFIXES[recipe.kind]
    mode = ["-c"] if recipe.kind in ("object", "header") else ["-x", "none", *link_flags(recipe)]
    lang, path = "c++-header" if recipe.kind == "header" else source.lang, workspace.spell(source.path)
    start = [*compiler.command, *flags]
    for header in headers:  # If g++ cannot use it, it reads the empty file, and then the source's own #include.
        os.symlink(header.path or "nowhere", workspace.real("prelude.h.gch"))
        start += "-include", workspace.write("prelude.h", b"")

    workspace.inherit(headers)

    def attempt(head: str, bindings: str) -> tuple[None, Elf | None]:
        workspace.log = ""
        workspace.write(name, os.fsencode(head + bindings))
        workspace.run([*start, *DEPFILE_FLAGS, "-x", lang, name, *mode, "-o", made])
        workspace.check_against_depfile(name)
        return None, None if recipe.entries is None else read_elf(workspace.read(made))

    def preprocess() -> bytes:
        unit = workspace.write(name, os.fsencode(f'#include "{path}"\n'))
        return os.fsencode(workspace.run([*start, "-E", "-P", "-x", "c", unit]).output)

    repair.compile_bound(recipe, path, attempt, workspace.user_code, preprocess)
    return output(recipe, workspace, made)


def link(
    recipe: Recipe, compiler: Compiler, workspace: Workspace, objects: Sequence[Artifact], extra: Sequence[str] = ()
) -> Output:
    """`extra` are further objects and libraries."""
    names = [workspace.write(f"part{index}.o", part.binary) for index, part in enumerate(objects)]
    made = "output" + SUFFIXES[recipe.kind]
    # Such flags must be given when linking too.
    given = (*recipe.flags, *recipe.host_flags, *recipe.cpp_flags)
    flags = [flag for flag in given if re.match(r"-(f|m|O|pthread|stdlib|-coverage|-sysroot)", flag)]
    flags += ["-flto"] * ("lto" in recipe.features)
    workspace.run([*compiler.command, *flags, *names, *link_flags(recipe), *extra, "-o", made])
    workspace.expect_reads(names)
    workspace.inherit(objects)
    workspace.log = "".join(part.report.log for part in objects) + workspace.log
    return output(recipe, workspace, made)


def report(workspace: Workspace) -> Report:
    command = tuple(map(workspace.with_real_paths, workspace.commands[0]))
    log = workspace.log.replace(f"{TEXT_FOLDER}/", "")
    return Report(command=command, log=log if len(log) <= _MAX_LOG else log[:_MAX_LOG] + "\n[cut]\n")


def output(recipe: Recipe, workspace: Workspace, name: str) -> Output:
    binary, found = workspace.read(name), report(workspace)
    if recipe.kind == "shared" and recipe.entries is not None:
        if not (elf := read_elf(binary)):
            raise CompileError(
                f"{recipe.label}: the output is not a 64-bit library.", command=found.command, log=found.log
            )
        texts = workspace.user_code()
        asked = bool(recipe.entries) and len(recipe.sources) == 1  # Other sources bring their plain functions.
        found = found._replace(
            entries=symbols.entries(elf, False, texts, asked),
            variables=symbols.variables(elf, texts),
        )
    return Output(binary, SUFFIXES[recipe.kind], found)
