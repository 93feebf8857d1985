"""Builds Ascend source with bisheng, or hands it to the simulator's build."""

from __future__ import annotations

import os
from collections.abc import Sequence

from kilnjit.artifact import Artifact
from kilnjit.backends import Output, Toolchain, binding
from kilnjit.backends.ascend import simulator
from kilnjit.backends.ascend.targets import SIMULATOR
from kilnjit.backends.ascend.toolchain import PTO_LINK
from kilnjit.backends.host import compiler as host
from kilnjit.backends.host.toolchain import PACKAGE_LINK
from kilnjit.backends.workspace import Workspace
from kilnjit.elf import Elf, read_elf
from kilnjit.errors import ArgumentError
from kilnjit.recipe import Recipe, with_real_paths


def compile(recipe: Recipe, toolchain: Toolchain, workspace: Workspace, objects: Sequence[Artifact]) -> Output:
    _check_kind(recipe)
    output = "output" + host.SUFFIXES[recipe.kind]
    if objects and recipe.target == SIMULATOR:
        return host.link(recipe, toolchain.tools, workspace, objects)
    if objects:
        names = [workspace.write(f"part{index}.o", part.binary) for index, part in enumerate(objects)]
        linking = ["-fPIC", "-shared", "--cce-fatobj-link", *names, *_libraries(recipe)]
        workspace.run([toolchain.tools.path, *linking, "-o", output])
        workspace.expect_reads(names)
        workspace.inherit(objects)
        return host.output(recipe, workspace, output)
    build = simulator.build if recipe.target == SIMULATOR else _run_bisheng

    def attempt(head: str, bindings: str) -> tuple[None, Elf | None]:
        workspace.log = ""
        workspace.commands.clear()
        build(recipe, toolchain, workspace, os.fsencode(head + bindings), output)
        return None, read_elf(workspace.read(output))

    binding.compile_bound(recipe, workspace.spell(recipe.sources[0].path), attempt, workspace)
    return host.output(recipe, workspace, output)


def command(recipe: Recipe, toolchain: Toolchain, output: str) -> list[str]:
    _check_kind(recipe)
    if recipe.target == SIMULATOR:
        raise ArgumentError("the simulator's build has no single command, since its launches are rewritten on the way.")
    words = [*_flags(recipe, toolchain), *(source.path for source in recipe.sources), *_libraries(recipe)]
    return [toolchain.tools.path, *with_real_paths(words, {**recipe.anchors, **toolchain.anchors}), "-o", output]


def _check_kind(recipe: Recipe) -> None:
    if recipe.kind != "shared" and (recipe.kind, len(recipe.sources)) != ("object", 1):
        raise ArgumentError(
            f"Ascend source builds as a shared library, or one file as an object, not as {recipe.kind!r}."
        )


def _flags(recipe: Recipe, toolchain: Toolchain) -> list[str]:
    language = ["-x", "asc"] if recipe.sources[0].name.endswith(".asc") else ["-xcce"]
    extras = {"fast_math": ["-ffast-math"], "lineinfo": ["-g"], "debug": ["-g"], "lto": ["-flto"]}
    return [
        "-fPIC",
        "-c" if recipe.kind == "object" else "-shared",
        *language,
        f"--npu-arch={recipe.target[0]}",
        "-O2",
        f"-std={recipe.std or 'c++17'}",
        f"-I{PACKAGE_LINK}/include",
        *(flag for feature in recipe.features for flag in extras[feature]),
        *recipe.preprocessor,
        *recipe.flags,
        *recipe.host_flags,
        # A project's own copy of PTO, among its include folders, comes before the toolkit's.
        *([f"-I{toolchain.anchors[PTO_LINK]}/include"] if PTO_LINK in toolchain.anchors else []),
    ]


def _libraries(recipe: Recipe) -> list[str]:
    flags = [*recipe.link_flags, *host.run_path_flags(recipe.run_paths)]
    return ["-x", "none", *flags] if any(flag[0] != "-" for flag in recipe.link_flags) else flags


def _run_bisheng(recipe: Recipe, toolchain: Toolchain, workspace: Workspace, unit: bytes, output: str) -> None:
    name = workspace.write("unit.asc" if recipe.sources[0].name.endswith(".asc") else "unit.cpp", unit)
    flags = map(workspace.spell, _flags(recipe, toolchain))
    workspace.run([toolchain.tools.path, *flags, *host.DEPFILE_FLAGS, name, *_libraries(recipe), "-o", output])
    workspace.check_against_depfile(name)
