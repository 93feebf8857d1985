"""The checks of Ascend's tools for `kilnjit doctor`."""

from __future__ import annotations

from kilnjit._system.settings import Settings
from kilnjit._toolchains.ascend import toolchain
from kilnjit._toolchains.doctor import Check
from kilnjit._toolchains.toolchain import ProbeCache
from kilnjit.errors import ToolchainError


def checks(settings: Settings, cached_probe: ProbeCache) -> list[Check]:
    def bisheng() -> str:
        found = toolchain.find_bisheng(settings, cached_probe)
        return f"{found} at {found.path}, from {found.why}"

    def pto() -> str:
        found = toolchain.find_pto(settings)
        if not found:
            raise ToolchainError("only PTO kernels for Ascend need the PTO headers. To use them, set PTO_LIB_PATH.")
        return found

    names_toolkit = bool(settings.get("ASCEND_HOME_PATH") or settings.get("ASCEND_TOOLKIT_HOME"))
    return [
        Check("bisheng", bisheng, required=names_toolkit),
        Check("pto", pto, required=bool(settings.get("PTO_LIB_PATH"))),
    ]
