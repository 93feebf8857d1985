"""The checks of CUDA's tools for `kilnjit doctor`."""

from __future__ import annotations

from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import disassembler, toolchain, toolkits
from kilnjit._toolchains.doctor import Check
from kilnjit._toolchains.toolchain import ProbeCache
from kilnjit.errors import ToolchainError


def checks(settings: Settings, cached_probe: ProbeCache) -> list[Check]:
    def nvrtc() -> str:
        found = toolchain.find_nvrtc(settings, cached_probe)
        return f"{found} at {found.library}, from {found.why}; preferred to nvcc for kernels"

    def nvcc() -> str:
        found = toolchain.find_nvcc(settings, cached_probe)
        return f"{found} at {' '.join(found.command)}, from {found.why}, with {found.host}"

    def found_toolkits() -> str:
        found = [kit for kit in toolkits.search(settings) if kit.nvcc or kit.library("libnvrtc")]
        places = [f"{kit.nvcc[0] if kit.nvcc else kit.root} ({kit.why})" for kit in found]
        return f"in order of preference: {', '.join(places)}" if places else "none"

    def sass() -> str:
        found = disassembler.find("nvdisasm", settings)
        if not found:
            raise ToolchainError("needed only to disassemble: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm.")
        return found

    return [
        Check("toolkits", found_toolkits, required=True),
        Check("nvrtc", nvrtc, required=False),
        Check("nvcc", nvcc, required=bool(settings.get("CUDACXX"))),
        Check("nvdisasm", sass, required=False),
    ]
