"""The checks that the host back end adds to `kilnjit doctor`."""

from __future__ import annotations

from kilnjit._system.settings import Settings
from kilnjit._toolchains.doctor import Check
from kilnjit._toolchains.host import toolchain
from kilnjit._toolchains.toolchain import ProbeCache


def checks(settings: Settings, cached_probe: ProbeCache) -> list[Check]:
    def describe_compiler(only_c: bool) -> str:
        found = toolchain.find_compiler(settings, cached_probe, [], "", only_c)
        return f"{found} at {' '.join(found.command)}, from {found.why}"

    return [
        Check("c++", lambda: describe_compiler(only_c=False), required=True),
        Check("c", lambda: describe_compiler(only_c=True), required=True),
    ]
