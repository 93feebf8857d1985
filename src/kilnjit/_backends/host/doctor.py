"""The checks that the host back end adds to `kilnjit doctor`."""

from __future__ import annotations

from kilnjit._backends.doctor import Check
from kilnjit._backends.host import toolchain
from kilnjit._backends.toolchain import ProbeCache
from kilnjit._system.settings import Settings


def checks(settings: Settings, cached_probe: ProbeCache) -> list[Check]:
    def describe_compiler(only_c: bool) -> str:
        found = toolchain.find_compiler(settings, cached_probe, [], "", only_c)
        return f"{found} at {' '.join(found.command)}, from {found.why}"

    return [
        Check("c++", lambda: describe_compiler(only_c=False), required=True),
        Check("c", lambda: describe_compiler(only_c=True), required=True),
    ]
