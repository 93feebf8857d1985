"""A device with memory of its own."""

import ctypes
import os
from ctypes import c_size_t, c_uint64

import numpy as np

from kilnjit import _core
from kilnjit._devices.device import Device
from kilnjit._devices.platform import Platform
from kilnjit._toolchains.doctor import Check

DEVICE_TYPE = 4
driver = ctypes.CDLL(os.environ["TOY_DRIVER"])
for function in (driver.table_address, driver.new_kernel, driver.allocate):
    function.restype = c_uint64
driver.new_kernel.argtypes = (c_uint64, c_uint64)
driver.allocate.argtypes = (c_size_t,)
driver.copy.argtypes = (c_uint64, c_uint64, c_size_t)


class Toy(Device):
    is_host = False
    platform = "toy"
    memory = "toy"

    def name(self):
        return "toy4"

    def allocate(self, memory, size):
        return driver.allocate(size)

    def copy_in(self, memory, destination, source, size):
        driver.copy(destination, source, size)

    copy_out = copy_within = copy_in


class ToyKernels:
    def __init__(self, library):
        self._library = library

    def kernel(self, symbol, device, context):
        thread = _core.symbol_address(self._library.handle, "toy_thread")
        return driver.new_kernel(self._library.find_thunk(symbol), thread), (1, 1, 1)


class ToyPlatform(Platform):
    name = "toy"
    table = driver.table_address()
    memories = {"toy": DEVICE_TYPE}

    def load_kernels(self, artifact, recipe):
        return ToyKernels(self.load_library(artifact, recipe))

    def open_device(self, device, stream=0):
        return Toy(device)

    def native_target(self, device):
        return "toy4"

    def doctor_checks(self, settings, cached_probe):
        return [Check("toy", lambda: "wound up", False)]


PLATFORM = ToyPlatform()


class ToyArray:
    """A copy of a NumPy array on the device, which it exports through DLPack."""

    def __init__(self, array):
        self._like = np.array(array)
        self.address = driver.allocate(self._like.nbytes)
        driver.copy(self.address, self._like.ctypes.data, self._like.nbytes)

    def tolist(self):
        driver.copy(self._like.ctypes.data, self.address, self._like.nbytes)
        return self._like.tolist()

    def __dlpack_device__(self):
        return DEVICE_TYPE, 0

    def __dlpack__(self, **options):
        capsule = self._like.__dlpack__()
        get_pointer = ctypes.PYFUNCTYPE(c_uint64, ctypes.py_object, ctypes.c_char_p)
        tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        c_uint64.from_address(tensor).value = self.address
        ctypes.c_int32.from_address(tensor + 8).value = DEVICE_TYPE
        return capsule
