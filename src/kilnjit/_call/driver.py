"""The CUDA driver calls that happen once: opening it, asking about devices, loading modules, explaining errors.

Launches are made by the call core. Nothing here runs before a device is really needed, so a process can compile for
a given arch and then fork.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import NamedTuple

from kilnjit import _core
from kilnjit._call.signature import Signature
from kilnjit.errors import Error, LaunchError, LoadError

# From cuda.h. tests/call/test_abi.py compares them.
COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 75, 76, 97
MAX_THREADS_PER_BLOCK, SHARED_SIZE_BYTES, NUM_REGS = 0, 1, 4
REQUIRED_CLUSTER_WIDTH, REQUIRED_CLUSTER_HEIGHT, REQUIRED_CLUSTER_DEPTH = 11, 12, 13
NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
POINTER_DEVICE_ORDINAL, CAPTURE_MODE_RELAXED = 9, 2
ERROR_NO_BINARY_FOR_GPU, ERROR_UNSUPPORTED_PTX_VERSION, ERROR_INVALID_IMAGE = 209, 222, 200
_ERROR_NOT_INITIALIZED = 3
_LIBRARY_NAME = "libcuda.so.1"
# Faults of a kernel that has run. The driver reports them at whichever call comes next.
_EARLIER_FAULTS = (700, 702, 710, 714, 715, 716, 717, 718, 719)


class LoadedKernel(NamedTuple):
    """A kernel in one context. native/python/plan.cpp reads these fields by name."""

    function: int  # Its CUfunction.
    grid_unit: tuple[int, ...]  # How many blocks the driver launches, along each axis, for each one in the grid.


@functools.cache
def _opened() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY_NAME)
    except OSError:
        raise unavailable(_LIBRARY_NAME, 0) from None


def _library() -> ctypes.CDLL:
    if status := _opened().cuInit(0):
        raise unavailable(None, status)
    return _opened()


def unavailable(missing: str | None, init_status: int) -> LoadError:
    """Explain why the driver cannot be used: a library or a function is missing, or else cuInit has failed."""
    if missing == _LIBRARY_NAME:
        return LoadError(f"there is no NVIDIA driver here: {_LIBRARY_NAME} cannot be loaded.")
    if missing:
        return LoadError(f"the CUDA driver has no {missing}. kilnjit needs a driver for CUDA 12.0 or later.")
    message = f"no CUDA device can be used: {status_text(init_status)}."
    if init_status == _ERROR_NOT_INITIALIZED:
        message += " A process that has used CUDA cannot fork and use it again."
    return LoadError(message)


def status_text(status: int, runtime_user: int | None = None) -> str:
    """The name and text of a driver status; or of a runtime one, given a library that links the runtime."""
    parts = []
    with contextlib.suppress(LoadError, AttributeError):
        for question in ("Name", "String"):
            text = c_char_p()
            if runtime_user is None:
                getattr(_opened(), f"cuGetError{question}")(status, byref(text))
            elif address := _core.symbol_address(runtime_user, f"cudaGetError{question}"):
                text = c_char_p(ctypes.CFUNCTYPE(c_void_p, c_int)(address)(status))
            parts.append((text.value or b"").decode(errors="replace"))
    return f"{parts[0]} ({status}): {parts[1]}" if len(parts) == 2 and parts[0] else f"CUDA error {status}"


def failure(status: int, action: str, kind: type[Error] = LaunchError) -> Error:
    earlier = " An earlier kernel caused this; compute-sanitizer can find it." * (status in _EARLIER_FAULTS)
    return kind(f"{action} failed with {status_text(status)}.{earlier}")


def call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise failure(status, name)


def _number(name: str, *arguments: object) -> int:
    value = c_int()
    call(name, byref(value), *arguments)
    return value.value


def launch_failure(
    status: int,
    signature: Signature,
    function: int,
    device: int,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    smem: int,
) -> Error:
    error = failure(status, f"{signature}\n  launching with grid={grid}, block={block} and smem={smem}")
    with contextlib.suppress(Error):
        threads, static, registers = (
            _number("cuFuncGetAttribute", attribute, c_void_p(function))
            for attribute in (MAX_THREADS_PER_BLOCK, SHARED_SIZE_BYTES, NUM_REGS)
        )
        room = _number("cuDeviceGetAttribute", MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device) - static
        if smem > room:
            return LaunchError(f"{error} This device leaves this kernel at most {room} bytes for smem=.")
        if block[0] * block[1] * block[2] > threads:
            limit = f"Its launch bounds and its {registers} registers allow at most {threads} threads a block."
            return LaunchError(f"{error} {limit}")
    return error


def device_count() -> int:
    return _number("cuDeviceGetCount")


def version() -> str:
    number = _number("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def current_device() -> int:
    """Without creating a context."""
    device = c_int()
    return 0 if _library().cuCtxGetDevice(byref(device)) else device.value


def capability(device: int) -> int:
    """90 for compute capability 9.0."""
    major = _number("cuDeviceGetAttribute", COMPUTE_CAPABILITY_MAJOR, device)
    return 10 * major + _number("cuDeviceGetAttribute", COMPUTE_CAPABILITY_MINOR, device)


def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    return name.value.decode(errors="replace")


def device_of(address: int) -> int:
    return _number("cuPointerGetAttribute", POINTER_DEVICE_ORDINAL, c_uint64(address))


def synchronize_stream(stream: int, address: int) -> None:
    _core.in_context(device_of(address), lambda *_: call("cuStreamSynchronize", c_void_p(stream)))


@contextlib.contextmanager
def allowed_during_capture() -> Iterator[None]:
    """A kernel's first launch may come while a CUDA graph is being captured."""
    mode = c_int(CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def load_module(image: bytes, what: str, targets: str, device: int) -> int:
    """Load into the current context, for good: a captured graph may still need it."""
    module = c_void_p()
    with allowed_during_capture():
        status = _library().cuModuleLoadData(byref(module), image)
    if status:
        error = failure(status, f"loading {what}, built for {targets}, on cuda:{device}", LoadError)
        if status in (ERROR_NO_BINARY_FOR_GPU, ERROR_UNSUPPORTED_PTX_VERSION, ERROR_INVALID_IMAGE):
            raise LoadError(
                f"{error} The device is sm_{capability(device)}, and its driver is for CUDA {version()}. "
                "Check arch= and KILNJIT_ARCH, and that the compiler is not newer than the driver."
            )
        raise error
    return module.value or 0


def module_function(module: int, symbol: str) -> int:
    function = c_void_p()
    with allowed_during_capture():
        call("cuModuleGetFunction", byref(function), c_void_p(module), symbol.encode())
    return function.value or 0


def required_cluster(function: int) -> tuple[int, ...]:
    """The cluster that the kernel's source asks for. One of a single block if it asks for none."""
    axes = (REQUIRED_CLUSTER_WIDTH, REQUIRED_CLUSTER_HEIGHT, REQUIRED_CLUSTER_DEPTH)
    return tuple(_number("cuFuncGetAttribute", axis, c_void_p(function)) or 1 for axis in axes)


def allow_large_clusters(function: int) -> None:
    call("cuFuncSetAttribute", c_void_p(function), NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)


def module_variable(module: int, symbol: str) -> tuple[int, int]:
    address, size = c_uint64(), c_size_t()
    call("cuModuleGetGlobal_v2", byref(address), byref(size), c_void_p(module), symbol.encode())
    return address.value, size.value


def read_memory(address: int, size: int) -> bytes:
    data = ctypes.create_string_buffer(size)
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", data, c_uint64(address), c_size_t(size))
    return data.raw


def write_memory(address: int, data: bytes) -> None:
    # A copy orders itself only with the default stream, and may return before it has landed.
    call("cuCtxSynchronize")
    call("cuMemcpyHtoD_v2", c_uint64(address), data, c_size_t(len(data)))
    call("cuCtxSynchronize")


def is_capturing(stream: int) -> bool:
    """Whether waiting for this stream, or for the default one, would break a CUDA graph's capture."""
    status = c_int()
    return any(_library().cuStreamIsCapturing(c_void_p(each), byref(status)) or status.value for each in (stream, 0))
