"""The Platform for NVIDIA GPUs. Most imports are lazy, because driver.py imports ctypes, which slows start-up."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit import _core
from kilnjit._devices.cuda import loader
from kilnjit._devices.platform import Platform
from kilnjit._toolchains.cuda import toolkits
from kilnjit.errors import Error

if TYPE_CHECKING:
    from collections.abc import Collection

    from kilnjit._devices.device import Device
    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import Dim3, LoadedKernels
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.formats.capture import Manifest
    from kilnjit._model.recipe import Recipe
    from kilnjit._model.signature import Signature
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache


class CudaPlatform(Platform):
    name = "cuda"
    table = _core.CUDA_TABLE
    memories = {"cuda": 2, "managed": 13}
    runs_under_jax = True

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary:
        return loader.CudaLibrary(artifact, recipe)

    def load_kernels(self, artifact: Artifact, recipe: Recipe) -> LoadedKernels:
        from kilnjit._devices.cuda.kernels import CudaKernels

        return CudaKernels(artifact, recipe)

    def kernels_within(
        self, library: LoadedLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe
    ) -> LoadedKernels | None:
        from kilnjit._devices.cuda import shared_kernels

        return shared_kernels.find(library, library_artifact, artifact, recipe)

    def copy_struct(self, data: bytes, device: int) -> object:
        from kilnjit._devices.cuda import device_copies

        return device_copies.DeviceCopy(data, device)

    def copy_variable(self, source: int, destinations: Collection[int], size: int, device: int, context: int) -> None:
        from kilnjit._devices.cuda import device_copies

        device_copies.copy_variable(source, destinations, size, device, context)

    def open_device(self, device: int, stream: int = 0) -> Device:
        from kilnjit._devices.cuda.device import Gpu
        from kilnjit._devices.device import Device

        return Device() if device < 0 else Gpu(device, stream)

    def current_device(self, device: int | None) -> Device | None:
        from kilnjit._devices.cuda import driver

        device = driver.device_in_use() if device is None else device
        return None if device is None else self.open_device(device, _core.current_stream(device))

    def native_target(self, device: int | None) -> str:
        from kilnjit._devices.cuda import driver

        return str(driver.capability(driver.current_device() if device is None else device))

    def visible_targets(self) -> list[str]:
        from kilnjit._devices.cuda import driver

        try:
            return [self.native_target(device) for device in range(driver.device_count())]
        except Error:  # There is no driver, or no GPU.
            return []

    def multiprocessor_count(self, device: int) -> int:
        from kilnjit._devices.cuda import driver

        return driver.device_attribute(device if device >= 0 else driver.current_device(), driver.MULTIPROCESSOR_COUNT)

    def failure(self, status: int, action: str) -> Error:
        from kilnjit._devices.cuda import driver

        return driver.failure(status, action)

    def unavailable(self, status: int, missing: str | None) -> Error:
        from kilnjit._devices.cuda import driver

        return driver.unavailable(missing, status)

    def launch_failure(
        self, status: int, signature: Signature, function: int, device: int, grid: Dim3, block: Dim3, smem: int
    ) -> Error:
        from kilnjit._devices.cuda import driver

        error = super().launch_failure(status, signature, function, device, grid, block, smem)
        return driver.with_exceeded_limit(error, function, device, block, smem)

    def about_wrong_memory(self, got: str) -> str:
        return f"needs host or CUDA memory, but got {got}."

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        from kilnjit._devices.cuda import doctor

        return doctor.checks(settings, cached_probe)

    def find_sanitizer(self, settings: Settings) -> str | None:
        folders = (folder for toolkit in toolkits.search(settings) for folder in toolkit.folders("bin"))
        names = ["compute-sanitizer", *(f"{folder}/compute-sanitizer" for folder in folders)]
        return next(filter(None, map(settings.which, names)), None)

    def exported_constants(self, manifest: Manifest, binary: bytes) -> tuple[str, Dim3, bool]:
        from kilnjit._devices.cuda import clusters

        required = clusters.required(binary, manifest.symbol) if manifest.launch else clusters.Cluster()
        requested = clusters.Cluster((manifest.launch and manifest.launch.cluster) or ())
        needs_large_clusters = not (required.is_portable and requested.is_portable)
        return "gpu" if manifest.uses_device else "host", required.grid_unit, needs_large_clusters


PLATFORM = CudaPlatform()
