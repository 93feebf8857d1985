"""Builds Ascend source with the bisheng compiler, or delegates to simulator/compiler.py."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from kilnjit._model.artifact import Artifact
from kilnjit._model.recipe import Recipe, with_real_paths
from kilnjit._system.elf import Elf, read_elf
from kilnjit._toolchains.ascend.simulator import compiler as simulator
from kilnjit._toolchains.ascend.toolchain import PTO_LINK, AscendCompiler, Bisheng
from kilnjit._toolchains.host import compiler as host
from kilnjit._toolchains.toolchain import PACKAGE_LINK, Toolchain
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import ArgumentError

_FEATURE_FLAGS = {"fast_math": "-ffast-math", "lineinfo": "-g", "debug": "-g", "lto": "-flto"}


def compile(
    recipe: Recipe, toolchain: Toolchain[AscendCompiler], workspace: Workspace, objects: Sequence[Artifact]
) -> Output:
    _check_kind(recipe)
    tools = toolchain.tools
    output = "output" + host.SUFFIXES[recipe.kind]
    if objects:
        if not isinstance(tools, Bisheng):
            return host.link(recipe, tools, workspace, objects)
        names = workspace.write_parts(objects)
        workspace.run([tools.path, "-fPIC", "-shared", "--cce-fatobj-link", *names, *_link_flags(recipe), "-o", output])
        workspace.expect_reads(names)
        return host.output(recipe, workspace, output)

    def attempt(head: str, bindings: str) -> tuple[None, Elf | None]:
        workspace.log = ""
        workspace.commands.clear()
        unit = os.fsencode(head + bindings)
        if isinstance(tools, Bisheng):
            _run_bisheng(recipe, tools, workspace, unit, output)
        else:
            simulator.build(recipe, tools, workspace, unit, output)
        return None, read_elf(workspace.read(output))

    workspace.retries.compile_with_glue(recipe, attempt, preprocess=None, as_cpp20=None)
    return host.output(recipe, workspace, output)


def command(recipe: Recipe, toolchain: Toolchain[AscendCompiler], output: str) -> list[str]:
    """Return one bisheng command that builds all the sources."""
    _check_kind(recipe)
    if not isinstance(toolchain.tools, Bisheng):
        raise ArgumentError("a simulator build has no single command: kilnjit first rewrites each <<<...>>> launch.")
    links = {**recipe.links, **toolchain.links}
    words = [*_flags(recipe, links), *(source.path for source in recipe.sources), *_link_flags(recipe)]
    return [toolchain.tools.path, *with_real_paths(words, links), "-o", output]


def _check_kind(recipe: Recipe) -> None:
    is_single_object = recipe.kind == "object" and len(recipe.sources) == 1
    if recipe.kind != "shared" and not is_single_object:
        raise ArgumentError(
            f"Ascend source builds as a shared library, or one file as an object, not as {recipe.kind!r}."
        )


def _flags(recipe: Recipe, links: Mapping[str, str]) -> list[str]:
    language = ["-x", "asc"] if recipe.sources[0].name.endswith(".asc") else ["-xcce"]
    flags = [
        "-fPIC",
        "-c" if recipe.kind == "object" else "-shared",
        *language,
        f"--npu-arch={recipe.target[0]}",
        "-O2",
        f"-std={recipe.std or 'c++17'}",
        f"-I{PACKAGE_LINK}/include",
        *(_FEATURE_FLAGS[feature] for feature in recipe.features),
        *recipe.preprocessor,
        *recipe.flags,
        *recipe.host_flags,
    ]
    if PTO_LINK in links:  # Last, so that a project's own copy of the PTO headers takes precedence.
        flags.append(f"-I{links[PTO_LINK]}/include")
    return flags


def _link_flags(recipe: Recipe) -> list[str]:
    return [*host.after_sources(list(recipe.link_flags)), *host.run_path_flags(recipe.run_paths)]


def _run_bisheng(recipe: Recipe, bisheng: Bisheng, workspace: Workspace, unit: bytes, output: str) -> None:
    name = workspace.write("unit.asc" if recipe.sources[0].name.endswith(".asc") else "unit.cpp", unit)
    flags = map(workspace.spell, _flags(recipe, workspace.links))
    workspace.run([bisheng.path, *flags, *host.DEPFILE_FLAGS, name, *_link_flags(recipe), "-o", output])
    workspace.check_against_depfile(name)
