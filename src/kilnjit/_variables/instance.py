"""Defines the Instance, which is one loaded copy of a binary. A *library* here is a `kilnjit.Library`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from collections.abc import Callable

    from kilnjit._devices.host.loader import LoadedLibrary
    from kilnjit._devices.platform import LoadedKernels
    from kilnjit._model.artifact import Artifact, EntryPoint
    from kilnjit._model.recipe import Recipe

_LOWEST_ADDRESS = 1 << 22  # No binary is loaded below this address.
_HIGHEST_ADDRESS = 1 << 56


class Instance:
    def __init__(self, recipe: Recipe, artifact: Artifact, module: LoadedLibrary | LoadedKernels) -> None:
        self.recipe = recipe
        self.artifact = artifact
        self.module = module
        self.is_host_code = not recipe.is_device_code
        # If this instance's kernels run from the device code that is embedded in a host binary: that binary's instance.
        self.within: Instance | None = None
        self.meaning: object = None  # The build options, such as macros, that can change a variable's type or value.
        self.used: dict[str, EntryPoint] = {}  # The host functions that have been called, by their symbols.
        # True once a variable is written or shared with another instance. Another library then cannot reuse `self`.
        self.is_altered = False
        self.is_unconstructed = False  # Loaded without running its constructors. See constructors.py.
        self.may_be_unloaded = False
        self.is_unloaded = False
        self.owner: Callable[[], object] = lambda: None  # A weak reference to the library's LibraryState.
        self.siblings: list[Instance] = []  # The same library's instances that have variables, including this one.

    @property
    def library(self) -> LoadedLibrary:
        assert self.is_host_code
        return cast("LoadedLibrary", self.module)

    @property
    def kernels(self) -> LoadedKernels:
        assert not self.is_host_code
        return cast("LoadedKernels", self.module)

    def note_integer(self, result: Any) -> Any:
        """Return a call's `result` unchanged. If that integer may point into this instance, forbid unloading."""
        if self.may_be_unloaded and may_be_address(result):
            self.may_be_unloaded = False
        return result


def may_be_address(number: int) -> bool:
    """Say whether this process has a mapping at `number`. A GPU's memory has one too."""
    if not _LOWEST_ADDRESS <= number < _HIGHEST_ADDRESS:
        return False
    import ctypes
    import mmap

    page = ctypes.c_void_p(number - number % mmap.PAGESIZE)
    return bool(ctypes.CDLL(None).mincore(page, ctypes.c_size_t(1), ctypes.byref(ctypes.c_char())) == 0)


class InstancePool:
    """All loaded instances of one binary, across libraries. Only binaries with variables have a pool."""

    def __init__(self) -> None:
        self.instances: list[Instance] = []  # In use, or free for reuse.
        self.loaded_count = 0
        self.stuck_count = 0  # Instances of garbage collected libraries that can be neither reused nor unloaded.


def has_variables(artifact: Artifact) -> bool:
    """Say whether a binary has global or static variables. In device code, unused header constants do not count."""
    report = artifact.report
    if artifact.suffix == ".so":
        return bool(report.variables or report.variable_uses)
    return bool(report.variable_uses) or any(variable.is_state for variable in report.variables)
