"""Implements the Platform interface for Ascend's NPUs, whose kernels are launched by the user's host functions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit import _core
from kilnjit._devices.ascend import torch_npu
from kilnjit._devices.platform import Platform
from kilnjit._toolchains.ascend import targets

if TYPE_CHECKING:
    from kilnjit._devices.device import Device
    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import Dim3
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.formats.capture import Manifest
    from kilnjit._model.recipe import Recipe
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache


class AscendPlatform(Platform):
    name = "ascend"
    table = _core.ASCEND_TABLE
    memories = {"npu": -1}  # Must match the device type in native/core/ascend/table.h.
    noun = "an NPU"
    enter_device = staticmethod(torch_npu.on_device)

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary:
        from kilnjit._devices.ascend import runtime

        runtime.preload()
        return super().load_library(artifact, recipe)

    def open_device(self, device: int, stream: int = 0) -> Device:
        from kilnjit._devices.ascend.device import Npu

        return Npu(device)

    def current_device(self, device: int | None) -> Device | None:
        npu = torch_npu.module()
        return self.open_device(npu.current_device() if device is None else device) if npu else None

    def native_target(self, device: int | None) -> str:
        from kilnjit._devices.ascend import runtime

        return runtime.acl().soc_name()

    def about_wrong_memory(self, got: str) -> str:
        return (
            f"needs NPU memory, but got {got}. Pass x.npu(), or kilnjit.pointer(x) if only the host reads it. "
            "For the CPU simulator, load with arch='sim'."
        )

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        from kilnjit._toolchains.doctor import Check

        return [Check("npu", _describe_devices, required=False)]

    def exported_constants(self, manifest: Manifest, binary: bytes) -> tuple[str, Dim3, bool]:
        return "npu", (1, 1, 1), False


def _describe_devices() -> str:
    from kilnjit._devices.ascend import runtime

    acl = runtime.acl()
    cube, vector = acl.cores(0)
    soc = acl.soc_name()
    (target,) = targets.parse(soc, "the device")
    return f"{acl.device_count()} x {soc} ({target}), with {cube} cube and {vector} vector cores"


PLATFORM = AscendPlatform()
