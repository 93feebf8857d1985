"""`stats` and `available`."""

from __future__ import annotations

from dataclasses import dataclass

from kilnjit import backends, counters, recipes, settings, sources
from kilnjit.cache.store import Store
from kilnjit.errors import ToolchainError
from kilnjit.options import Options


@dataclass(frozen=True)
class Stats:
    """What this process has done so far."""

    compiles: int  # Sources compiled with success.
    hits: int  # Binaries and objects found in the cache,
    misses: int  # and not found.
    loads: int
    compile_seconds: float


@dataclass(frozen=True)
class Availability:
    """True if the build can be done. `reason` says with what, or why not."""

    available: bool
    reason: str

    def __bool__(self) -> bool:
        return self.available


def stats() -> Stats:
    return Stats(
        len(counters.builds), len(counters.hits), len(counters.misses), len(counters.loads), sum(counters.builds)
    )


def available(lang: str, *, arch: object = None) -> Availability:
    """Whether this machine can build that language, for that device. It compiles nothing."""
    origins, options = [sources.from_text("", lang, None)], Options().updated({"arch": arch})
    environment = settings.read()
    try:
        target = recipes.target(origins, options, environment)
        recipe = recipes.prepare("cubin" if lang == "cuda" else "shared", origins, [b""], options, environment, target)
        toolchain = backends.find_toolchain(recipe, environment, Store(environment).recall)
    except ToolchainError as error:
        return Availability(False, str(error))
    names = "".join(f", for {'sm_' * (lang == 'cuda')}{name}" for name in target)
    return Availability(True, f"{toolchain.name} is there{names}.")
