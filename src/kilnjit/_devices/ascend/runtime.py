"""Wraps Ascend's two runtime libraries: ACL, and the lower-level libruntime, used to launch Triton's binaries."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any, ClassVar

from kilnjit._devices.ascend import torch_npu
from kilnjit._system import settings
from kilnjit._toolchains.ascend import toolkits
from kilnjit.errors import LaunchError, LoadError

# tests/toolchains/ascend compares these constants, and ACL's prototypes, with CANN's headers.
REPEAT_INITIALIZE = 100002
AI_CORE_NUM = 0
VECTOR_CORE_NUM = 1
HOST_TO_DEVICE = 1
DEVICE_TO_HOST = 2
MALLOC_HUGE_FIRST = 0
MAGIC_ELF_AICORE = 0x43554245
MAGIC_ELF_VECTOR_CORE = 0x41415246
MEANINGS = {
    107001: "there is no such device",
    207001: "the device is out of memory",
    507014: "an AI core timed out",
    507015: "an AI core faulted, as on an access out of bounds",
}

_MEMORY_TYPE_HBM = 2
_Handle = POINTER(c_void_p)


@functools.cache
def acl() -> Acl:
    """Return the process-wide Acl object. The first call initialises ACL."""
    return Acl()


def preload() -> None:
    """Load libruntime first, if installed. Kernel libraries depend on it, but have no RPATH that would find it."""
    with contextlib.suppress(LoadError):
        _open("libruntime.so")


class _Runtime:
    """Base class with the operations that ACL and libruntime have in common.

    `NAMES` maps each operation to the library's function name. `PROTOTYPES` maps function names to parameter types.
    """

    PROTOTYPES: ClassVar[dict[str, tuple[Any, ...]]]
    NAMES: ClassVar[dict[str, str]]

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def _status(self, name: str, *arguments: object) -> int:
        try:
            function = ctypes.CFUNCTYPE(c_int32, *self.PROTOTYPES[name])((name, self._library))
        except AttributeError:
            raise LoadError(f"{self._library._name} has no {name}. Upgrade CANN.") from None
        return int(function(*arguments))

    def _call(self, name: str, *arguments: object) -> None:
        status = self._status(name, *arguments)
        if status:
            meaning = f": {MEANINGS[status]}" if status in MEANINGS else ""
            raise LaunchError(f"{name} failed with error {status}{meaning}.")

    def _handle(self, name: str, *arguments: object) -> int:
        """Call a function that writes a handle through its first parameter, and return the handle."""
        handle = c_void_p()
        self._call(name, byref(handle), *arguments)
        return handle.value or 0

    def set_device(self, device: int) -> None:
        self._call(self.NAMES["set_device"], device)

    def synchronize(self, stream: int) -> None:
        self._call(self.NAMES["synchronize"], stream)

    def free(self, address: int) -> None:
        self._call(self.NAMES["free"], address)

    def copy_in(self, address: int, host: int, size: int) -> None:
        self._call(self.NAMES["copy"], address, size, host, size, HOST_TO_DEVICE)

    def copy_out(self, host: int, address: int, size: int) -> None:
        self._call(self.NAMES["copy"], host, size, address, size, DEVICE_TO_HOST)


class Acl(_Runtime):
    PROTOTYPES: ClassVar = {
        "aclInit": (c_char_p,),
        "aclGetDeviceCapability": (c_uint32, c_int, POINTER(c_int64)),
        "aclrtGetDeviceCount": (POINTER(c_uint32),),
        "aclrtSetDevice": (c_int32,),
        "aclrtCreateStream": (_Handle,),
        "aclrtSynchronizeStream": (c_void_p,),
        "aclrtMalloc": (_Handle, c_size_t, c_int),
        "aclrtFree": (c_void_p,),
        "aclrtMemcpy": (c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    }
    NAMES: ClassVar = {
        "set_device": "aclrtSetDevice",
        "synchronize": "aclrtSynchronizeStream",
        "free": "aclrtFree",
        "copy": "aclrtMemcpy",
    }

    def __init__(self) -> None:
        if npu := torch_npu.module():
            npu.current_device()  # Let torch_npu initialise ACL first, with torch_npu's own settings.
        super().__init__(_open("libascendcl.so", "libacl_rt.so"))
        status = self._status("aclInit", None)
        if status not in (0, REPEAT_INITIALIZE):
            raise LoadError(f"no NPU can be used: aclInit failed with error {status}.")

    def device_count(self) -> int:
        count = c_uint32()
        self._call("aclrtGetDeviceCount", byref(count))
        return count.value

    def soc_name(self) -> str:
        name: bytes | None = ctypes.CFUNCTYPE(c_char_p)(("aclrtGetSocName", self._library))()
        if not name:
            raise LoadError("no NPU can be used: aclrtGetSocName gave no name.")
        return name.decode(errors="replace")

    def cores(self, device: int) -> tuple[int, int]:
        """Return the device's numbers of cube cores and of vector cores."""
        cube, vector = c_int64(), c_int64()
        self._call("aclGetDeviceCapability", device, AI_CORE_NUM, byref(cube))
        self._call("aclGetDeviceCapability", device, VECTOR_CORE_NUM, byref(vector))
        return cube.value, vector.value

    def create_stream(self) -> int:
        return self._handle("aclrtCreateStream")

    def allocate(self, size: int) -> int:
        return self._handle("aclrtMalloc", max(size, 1), MALLOC_HUGE_FIRST)  # ACL refuses a size of 0.


class _RtDevBinary(ctypes.Structure):
    _fields_ = (("magic", c_uint32), ("version", c_uint32), ("data", c_char_p), ("length", c_uint64))


class Rt(_Runtime):
    PROTOTYPES: ClassVar = {
        "rtSetDevice": (c_int32,),
        "rtStreamCreate": (_Handle, c_int32),
        "rtStreamSynchronize": (c_void_p,),
        "rtMalloc": (_Handle, c_uint64, c_uint32, c_uint16),
        "rtFree": (c_void_p,),
        "rtMemcpy": (c_void_p, c_uint64, c_void_p, c_uint64, c_int),
        "rtDevBinaryRegister": (POINTER(_RtDevBinary), _Handle),
        "rtFunctionRegister": (c_void_p, c_void_p, c_char_p, c_char_p, c_uint32),
        "rtKernelLaunch": (c_void_p, c_uint32, c_char_p, c_uint32, c_void_p, c_void_p),
        "rtGetC2cCtrlAddr": (POINTER(c_uint64), POINTER(c_uint32)),
    }
    NAMES: ClassVar = {
        "set_device": "rtSetDevice",
        "synchronize": "rtStreamSynchronize",
        "free": "rtFree",
        "copy": "rtMemcpy",
    }

    def __init__(self) -> None:
        super().__init__(_open("libruntime.so"))
        self._registered: list[object] = []  # Kept alive because libruntime holds pointers into them.

    def create_stream(self) -> int:
        return self._handle("rtStreamCreate", 0)

    def allocate(self, size: int) -> int:
        return self._handle("rtMalloc", max(size, 1), _MEMORY_TYPE_HBM, 0)

    def ffts_address(self) -> int:
        address = c_uint64()
        self._call("rtGetC2cCtrlAddr", byref(address), byref(c_uint32()))
        return address.value

    def load_kernel(self, image: bytes, name: str, vector_only: bool) -> int:
        """Register a kernel, and return its "stub", the id that `launch` takes. Any unique address works as a stub."""
        magic = MAGIC_ELF_VECTOR_CORE if vector_only else MAGIC_ELF_AICORE
        binary = _RtDevBinary(magic, 0, image, len(image))
        stub = ctypes.addressof(binary)
        stub_name = f"{name}_{stub:x}".encode()
        kernel_name = name.encode()
        self._registered += [binary, stub_name, kernel_name]
        handle = c_void_p()
        self._call("rtDevBinaryRegister", byref(binary), byref(handle))
        self._call("rtFunctionRegister", handle, stub, stub_name, kernel_name, 0)
        return stub

    def launch(self, stub: int, blocks: int, arguments: bytes, stream: int) -> None:
        self._call("rtKernelLaunch", stub, blocks, arguments, len(arguments), None, stream)


def _open(*names: str) -> ctypes.CDLL:
    """Load the first of the named libraries that is found on the dynamic loader's search path or in a CANN toolkit."""
    folders = ["", *(f"{root}/lib64/" for root in toolkits.toolkit_roots(settings.read()))]
    reason = ""
    for folder in folders:
        for name in names:
            path = folder + name
            try:
                return ctypes.CDLL(path)
            except OSError as error:
                # dlopen has no error codes, so use the message to distinguish a missing file from a broken one.
                is_absent = str(error).startswith(f"{path}: cannot open")
                if not is_absent and not reason:
                    reason = f" ({error})"
    raise LoadError(f"there is no Ascend runtime here: {names[0]} cannot be loaded{reason}.")
