"""Makes the infrequent CUDA driver calls: opening the driver, querying devices, loading modules, explaining errors.

Kernel launches are in kilnjit's C++ extension instead. CUDA is initialised only when a device is needed, so a process
can compile for an explicit arch and then fork safely.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from kilnjit import _core
from kilnjit.errors import Error, LaunchError, LoadError

# Values from cuda.h, verified by tests/call/test_abi.py.
# Device attributes:
MULTIPROCESSOR_COUNT = 16
L2_CACHE_SIZE = 38
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76
MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
MPS_ENABLED = 133
# Function attributes:
MAX_THREADS_PER_BLOCK = 0
SHARED_SIZE_BYTES = 1
NUM_REGS = 4
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
REQUIRED_CLUSTER_WIDTH = 11
REQUIRED_CLUSTER_HEIGHT = 12
REQUIRED_CLUSTER_DEPTH = 13
NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14
# A pointer attribute, a stream capture mode and a flag of cuMemHostAlloc:
POINTER_DEVICE_ORDINAL = 9
CAPTURE_MODE_RELAXED = 2
MEMHOSTALLOC_DEVICEMAP = 2
# Statuses:
ERROR_INVALID_IMAGE = 200
ERROR_NO_BINARY_FOR_GPU = 209
ERROR_UNSUPPORTED_PTX_VERSION = 222
ERROR_ILLEGAL_ADDRESS = 700

_ERROR_NOT_INITIALIZED = 3
# These statuses mean that a running kernel faulted. The driver reports such a fault at whichever call comes next.
_KERNEL_FAULTS = (700, 702, 710, 714, 715, 716, 717, 718, 719)
_LIBRARY_NAME = "libcuda.so.1"


def unavailable(missing: str | None, init_status: int) -> LoadError:
    """Return the error for an unusable driver. `missing` names what is absent, or is None if cuInit failed."""
    if missing == _LIBRARY_NAME:
        return LoadError(f"there is no NVIDIA driver here: {_LIBRARY_NAME} cannot be loaded.")
    if missing:
        return LoadError(f"the CUDA driver has no {missing}. kilnjit needs a driver for CUDA 12.0 or later.")
    message = f"no CUDA device can be used: {status_text(init_status)}."
    if init_status == _ERROR_NOT_INITIALIZED:
        message += " If a process has used CUDA, its forked children cannot use CUDA."
    return LoadError(message)


def status_text(status: int, runtime_user: int | None = None) -> str:
    """Return the name, number and description of a CUDA status.

    The driver and the CUDA runtime have separate status codes. For a runtime status, pass as `runtime_user` the dlopen
    handle of a library that links the runtime. By default, the status is treated as a driver status.
    """
    try:
        name = _status_string("GetErrorName", status, runtime_user)
        description = _status_string("GetErrorString", status, runtime_user)
    except (LoadError, AttributeError):
        return f"CUDA error {status}"
    return f"{name} ({status}): {description}" if name else f"CUDA error {status}"


def failure(status: int, action: str, error_type: type[Error] = LaunchError) -> Error:
    message = f"{action} failed with {status_text(status)}."
    if status in _KERNEL_FAULTS:
        message += " An earlier kernel caused this. KILNJIT_CHECK=1 or compute-sanitizer can find it."
    return error_type(message)


def call(name: str, *arguments: object) -> None:
    if status := getattr(_initialized_library(), name)(*arguments):
        raise failure(status, name)


def with_exceeded_limit(error: Error, function: int, device: int, block: tuple[int, ...], smem: int) -> Error:
    """If a failed launch exceeded the shared memory or thread limit, return `error` with that limit appended."""
    with contextlib.suppress(Error):
        max_threads = _function_attribute(function, MAX_THREADS_PER_BLOCK)
        static_smem = _function_attribute(function, SHARED_SIZE_BYTES)
        registers = _function_attribute(function, NUM_REGS)
        max_smem = max_shared_bytes(device) - static_smem
        if smem > max_smem:
            return LaunchError(f"{error} On this device, this kernel can have at most {max_smem} bytes for smem=.")
        threads_x, threads_y, threads_z = block
        if threads_x * threads_y * threads_z > max_threads:
            limit = f"Its launch bounds and its {registers} registers allow at most {max_threads} threads a block."
            return LaunchError(f"{error} {limit}")
    return error


def device_count() -> int:
    return _query_int("cuDeviceGetCount")


def version() -> str:
    number = _query_int("cuDriverGetVersion")  # CUDA 12.4 is 12040.
    major = number // 1000
    minor = number % 1000 // 10
    return f"{major}.{minor}"


def current_device() -> int:
    """Return the device of the current context, or 0 if there is none. This does not create a context."""
    device = c_int()
    status = _initialized_library().cuCtxGetDevice(byref(device))
    return 0 if status else device.value


def current_context() -> c_void_p:
    context = c_void_p()
    call("cuCtxGetCurrent", byref(context))
    return context


def device_attribute(device: int, attribute: int) -> int:
    return _query_int("cuDeviceGetAttribute", attribute, device)


def capability(device: int) -> int:
    """Return a device's compute capability as one number, such as 90 for 9.0."""
    major = device_attribute(device, COMPUTE_CAPABILITY_MAJOR)
    minor = device_attribute(device, COMPUTE_CAPABILITY_MINOR)
    return 10 * major + minor


def max_shared_bytes(device: int) -> int:
    return device_attribute(device, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)


def context_status() -> int:
    """Synchronize the current context. Return 0, or the status of the fault that has made the context unusable."""
    return int(_initialized_library().cuCtxSynchronize())


def allocation_around(address: int) -> range | None:
    start, size = c_uint64(), c_size_t()
    if _initialized_library().cuMemGetAddressRange_v2(byref(start), byref(size), c_uint64(address)):
        return None
    return range(start.value, start.value + size.value)


def device_in_use() -> int | None:
    """Return the current context's device, else the first with an active primary context. Never initialises CUDA."""
    if not _core.loaded_library(_LIBRARY_NAME.encode()):
        return None
    value = c_int()
    if _library().cuCtxGetDevice(byref(value)) == 0:
        return value.value
    count = c_int()
    _library().cuDeviceGetCount(byref(count))  # The count stays 0 if CUDA is not initialised.
    for device in range(count.value):
        call("cuDevicePrimaryCtxGetState", device, byref(c_int()), byref(value))
        if value.value:
            return device
    return None


def device_name(device: int) -> str:
    name = ctypes.create_string_buffer(256)
    call("cuDeviceGetName", name, len(name), device)
    return name.value.decode(errors="replace")


def has_function(name: str) -> bool:
    return hasattr(_library(), name)


def device_uuid(device: int) -> str:
    """Return the UUID in the format of CUDA_VISIBLE_DEVICES, or "" if the driver cannot report it."""
    if not has_function("cuDeviceGetUuid_v2"):
        return ""
    uuid = ctypes.create_string_buffer(16)
    call("cuDeviceGetUuid_v2", uuid, device)
    return "-".join(uuid.raw[start:end].hex() for start, end in ((0, 4), (4, 6), (6, 8), (8, 10), (10, 16)))


def is_shared_through_mps(device: int) -> bool:
    try:
        return bool(device_attribute(device, MPS_ENABLED))
    except LaunchError:  # Drivers before CUDA 12.3 lack the attribute, so look for MPS's control pipe.
        return os.path.exists(f"{os.environ.get('CUDA_MPS_PIPE_DIRECTORY', '/tmp/nvidia-mps')}/control")


def device_of(address: int) -> int:
    return _query_int("cuPointerGetAttribute", POINTER_DEVICE_ORDINAL, c_uint64(address))


def synchronize_stream(stream: int, address: int) -> None:
    """Wait for a stream, on the device that owns the memory at `address`."""
    _core.in_context(_core.CUDA_TABLE, device_of(address), lambda *_: call("cuStreamSynchronize", c_void_p(stream)))


@contextlib.contextmanager
def allowed_during_capture() -> Iterator[None]:
    """Within the `with` block, allow driver calls that are normally forbidden during CUDA graph capture.

    This is needed because a kernel is loaded at its first launch, which may happen during a capture.
    """
    mode = c_int(CAPTURE_MODE_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))


def load_module(image: bytes, what: str, targets: str, device: int) -> int:
    """Load a module into the current context. It is never unloaded, because a CUDA graph may still need it."""
    module = c_void_p()
    with allowed_during_capture():
        status = _initialized_library().cuModuleLoadData(byref(module), image)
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
    """Return the cluster shape that a kernel's source asks for, or (1, 1, 1) if it asks for none."""
    axes = (REQUIRED_CLUSTER_WIDTH, REQUIRED_CLUSTER_HEIGHT, REQUIRED_CLUSTER_DEPTH)
    return tuple(_function_attribute(function, axis) or 1 for axis in axes)


def module_variable(module: int, symbol: str) -> tuple[int, int]:
    """Return the address and size of a module's variable."""
    address = c_uint64()
    size = c_size_t()
    call("cuModuleGetGlobal_v2", byref(address), byref(size), c_void_p(module), symbol.encode())
    return address.value, size.value


def is_capturing(stream: int) -> bool:
    """Say whether synchronizing this stream or the default stream would break a CUDA graph capture."""
    capture_status = c_int()
    for handle in (stream, 0):
        failed = _initialized_library().cuStreamIsCapturing(c_void_p(handle), byref(capture_status))
        if failed or capture_status.value:
            return True
    return False


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY_NAME)
    except OSError:
        raise unavailable(_LIBRARY_NAME, 0) from None


def _initialized_library() -> ctypes.CDLL:
    if status := _library().cuInit(0):
        raise unavailable(None, status)
    return _library()


def _query_int(name: str, *arguments: object) -> int:
    """Call a driver function that writes an int through its first parameter, and return that int."""
    value = c_int()
    call(name, byref(value), *arguments)
    return value.value


def _function_attribute(function: int, attribute: int) -> int:
    return _query_int("cuFuncGetAttribute", attribute, c_void_p(function))


def _status_string(getter: str, status: int, runtime_user: int | None) -> str:
    """Call the driver's `cu<getter>` or the runtime's `cuda<getter>`. Return "" if no text is available."""
    text = c_char_p()
    if runtime_user is None:
        getattr(_library(), f"cu{getter}")(status, byref(text))
    elif address := _core.symbol_address(runtime_user, f"cuda{getter}"):
        function = ctypes.CFUNCTYPE(c_void_p, c_int)(address)
        text = c_char_p(function(status))
    return (text.value or b"").decode(errors="replace")
