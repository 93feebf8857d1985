"""Builds a library so that it can use the variables of another binary of the same source. See _variables/host.py."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._cpp import scan, variables
from kilnjit._model import queries
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import GLOBAL, INDIRECT_FUNCTION, LOCAL, THREAD_LOCAL, Elf
from kilnjit._toolchains.host.toolchain import Compiler

# Code normally reaches a variable by a 32-bit offset, but another library may be loaded further away than that.
FAR_FLAGS = ["-mcmodel=large"] if os.uname().machine == "x86_64" else []
# These stop g++ from optimising callers for a static function's code, so that another binary's copy can replace it.
_GCC_FAR_FLAGS = ["-fno-ipa-ra", "-fno-ipa-vrp", "-fno-ipa-bit-cp", "-fno-ipa-stack-alignment"]
_FAILS_WITH_FAR_FLAGS = r"relocation|code model|mcmodel|impossible constraint"
_STATIC_SYMBOL = r"_Z(N\w+)?L\d+(?!\d|kilnjit_|__)|.*_GLOBAL__N_"
_STRIP_FLAGS = ("-s", "-Wl,-s", "-Wl,--strip-all", "-Wl,-x", "-Wl,--discard-all")
# clang has no -fno-ipa-reference-addressable, but it does not optimise away a variable that has an annotation.
_BEFORE_SOURCE = """#if defined(__clang__) && !defined(__CUDA_ARCH__)
#pragma clang diagnostic ignored "-Wpragma-clang-attribute"
#pragma clang attribute push(__attribute__((annotate("kilnjit"))), apply_to = variable(is_global))
#endif
"""
_AFTER_SOURCE = """#if defined(__clang__) && !defined(__CUDA_ARCH__)
#pragma clang attribute pop
#endif
#ifndef __CUDA_ARCH__
__asm__(".set %s, 0");
#endif
"""


def applies_to(recipe: Recipe) -> bool:
    is_bound_host_code = recipe.kind in ("shared", "object") and recipe.entries is not None
    return is_bound_host_code and not recipe.framework and not queries.of(recipe)


def compile_flags(recipe: Recipe, compiler: Compiler) -> list[str]:
    if not applies_to(recipe):
        return []
    flags = ["-ffunction-sections", "-fdata-sections"]  # Each reference then has a relocation.
    if compiler.brand == "gcc":
        # Keep a static variable that this binary only reads or only writes, since another binary may do the other.
        flags.append("-fno-ipa-reference-addressable")
    return flags


def link_flags(recipe: Recipe, flags: Sequence[str]) -> list[str]:
    """Return the flags of a link, changed so that the library keeps its symbols and its relocations."""
    if not applies_to(recipe):
        return list(flags)
    return [*without_stripping(recipe, flags), "-Wl,--emit-relocs", "-Wl,--no-relax"]


def without_stripping(recipe: Recipe, flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if flag not in _STRIP_FLAGS or not applies_to(recipe)]


def around(recipe: Recipe, includes: str) -> str:
    """Return a unit's includes, followed by a symbol that says which source its static variables come from."""
    if not applies_to(recipe):
        return includes
    marker = variables.UNIT_MARKER + variables.unit_of(recipe.sources[0])
    return _BEFORE_SOURCE + includes + _AFTER_SOURCE % marker


def far_flags(compiler: Compiler) -> list[str]:
    return [*FAR_FLAGS, *_GCC_FAR_FLAGS] if FAR_FLAGS and compiler.brand == "gcc" else FAR_FLAGS


def rules_out_far_flags(log: str, binary: Elf | None) -> bool:
    """Say whether the far flags cannot be used. They break a function with several versions (`target_clones`)."""
    has_versions = binary and any(symbol.type == INDIRECT_FUNCTION for symbol in binary.symbols)
    return bool(has_versions or re.search(_FAILS_WITH_FAR_FLAGS, log))


def likely_needs_far_flags(recipe: Recipe) -> bool:
    """Guess what `needs_far_flags` will say, which saves a second compile."""
    return applies_to(recipe) and scan.has_state(recipe.sources[0].text)


def needs_far_flags(recipe: Recipe, binary: Elf) -> bool:
    """Say whether the code may address a variable directly, and not through the GOT as it does an exported one."""
    if not (FAR_FLAGS and applies_to(recipe)):
        return False
    found = [symbol for symbol in variables.symbols_in(binary) if symbol.type != THREAD_LOCAL]
    is_optimised_as_a_whole = "lto" in recipe.features
    if any(symbol.binding == LOCAL or symbol.other or is_optimised_as_a_whole for symbol in found):
        return True
    # An exported variable may hold the address of a static constant or function.
    has_own_variable = any(symbol.binding == GLOBAL for symbol in found)
    return has_own_variable and any(re.match(_STATIC_SYMBOL, symbol.name) for symbol in binary.symbols)
