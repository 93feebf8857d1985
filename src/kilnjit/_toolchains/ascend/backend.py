"""Implements the Backend protocol for Ascend. Modules that only a build needs are imported at the first build."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._devices.ascend import loader, torch_npu
from kilnjit._toolchains.ascend import targets
from kilnjit._toolchains.ascend.toolchain import AscendCompiler, find_toolchain
from kilnjit._toolchains.protocol import Backend

if TYPE_CHECKING:
    from collections.abc import Sequence, Set

    from kilnjit._devices.device import Device
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.formats.capture import Manifest
    from kilnjit._model.recipe import Recipe
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.protocol import LoadedLibrary
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
    from kilnjit._toolchains.workspace import Output, Workspace

_DTYPE_NAMES = {"float16": "half", "bfloat16": "bfloat16_t"}


class AscendBackend(Backend[AscendCompiler]):
    name = "ascend"
    dtype_names = _DTYPE_NAMES
    has_targets = True
    device_kind = "npu"

    def choose_target(self, arch: str, settings: Settings, device: int | None) -> tuple[str, ...]:
        return targets.choose(arch, settings, device)

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        return targets.parse(text, origin)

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

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary:
        return loader.AscendLibrary(artifact, recipe)

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        from kilnjit._toolchains.ascend import doctor

        return doctor.checks(settings, cached_probe)

    def why_no_kernels(self) -> str:
        return "an Ascend kernel is launched by its host function, such as lib.call_kernel(...)."

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        if spaces and spaces <= {"kernel", "device"}:
            return f"{name} runs on the NPU. Call the host function that launches it, such as call_kernel."
        return None

    def open_device(self, target: str, index: int, stream: int) -> Device:
        from kilnjit._devices.ascend import device

        return device.TritonNpu(index) if target == "triton" else device.Npu(index)

    def current_device(self, index: int | None) -> Device | None:
        npu = torch_npu.module()
        return self.open_device("npu_host", npu.current_device() if index is None else index, 0) if npu else None

    def read_foreign_capture(self, folder: str) -> Manifest | None:
        from kilnjit._devices.ascend import triton_capture

        return triton_capture.read(folder)


BACKEND = AscendBackend()
