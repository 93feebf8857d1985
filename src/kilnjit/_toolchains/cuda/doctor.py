"""Defines the checks that `kilnjit doctor` makes for CUDA."""

from __future__ import annotations

import contextlib

from kilnjit._devices.cuda import driver
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import disassembler, toolchain, toolkits, tools
from kilnjit._toolchains.doctor import Check
from kilnjit._toolchains.toolchain import ProbeCache
from kilnjit.errors import Error, ToolchainError


def checks(settings: Settings, cached_probe: ProbeCache) -> list[Check]:
    def nvrtc() -> str:
        found = toolchain.find_nvrtc(settings, cached_probe)
        return f"{found} at {found.library}, from {found.why}; kernels use it first"

    def nvcc() -> str:
        found = toolchain.find_nvcc(settings, cached_probe)
        return f"{found} at {' '.join(found.command)}, from {found.why}, with {found.host}"

    def found_toolkits() -> str:
        found = [kit for kit in toolkits.search(settings) if kit.nvcc or kit.library("libnvrtc")]
        places = [f"{kit.nvcc[0] if kit.nvcc else kit.root} ({kit.why})" for kit in found]
        return f"in order of preference: {', '.join(places)}" if places else "none"

    def devices() -> str:
        found = [
            f"{driver.device_name(index)} (sm_{driver.capability(index)})" for index in range(driver.device_count())
        ]
        return f"{', '.join(found)}; the driver is for CUDA {driver.version()}"

    def driver_fits() -> str:
        """Check that no compiler has a later major version than the driver, which could not run its code."""
        compilers: list[tools.Nvrtc | tools.Nvcc] = []
        for find in (toolchain.find_nvrtc, toolchain.find_nvcc):
            with contextlib.suppress(ToolchainError):
                compilers.append(find(settings, cached_probe))
        major = int(driver.version().partition(".")[0])
        too_new = [str(compiler) for compiler in compilers if compiler.version[0] > major]
        if too_new:
            raise ToolchainError(
                f"the driver is for CUDA {driver.version()}, and cannot run what is built by {' or '.join(too_new)}. "
                f"Update the driver, or use a CUDA {major} toolkit, such as pip install 'kilnjit[cuda{major}]'."
            )
        return f"for CUDA {driver.version()}, which is new enough for the compilers"

    def has_driver() -> bool:
        try:
            return driver.device_count() > 0
        except Error:
            return False

    def sass() -> str:
        found = disassembler.find("nvdisasm", settings)
        if not found:
            raise ToolchainError("only .sass needs it: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm.")
        return found

    result = [
        Check("toolkits", found_toolkits, required=True),
        Check("nvrtc", nvrtc, required=False),
        Check("nvcc", nvcc, required=bool(settings.get("CUDACXX"))),
        Check("nvdisasm", sass, required=False),
        Check("gpu", devices, required=False),
    ]
    if has_driver():
        result.append(Check("driver", driver_fits, required=True))
    return result
