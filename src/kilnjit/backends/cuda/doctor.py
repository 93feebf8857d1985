"""CUDA's lines of `kilnjit doctor`."""

from __future__ import annotations

from kilnjit.backends import Check, Recall
from kilnjit.backends.cuda import disassembler, driver, toolchain, toolkits
from kilnjit.errors import ToolchainError
from kilnjit.settings import Settings


def checks(settings: Settings, recall: Recall) -> list[Check]:
    def nvrtc() -> str:
        found = toolchain.find_nvrtc(settings, recall)
        return f"{found} at {found.library}, from {found.why}; kernels use it first"

    def nvcc() -> str:
        found = toolchain.find_nvcc(settings, recall)
        return f"{found} at {' '.join(found.command)}, from {found.why}, with {found.host}"

    def searched() -> str:
        found = [kit for kit in toolkits.search(settings) if kit.nvcc or kit.library("libnvrtc")]
        places = [f"{kit.nvcc[0] if kit.nvcc else kit.root} ({kit.why})" for kit in found]
        return f"in order of preference: {', '.join(places)}" if places else "none"

    def devices() -> str:
        found = [
            f"{driver.device_name(index)} (sm_{driver.capability(index)})" for index in range(driver.device_count())
        ]
        return f"{', '.join(found)}; the driver is for CUDA {driver.version()}"

    def sass() -> str:
        if not (found := disassembler.find("nvdisasm", settings)):
            raise ToolchainError("only .sass needs it: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm.")
        return found

    return [
        Check("toolkits", searched, True),
        Check("nvrtc", nvrtc, False),
        Check("nvcc", nvcc, bool(settings.get("CUDACXX"))),
        Check("nvdisasm", sass, False),
        Check("gpu", devices, False),
    ]
