"""The host's lines of `kilnjit doctor`."""

from __future__ import annotations

from kilnjit.backends import Check, Recall
from kilnjit.backends.host import toolchain
from kilnjit.settings import Settings


def checks(settings: Settings, recall: Recall) -> list[Check]:
    def compiler(only_c: bool) -> str:
        found = toolchain.find_compiler(settings, recall, [], "", only_c)
        return f"{found} at {' '.join(found.command)}, from {found.why}"

    return [Check("c++", lambda: compiler(False), True), Check("c", lambda: compiler(True), True)]
