"""Flags that let a library use the variables of another binary built from the same source. See _variables/host.py."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from kilnjit._cpp import scan, variables
from kilnjit._model import queries
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import GLOBAL, INDIRECT_FUNCTION, LOCAL, THREAD_LOCAL, Elf
from kilnjit._toolchains.host.toolchain import Compiler

# The "far flags" select 64-bit addresses. The usual 32-bit offsets may not reach a variable in another library.
FAR_FLAGS = ["-mcmodel=large"] if os.uname().machine == "x86_64" else []
# At load time, another binary's copy may replace a static function. So g++ must not optimise callers based on its body.
_GCC_FAR_FLAGS = ["-fno-ipa-ra", "-fno-ipa-vrp", "-fno-ipa-bit-cp", "-fno-ipa-stack-alignment"]
_FAILS_WITH_FAR_FLAGS = r"relocation|code model|mcmodel|impossible constraint"
_STATIC_SYMBOL = r"_Z(N\w+)?L\d+(?!\d|kilnjit_|__)|.*_GLOBAL__N_"
_STRIP_FLAGS = ("-s", "-Wl,-s", "-Wl,--strip-all", "-Wl,-x", "-Wl,--discard-all")
# Stops clang from optimising away globals, by annotating each one. For g++, `compile_flags` does this with a flag.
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
    flags = ["-ffunction-sections", "-fdata-sections"]  # Each reference to a symbol then has a relocation.
    if compiler.brand == "gcc":
        # Keep static variables that this binary only reads or only writes. Another binary may write or read them.
        flags.append("-fno-ipa-reference-addressable")
    return flags


def link_flags(recipe: Recipe, flags: Sequence[str]) -> list[str]:
    """Return the link flags, changed so that the library keeps its symbols and relocations."""
    if not applies_to(recipe):
        return list(flags)
    return [*without_stripping(recipe, flags), "-Wl,--emit-relocs", "-Wl,--no-relax"]


def without_stripping(recipe: Recipe, flags: Sequence[str]) -> list[str]:
    return [flag for flag in flags if flag not in _STRIP_FLAGS or not applies_to(recipe)]


def around(recipe: Recipe, includes: str) -> str:
    """Wrap the #include lines in clang's pragmas, and add a symbol that says which source owns the static variables."""
    if not applies_to(recipe):
        return includes
    marker = variables.UNIT_MARKER + variables.unit_of(recipe.sources[0])
    return _BEFORE_SOURCE + includes + _AFTER_SOURCE % marker


def far_flags(compiler: Compiler) -> list[str]:
    return [*FAR_FLAGS, *_GCC_FAR_FLAGS] if FAR_FLAGS and compiler.brand == "gcc" else FAR_FLAGS


def rules_out_far_flags(log: str, binary: Elf | None) -> bool:
    """Say whether the far flags caused the error in `log`, or would break a `target_clones` function in `binary`."""
    has_versions = binary and any(symbol.type == INDIRECT_FUNCTION for symbol in binary.symbols)
    return bool(has_versions or re.search(_FAILS_WITH_FAR_FLAGS, log))


def likely_needs_far_flags(recipe: Recipe) -> bool:
    """Predict `needs_far_flags` from the source text. A correct prediction saves a second compile."""
    return applies_to(recipe) and scan.has_state(recipe.sources[0].text)


def needs_far_flags(recipe: Recipe, binary: Elf) -> bool:
    """Say whether the code may access a variable by a 32-bit offset. Exported variables are safe: they use the GOT."""
    if not (FAR_FLAGS and applies_to(recipe)):
        return False
    found = [symbol for symbol in variables.symbols_in(binary) if symbol.type != THREAD_LOCAL]
    is_optimised_as_a_whole = "lto" in recipe.features
    if any(symbol.binding == LOCAL or symbol.other or is_optimised_as_a_whole for symbol in found):
        return True
    # An exported variable may hold the address of a static constant or function.
    has_own_variable = any(symbol.binding == GLOBAL for symbol in found)
    return has_own_variable and any(re.match(_STATIC_SYMBOL, symbol.name) for symbol in binary.symbols)
