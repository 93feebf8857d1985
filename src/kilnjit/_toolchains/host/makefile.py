"""Compiler arguments for the Makefile that is exported with a capture (a saved call), to rebuild the call's library."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit._model.recipe import Recipe, with_real_paths


def rebuild_arguments(recipe: Recipe, sources: Sequence[str]) -> list[str]:
    lang = recipe.sources[recipe.entry_source].lang
    arguments = [*common_arguments(recipe), "-g", "-fPIC", "-shared"]
    if "fast_math" in recipe.features:
        arguments.append("-ffast-math")
    arguments += host_arguments(recipe)
    arguments += ["-x", lang, *sources, "-x", "none"]
    return arguments + with_real_paths(recipe.link_flags, recipe.links)


def common_arguments(recipe: Recipe) -> list[str]:
    """Return the arguments that are the same for a host compiler and for nvcc."""
    is_c = recipe.sources[recipe.entry_source].lang == "c"
    standard = recipe.std or ("gnu17" if is_c else "c++17")
    user_flags = with_real_paths((*recipe.preprocessor, *recipe.flags), recipe.links)
    return ["-O3", f"-std={standard}", "-Iinclude", *user_flags]


def host_arguments(recipe: Recipe) -> list[str]:
    return with_real_paths((*recipe.host_flags, *recipe.cpp_flags), recipe.links)
