"""The Platform for plain C and C++."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit import _core, _devices
from kilnjit._devices.platform import Platform

if TYPE_CHECKING:
    from kilnjit._devices.device import Device
    from kilnjit._devices.platform import Dim3
    from kilnjit._model.formats.capture import Manifest

# Plain host code may be passed CUDA streams, managed memory and raw device pointers, so device work goes to "cuda".
_PARTNER = "cuda"


class HostPlatform(Platform):
    name = "host"
    table = _core.CUDA_TABLE
    memories = {"host": 1}
    is_host = True
    runs_under_jax = True

    def open_device(self, device: int, stream: int = 0) -> Device:
        from kilnjit._devices.device import Device

        return Device() if device < 0 else _devices.get(_PARTNER).open_device(device, stream)

    def exported_constants(self, manifest: Manifest, binary: bytes) -> tuple[str, Dim3, bool]:
        return _devices.get(_PARTNER).exported_constants(manifest, binary)


PLATFORM = HostPlatform()
