"""The Backend for C and C++. Modules that a cache hit does not need are imported at their first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._toolchains.host.toolchain import Compiler, find_toolchain
from kilnjit._toolchains.protocol import Backend

if TYPE_CHECKING:
    from collections.abc import Sequence

    from kilnjit._model.recipe import Recipe

_DTYPE_NAMES = {
    "float16": "_Float16",
    "bfloat16": "__bf16",
    "longdouble": "long double",
    "complex64": "std::complex<float>",
    "complex128": "std::complex<double>",
}


class HostBackend(Backend[Compiler]):
    name = "host"
    dtype_names = _DTYPE_NAMES
    find_toolchain = staticmethod(find_toolchain)

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]]:
        from kilnjit._toolchains.host import makefile

        return "CXX", makefile.rebuild_arguments(recipe, sources)


BACKEND = HostBackend()
