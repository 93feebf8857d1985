"""Ascend's lines of `kilnjit doctor`."""

from __future__ import annotations

from kilnjit.backends import Check, Recall
from kilnjit.backends.ascend import runtime, targets, toolchain
from kilnjit.errors import ToolchainError
from kilnjit.settings import Settings


def checks(settings: Settings, recall: Recall) -> list[Check]:
    def bisheng() -> str:
        found = toolchain.find_bisheng(settings, recall)
        return f"{found} at {found.path}, from {found.why}"

    def pto() -> str:
        if not (found := toolchain.find_pto(settings)):
            raise ToolchainError("only PTO kernels for Ascend need it: set PTO_LIB_PATH.")
        return found

    def npus() -> str:
        acl = runtime.acl()
        (cube, vector), soc = acl.cores(0), acl.soc_name()
        (built_as,) = targets.parse(soc, "the device")
        return f"{acl.device_count()} x {soc} ({built_as}), with {cube} cube and {vector} vector cores"

    return [
        Check("bisheng", bisheng, bool(settings.get("ASCEND_HOME_PATH") or settings.get("ASCEND_TOOLKIT_HOME"))),
        Check("pto", pto, bool(settings.get("PTO_LIB_PATH"))),
        Check("npu", npus, False),
    ]
