"""Implements the Backend protocol for Ascend."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._toolchains.ascend import targets
from kilnjit._toolchains.ascend.toolchain import AscendCompiler, find_toolchain
from kilnjit._toolchains.protocol import Backend
from kilnjit.errors import Error, ToolchainError

if TYPE_CHECKING:
    from collections.abc import Sequence, Set

    from kilnjit._system.settings import Settings


class AscendBackend(Backend[AscendCompiler]):
    name = "ascend"
    dtype_names = {"float16": "half", "bfloat16": "bfloat16_t"}
    find_toolchain = staticmethod(find_toolchain)
    has_targets = True

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        return targets.parse(text, origin)

    def target_without_device(self, why: Error, settings: Settings) -> tuple[str, ...]:
        raise ToolchainError(f"the NPU to build for is not known, since {why} {targets.ADVICE}") from None

    def platform_for(self, target: Sequence[str]) -> str:
        return "host" if tuple(target) == targets.SIMULATOR else self.name

    def why_no_kernels(self) -> str:
        return "an Ascend kernel is launched by its host function, such as lib.call_kernel(...)."

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        if spaces and spaces <= {"kernel", "device"}:
            return f"{name} runs on the NPU. Call the host function that launches it, such as call_kernel."
        return None


BACKEND = AscendBackend()
