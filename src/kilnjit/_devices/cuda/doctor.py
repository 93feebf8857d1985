"""The GPU and driver checks of `kilnjit doctor`."""

from __future__ import annotations

import contextlib

from kilnjit._devices.cuda import driver
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import toolchain, tools
from kilnjit._toolchains.doctor import Check
from kilnjit._toolchains.toolchain import ProbeCache
from kilnjit.errors import Error, ToolchainError


def checks(settings: Settings, cached_probe: ProbeCache) -> list[Check]:
    result = [Check("gpu", _describe_devices, required=False)]
    with contextlib.suppress(Error):
        if driver.device_count():
            result.append(Check("driver", lambda: _check_driver(settings, cached_probe), required=True))
    return result


def _describe_devices() -> str:
    found = [f"{driver.device_name(index)} (sm_{driver.capability(index)})" for index in range(driver.device_count())]
    return f"{', '.join(found)}; the driver is for CUDA {driver.version()}"


def _check_driver(settings: Settings, cached_probe: ProbeCache) -> str:
    """Check that no compiler's major version is newer than the driver's. The driver could not run such code."""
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
