"""Defines the Platform, which stands for one kind of device, such as NVIDIA's GPUs.

A Platform does the one-time work, such as loading binaries. The work of each call is done by its table of native
functions, which native/core/device_table.h describes. Memory and timing are in device.py.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from kilnjit import _core
from kilnjit._devices.host.loader import LoadedLibrary
from kilnjit.errors import CaptureError, Error, LaunchError, LoadError

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping, Set
    from contextlib import AbstractContextManager
    from typing import Protocol, TypeVar

    from kilnjit._devices.device import Device
    from kilnjit._model.artifact import Artifact
    from kilnjit._model.formats.capture import Manifest
    from kilnjit._model.recipe import Recipe
    from kilnjit._model.signature import Signature
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache

    T = TypeVar("T")
    Dim3 = tuple[int, ...]  # A number for each of x, y and z.

    class LoadedKernels(Protocol):
        """A binary of kernels, which is loaded into each context that uses it. That context must be current."""

        def kernel(self, symbol: str, device: int, context: int) -> tuple[int, Dim3]:
            """Return the `function` and the `grid_unit` of a LoadedKernel in native/core/device_table.h."""

        def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
            """Return a variable's address and size."""

        def redirect(self, locations: Mapping[str, tuple[int, int]], device: int, context: int) -> bool:
            """Make the kernels use the given address and size for each symbol. Return False if that is impossible."""

        def movable_variables(self) -> Mapping[str, int]:
            """Return the size of each variable that `redirect` may be given, by its symbol."""

        def constants(self) -> Set[str]:
            """Return the symbols of the variables that kernels can only read."""

        def is_static(self, symbol: str) -> bool:
            """Say whether a variable is private to the source that defines it."""


class Platform:
    """A subclass sets the attributes that have no value, and overrides the methods that its devices support.

    A `device` parameter is an index. Where it may be None or negative, that means the current device.
    """

    name: str
    table: int  # The address of its DeviceTable.
    memories: Mapping[str, int]  # DLPack's device type for each kind of its memory. The ordinary kind comes first.
    noun = "a device"  # For messages.
    is_host = False
    runs_under_jax = False
    # For devices that only Python can make current: it is entered around each call, and yields the current stream.
    enter_device: Callable[[int], AbstractContextManager[int]] | None = None

    @property
    def memory(self) -> str:
        return next(iter(self.memories))

    def in_context(self, device: int, work: Callable[[int, int], T], for_loading: bool = False) -> T:
        """Call `work(device, context id)` in a launch's context or, `for_loading`, in the one that holds kernels."""
        return _core.in_context(self.table, device, work, for_loading)

    def current_index(self) -> int:
        """Return the device that a launch with no arrays would use."""
        return self.in_context(-1, lambda device, _context: device)

    # Loading

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary:
        return LoadedLibrary(artifact, recipe)

    def load_kernels(self, artifact: Artifact, recipe: Recipe) -> LoadedKernels:
        raise LoadError(f"the {self.name} platform has no kernels to load.")

    def kernels_within(
        self, library: LoadedLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe
    ) -> LoadedKernels | None:
        """Return the copy of an artifact's kernels that a host library contains, if it has one."""
        return None

    def copy_struct(self, data: bytes, device: int) -> Any:
        """Copy a struct to a device. The result has the copy's `address`, which is valid for as long as it lives."""
        raise LaunchError(f"a {self.name} kernel cannot take a struct through a pointer.")

    def copy_variable(self, source: int, destinations: Collection[int], size: int, device: int, context: int) -> None:
        """Wait for the current context's work, and then copy a variable to other binaries' copies of it."""
        raise LoadError(f"{self.name} kernels cannot share variables between binaries.")

    # Devices

    def open_device(self, device: int, stream: int = 0) -> Device:
        """Return the device that a call works on. A negative index means that the call has no array on a device."""
        raise NotImplementedError

    def current_device(self, device: int | None) -> Device | None:
        """Open a device on its current stream. With no index, open the one in use, or return None if none is."""
        return None

    def native_target(self, device: int | None) -> str:
        """Return a device's architecture as `arch=` would name it, or raise an Error if there is no device."""
        raise NotImplementedError

    def multiprocessor_count(self, device: int) -> int | None:
        """Return what `sms` stands for in an operator."""
        return None

    # Errors. The call core uses the first three when a function of the table fails.

    def failure(self, status: int, action: str) -> Error:
        return LaunchError(f"{action} failed with status {status}.")

    def unavailable(self, status: int, missing: str | None) -> Error:
        return LoadError(f"no {self.name} device can be used.")

    def launch_failure(
        self, status: int, signature: Signature, function: int, device: int, grid: Dim3, block: Dim3, smem: int
    ) -> Error:
        return self.failure(status, f"{signature}\n  launching with grid={grid}, block={block} and smem={smem}")

    def about_wrong_memory(self, got: str) -> str:
        """Say what memory an argument needs. `got` is a phrase such as "a float32 tensor on meta"."""
        return f"needs {self.name} memory, but got {got}."

    # Tools

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        return []

    def find_sanitizer(self, settings: Settings) -> str | None:
        """Return the path of the program that finds bad accesses on these devices."""
        return None

    def read_foreign_capture(self, folder: str) -> Manifest | None:
        """Read a capture that another tool has made for these devices, if the folder has one."""
        return None

    def exported_constants(self, manifest: Manifest, binary: bytes) -> tuple[str, Dim3, bool]:
        """Return an exported program's name for the device, the grid unit, and whether it needs large clusters."""
        raise CaptureError(f"a call on the {self.name} platform cannot be exported.")
