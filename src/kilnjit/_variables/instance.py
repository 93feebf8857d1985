"""Defines the Instance, which is one loaded copy of a binary."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from collections.abc import Callable

    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import LoadedKernels
    from kilnjit._model.artifact import Artifact, EntryPoint
    from kilnjit._model.recipe import Recipe

_LOWEST_ADDRESS = 1 << 22


class Instance:
    def __init__(self, recipe: Recipe, artifact: Artifact, module: LoadedLibrary | LoadedKernels) -> None:
        self.recipe = recipe
        self.artifact = artifact
        self.module = module
        self.is_host_code = not recipe.is_device_code
        self.within: Instance | None = None  # The host code whose kernels and variables this cubin stands for.
        # Binaries have the same meaning unless their options may define the variables differently, as macros can.
        self.meaning: object = None
        self.used: dict[str, EntryPoint] = {}  # The host functions that have been called, by their symbols.
        # It uses another instance's variables, or its own were lent or set. So it cannot serve another library.
        self.is_altered = False
        self.is_unconstructed = False  # It was loaded without its constructors. See constructors.py.
        self.may_be_unloaded = False
        self.is_unloaded = False

    @property
    def library(self) -> LoadedLibrary:
        assert self.is_host_code
        return cast("LoadedLibrary", self.module)

    @property
    def kernels(self) -> LoadedKernels:
        assert not self.is_host_code
        return cast("LoadedKernels", self.module)

    def note_integer(self, result: Any) -> Any:
        """Keep the code loaded if a function's result could be an address in it."""
        if result >= _LOWEST_ADDRESS and self.may_be_unloaded:
            self.may_be_unloaded = not _is_mapped(result)
        return result


def _is_mapped(address: int) -> bool:
    import ctypes
    import mmap

    page = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    return bool(ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), ctypes.byref(ctypes.c_char())) == 0)


class Loan:
    def __init__(self, instance: Instance, borrower: Callable[[], object], siblings: list[Instance]) -> None:
        self.instance = instance
        self.borrower = borrower  # A weak reference to the library's state.
        self.siblings = siblings  # All of that library's instances that have variables.


class Stock:
    """The instances of one binary that has variables."""

    def __init__(self) -> None:
        self.loans: list[Loan] = []
        self.loaded_count = 0
        self.stuck_count = 0  # Their libraries are gone, but they must stay loaded.


def has_variables(artifact: Artifact) -> bool:
    """Say whether a binary has variables that matter. A cubin also has each constant that its headers declare."""
    report = artifact.report
    if artifact.suffix == ".so":
        return bool(report.variables or report.variable_uses)
    return bool(report.variable_uses) or any(variable.is_state for variable in report.variables)
