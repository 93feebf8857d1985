"""Implements the Backend protocol for Ascend. Modules that only a build needs are imported at the first build."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._toolchains.ascend import targets
from kilnjit._toolchains.ascend.toolchain import AscendCompiler, find_toolchain
from kilnjit._toolchains.protocol import Backend
from kilnjit.errors import Error, ToolchainError

if TYPE_CHECKING:
    from collections.abc import Sequence, Set

    from kilnjit._model.artifact import Artifact
    from kilnjit._model.recipe import Recipe
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
    from kilnjit._toolchains.workspace import Output, Workspace

_DTYPE_NAMES = {"float16": "half", "bfloat16": "bfloat16_t"}


class AscendBackend(Backend[AscendCompiler]):
    name = "ascend"
    dtype_names = _DTYPE_NAMES
    has_targets = True

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        return targets.parse(text, origin)

    def target_without_device(self, why: Error, settings: Settings) -> tuple[str, ...]:
        raise ToolchainError(f"the NPU to build for is not known, since {why} {targets.ADVICE}") from None

    def platform_for(self, target: Sequence[str]) -> str:
        return "host" if tuple(target) == targets.SIMULATOR else self.name

    def find_toolchain(self, recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[AscendCompiler]:
        return find_toolchain(recipe, settings, cached_probe)

    def compile(
        self, recipe: Recipe, toolchain: Toolchain[AscendCompiler], workspace: Workspace, objects: Sequence[Artifact]
    ) -> Output:
        from kilnjit._toolchains.ascend import compiler

        return compiler.compile(recipe, toolchain, workspace, objects)

    def command(self, recipe: Recipe, toolchain: Toolchain[AscendCompiler], output: str) -> list[str]:
        from kilnjit._toolchains.ascend import compiler

        return compiler.command(recipe, toolchain, output)

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        from kilnjit._toolchains.ascend import doctor

        return doctor.checks(settings, cached_probe)

    def why_no_kernels(self) -> str:
        return "an Ascend kernel is launched by its host function, such as lib.call_kernel(...)."

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        if spaces and spaces <= {"kernel", "device"}:
            return f"{name} runs on the NPU. Call the host function that launches it, such as call_kernel."
        return None


BACKEND = AscendBackend()
