"""The Python side of the stand-in driver, and arrays that claim to be on its devices."""

import ctypes
import json
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np

from kilnjit._system import settings
from kilnjit._toolchains.cuda import toolkits

DEVICES = "90,90,80"


def cuda_include():
    toolkit = next(toolkit for toolkit in toolkits.search(settings.read()) if toolkit.has_header("cuda.h"))
    return next(folder for folder in toolkit.includes if Path(folder, "cuda.h").exists())


def build(folder):
    path = Path(folder, "libcuda.so.1")
    source = Path(__file__).with_name("libcuda.cpp")
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["g++", *flags, "-isystem", cuda_include(), source, "-o", path], check=True)
    return path


class Driver:
    def __init__(self, path):
        self.folder = str(Path(path).parent)
        self.library = ctypes.CDLL(str(path))
        self.library.stand_in_take_events.restype = ctypes.c_char_p

    def events(self, call=None):
        """What has happened since the last look."""
        events = [json.loads(line) for line in self.library.stand_in_take_events().splitlines()]
        for event in events:
            event["arguments"] = [bytes(argument) for argument in event.get("arguments", [])]
        return [event for event in events if call in (None, event["call"])]

    def launch(self):
        (event,) = self.events("launch")
        return event

    def pin(self, array):
        self.library.stand_in_pin(ctypes.c_size_t(array.ctypes.data), ctypes.c_size_t(array.nbytes))


class DeviceArray:
    """Host memory behind a DLPack capsule that names a CUDA device."""

    def __init__(self, array, device=0, kind=2):
        self.array, self.device, self.kind = array, device, kind
        self.dtype, self.shape, self.strides = array.dtype, array.shape, array.strides
        self.address = array.ctypes.data
        self.streams = []

    def __array_namespace__(self):
        return _Namespace()

    def __setitem__(self, index, value):
        self.array[index] = getattr(value, "array", value)

    def __dlpack_device__(self):
        return self.kind, self.device

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        is_bfloat16 = self.dtype == ml_dtypes.bfloat16  # NumPy cannot export that, so its type code is set below.
        capsule = (self.array.view("float16") if is_bfloat16 else self.array).__dlpack__(max_version=max_version)
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        tensor = get(capsule, b"dltensor_versioned") + 32 if max_version else get(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = self.kind, self.device
        if is_bfloat16:
            ctypes.c_uint8.from_address(tensor + 20).value = 4
        return capsule


class _Namespace:
    """As much of the array API as an operator needs to make its outputs."""

    def __getattr__(self, dtype):
        return np.dtype(getattr(ml_dtypes, dtype, dtype))

    def empty(self, shape, dtype, device):
        return DeviceArray(np.full(shape, 7, dtype), device)


def on_device(shape, dtype="float32", device=0):
    return DeviceArray(np.zeros(shape, dtype), device)


def claiming_device(tensor, index):
    """A torch tensor in host memory, with the device that it records overwritten."""
    implementation = (ctypes.c_ubyte * 176).from_address(tensor._cdata)
    at = bytes(implementation).rindex(b"\x00\xff\x01")  # Its kind, its index, and that it has one.
    implementation[at : at + 2] = 1, index
    assert str(tensor.device) == f"cuda:{index}"
    return tensor


class Stream:
    def __init__(self, handle):
        self.handle = handle

    def __cuda_stream__(self):
        return 0, self.handle
