"""The nvcc arguments for the Makefile that `kilnjit export` writes, which rebuilds the binary of a saved call."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit._model.recipe import Recipe, with_real_paths
from kilnjit._toolchains.cuda import nvcc_command, targets
from kilnjit._toolchains.host.makefile import common_arguments, host_arguments


def rebuild_arguments(recipe: Recipe, sources: Sequence[str]) -> list[str]:
    arguments = [*common_arguments(recipe), *targets.gencodes(recipe.target, lto=False), "-lineinfo"]
    if "fast_math" in recipe.features:
        arguments.append("--use_fast_math")
    arguments += nvcc_command.for_host(host_arguments(recipe))
    if recipe.is_device_code:
        arguments += ["-fatbin", "--no-compress"]
    else:
        arguments += ["-shared", "-Xcompiler=-fPIC"]
        arguments += nvcc_command.for_linker(with_real_paths(recipe.link_flags, recipe.links))
    return [*arguments, *sources]
