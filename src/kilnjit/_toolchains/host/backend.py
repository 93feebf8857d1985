"""The Backend for C and C++. Modules that a warm start does not need are imported at their first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._toolchains.host.toolchain import Compiler, find_toolchain
from kilnjit._toolchains.protocol import Backend

if TYPE_CHECKING:
    from collections.abc import Sequence

    from kilnjit._model.artifact import Artifact
    from kilnjit._model.recipe import Recipe
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
    from kilnjit._toolchains.workspace import Output, Workspace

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

    def find_toolchain(self, recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Compiler]:
        return find_toolchain(recipe, settings, cached_probe)

    def compile(
        self, recipe: Recipe, toolchain: Toolchain[Compiler], workspace: Workspace, objects: Sequence[Artifact]
    ) -> Output:
        from kilnjit._toolchains.host import compiler

        return compiler.compile(recipe, toolchain, workspace, objects)

    def command(self, recipe: Recipe, toolchain: Toolchain[Compiler], output: str) -> list[str]:
        from kilnjit._toolchains.host import compiler

        return compiler.command(recipe, toolchain, output)

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        from kilnjit._toolchains.host import doctor

        return doctor.checks(settings, cached_probe)

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]]:
        from kilnjit._toolchains.host import makefile

        return "CXX", makefile.rebuild_arguments(recipe, sources)


BACKEND = HostBackend()
