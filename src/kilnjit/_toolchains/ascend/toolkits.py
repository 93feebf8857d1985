"""Finds the installed CANN toolkits (Ascend's SDK), in order of preference."""

from __future__ import annotations

import os

from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError

_USUAL_ROOTS = ("/usr/local/Ascend/cann", "/usr/local/Ascend/ascend-toolkit/latest")


def toolkit_roots(settings: Settings) -> list[str]:
    named = {name: settings.get(name) for name in ("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")}
    for name, root in named.items():
        if root and not os.path.isdir(root):
            raise ToolchainError(f"{name} is {root}, which does not exist. Correct it, or unset it.")
    return [os.path.abspath(root) for root in (*named.values(), *_USUAL_ROOTS) if root and os.path.isdir(root)]
