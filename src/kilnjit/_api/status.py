"""Defines `stats` and `available`."""

from __future__ import annotations

from dataclasses import dataclass

from kilnjit import _devices, _toolchains
from kilnjit._build import make_recipe
from kilnjit._cache.store import Store
from kilnjit._model import sources
from kilnjit._model.options import Options
from kilnjit._model.recipe import DEVICE_CODE
from kilnjit._system import counters, settings
from kilnjit.errors import ToolchainError


@dataclass(frozen=True)
class Stats:
    """Counts of what this process has done so far."""

    compiles: int  # The sources that were compiled successfully.
    hits: int  # The binaries and object files that were found in the cache.
    misses: int  # The binaries and object files that were not found in the cache.
    loads: int
    compile_seconds: float
    measurements: int = 0  # The candidate configurations that autotuning has run.


@dataclass(frozen=True)
class Availability:
    """The result of `available`. It is truthy if a build is possible. `reason` names the compiler or the problem."""

    available: bool
    reason: str

    def __bool__(self) -> bool:
        return self.available


def stats() -> Stats:
    """Return the counts of what this process has compiled, looked up and loaded."""
    return Stats(
        compiles=len(counters.builds),
        hits=counters.hits.count,
        misses=counters.misses.count,
        loads=counters.loads.count,
        compile_seconds=sum(counters.builds),
        measurements=counters.measurements.count,
    )


def available(lang: str, *, arch: object = None) -> Availability:
    """Say whether this machine can build `lang` for the architecture `arch`. This compiles nothing."""
    origins = [sources.from_text("", lang, None)]
    options = Options().updated({"arch": arch})
    backend = _toolchains.get(sources.backend_of(origins))
    kind = DEVICE_CODE if backend.has_kernels else "shared"
    environment = settings.read()
    try:
        target = _devices.choose_target(backend.name, options.arch, environment)
        recipe = make_recipe.from_sources(kind, origins, [b""], options, environment, target)
        toolchain = _toolchains.find_toolchain(recipe, environment, Store(environment).cached_probe)
    except ToolchainError as error:
        return Availability(False, str(error))
    names = "".join(f", for {backend.spell_target(name)}" for name in target)
    return Availability(True, f"{toolchain.name} is there{names}.")
