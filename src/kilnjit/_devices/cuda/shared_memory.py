"""Fills the shared memory of every multiprocessor, which keeps its content from one kernel to the next.

A kernel that reads shared memory too early then gets that fill, and not its own values from an earlier run.
"""

from __future__ import annotations

import ctypes
from ctypes import c_uint, c_void_p

from kilnjit._devices.cuda import driver

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 4  # Each block takes all the shared memory, and spare blocks reach any that was missed.
# The kernel is given as PTX, so that it needs no compiler but the driver's.
_PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.extern .shared .align 4 .b8 memory[];
.visible .entry fill(.param .u32 word, .param .u32 size) {
  .reg .u32 value, address, end, step;
  .reg .pred has_more;
  ld.param.u32 value, [word];
  ld.param.u32 step, [size];
  mov.u32 end, memory;
  mov.u32 address, %tid.x;
  mad.lo.u32 address, address, 4, end;
  add.u32 end, end, step;
  mov.u32 step, %ntid.x;
next:
  st.volatile.shared.u32 [address], value;
  mad.lo.u32 address, step, 4, address;
  setp.lt.u32 has_more, address, end;
  @has_more bra next;
  ret;
}
"""


class SharedMemoryFiller:
    def __init__(self, device: int) -> None:
        module = driver.load_module(_PTX, "the kernel that fills shared memory", "any GPU", device)
        self._function = c_void_p(driver.module_function(module, "fill"))
        self._size = driver.max_shared_bytes(device)
        self._blocks = _BLOCKS_PER_MULTIPROCESSOR * driver.multiprocessor_count(device)
        driver.call("cuFuncSetAttribute", self._function, driver.MAX_DYNAMIC_SHARED_SIZE_BYTES, self._size)

    def fill(self, byte: int) -> None:
        values = (c_uint(byte * 0x01010101), c_uint(self._size))
        arguments = (c_void_p * len(values))(*map(ctypes.addressof, values))
        shape = (self._blocks, 1, 1, _THREADS, 1, 1)
        driver.call("cuLaunchKernel", self._function, *shape, self._size, None, arguments, None)
