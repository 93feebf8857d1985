"""Defines Platform, the interface to one kind of device, such as NVIDIA GPUs.

A Platform does the one-time work, such as loading binaries. Per-call work is done in C++ by the platform's DeviceTable
(native/core/device_table.h). Memory and timing are in device.py.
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
        """A binary of kernels, loaded separately into each context. A method's `context` must be the current one."""

        def kernel(self, symbol: str, device: int, context: int) -> tuple[int, Dim3]:
            """Return the fields `function` and `grid_unit` of a LoadedKernel (native/core/device_table.h)."""

        def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
            """Return a variable's address and size."""

        def redirect(self, locations: Mapping[str, tuple[int, int]], device: int, context: int) -> bool:
            """Point the kernels' variables at `locations`, symbol -> (address, size). Return False if impossible."""

        def movable_variables(self) -> Mapping[str, int]:
            """Map symbol to size for each variable that `redirect` can relocate."""

        def constants(self) -> Set[str]:
            """Return the symbols of the variables that kernels can only read."""

        def is_static(self, symbol: str) -> bool:
            """Say whether a variable has internal linkage, so that only its own source file can use it."""


class Platform:
    """Base class. A subclass sets `name`, `table` and `memories`, and overrides the methods that its devices support.

    A `device` parameter is an index. Unless a method says otherwise, None or a negative index means the current device.
    """

    name: str
    table: int  # The address of the platform's native DeviceTable.
    memories: Mapping[str, int]  # Maps each kind of memory to its DLPack device type. The default kind is first.
    noun = "a device"  # For messages.
    is_host = False
    runs_under_jax = False
    # Set if the DeviceTable cannot switch devices. Each call then runs inside this context manager, which makes the
    # given device current and yields that device's current stream.
    enter_device: Callable[[int], AbstractContextManager[int]] | None = None

    @property
    def memory(self) -> str:
        return next(iter(self.memories))

    def in_context(self, device: int, work: Callable[[int, int], T], for_loading: bool = False) -> T:
        """Call `work(device, context_id)` in the context used to launch kernels, or to load them if `for_loading`."""
        return _core.in_context(self.table, device, work, for_loading)

    def current_index(self) -> int:
        """Return the index of the device on which a kernel with no array arguments would be launched."""
        return self.in_context(-1, lambda device, _context: device)

    # Loading

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary:
        return LoadedLibrary(artifact, recipe)

    def load_kernels(self, artifact: Artifact, recipe: Recipe) -> LoadedKernels:
        raise LoadError(f"the {self.name} platform has no kernels to load.")

    def kernels_within(
        self, library: LoadedLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe
    ) -> LoadedKernels | None:
        """Return the copy of `artifact`'s kernels that is embedded in the host library, or None."""
        return None

    def copy_struct(self, data: bytes, device: int) -> Any:
        """Copy a struct to a device. Return an object whose `address` stays valid while the object is alive."""
        raise LaunchError(f"a {self.name} kernel cannot take a struct through a pointer.")

    def copy_variable(self, source: int, destinations: Collection[int], size: int, device: int, context: int) -> None:
        """Wait for the current context's work, then copy a variable's value to its duplicates in other binaries."""
        raise LoadError(f"{self.name} kernels cannot share variables between binaries.")

    # Devices

    def open_device(self, device: int, stream: int = 0) -> Device:
        """Return the device that a call works on. A negative index means that the call has no array on a device."""
        raise NotImplementedError

    def current_device(self, device: int | None) -> Device | None:
        """Open a device with its current stream. For `device=None`, open the device in use, if any, or return None."""
        return None

    def native_target(self, device: int | None) -> str:
        """Return a device's architecture as `arch=` would name it, or raise an Error if there is no device."""
        raise NotImplementedError

    def visible_targets(self) -> list[str]:
        """Return the `native_target` of each device that this process can use. Return [] if that is not known."""
        return []

    def multiprocessor_count(self, device: int) -> int | None:
        """Return the device's multiprocessor count, which expressions in `kilnjit.op` can use as `sms`."""
        return None

    # Errors. kilnjit's C++ core calls the first three methods below when a DeviceTable function fails.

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
        """Return the path of this platform's memory checker, such as compute-sanitizer, or None."""
        return None

    def read_foreign_capture(self, folder: str) -> Manifest | None:
        """Read a capture (a saved call) made by another tool, such as Triton. Return None if the folder has none."""
        return None

    def exported_constants(self, manifest: Manifest, binary: bytes) -> tuple[str, Dim3, bool]:
        """Return what a capture needs in order to be exported as a C++ program.

        That is (device name, the kernel's `grid_unit`, whether its cluster size exceeds CUDA's portable limit).
        """
        raise CaptureError(f"a call on the {self.name} platform cannot be exported.")
