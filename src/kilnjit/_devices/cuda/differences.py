"""Finds where two ranges of a GPU's memory differ, which is far quicker than copying both to the host."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t, c_uint64, c_void_p

from kilnjit._devices.cuda import driver

_THREADS = 1024
_MAX_CHUNKS = 1 << 20
# Each block compares one chunk, and sets that chunk's flag if a byte differs. As PTX, it needs no compiler.
_PTX = b"""
.version 7.0
.target sm_50
.address_size 64
.visible .entry compare(.param .u64 a, .param .u64 b, .param .u64 size, .param .u64 chunk, .param .u64 flags) {
  .reg .u64 first, second, total, length, flag, block, step, at, end, address;
  .reg .u32 number, left, right, difference;
  .reg .pred is_true;
  ld.param.u64 first, [a];
  ld.param.u64 second, [b];
  ld.param.u64 total, [size];
  ld.param.u64 length, [chunk];
  ld.param.u64 flag, [flags];
  mov.u32 number, %ctaid.x;
  cvt.u64.u32 block, number;
  mov.u32 number, %ntid.x;
  cvt.u64.u32 step, number;
  mov.u32 number, %tid.x;
  cvt.u64.u32 at, number;
  mad.lo.u64 at, block, length, at;
  mad.lo.u64 end, block, length, length;
  min.u64 end, end, total;
  mov.u32 difference, 0;
next:
  setp.ge.u64 is_true, at, end;
  @is_true bra done;
  add.u64 address, first, at;
  ld.global.u8 left, [address];
  add.u64 address, second, at;
  ld.global.u8 right, [address];
  xor.b32 left, left, right;
  or.b32 difference, difference, left;
  add.u64 at, at, step;
  bra next;
done:
  setp.ne.u32 is_true, difference, 0;
  add.u64 flag, flag, block;
  @is_true st.global.u8 [flag], difference;
  ret;
}
"""


class Comparer:
    def __init__(self, device: int) -> None:
        module = driver.load_module(_PTX, "the kernel that compares memory", "any GPU", device)
        self._function = c_void_p(driver.module_function(module, "compare"))
        self._flags = c_uint64()
        driver.call("cuMemAlloc_v2", byref(self._flags), c_size_t(_MAX_CHUNKS))

    def differing_chunks(self, first: int, second: int, size: int, chunk_size: int) -> list[int] | None:
        count = -(-size // chunk_size)
        if count > _MAX_CHUNKS:
            return None
        flags = self._flags.value
        driver.call("cuMemsetD8Async", self._flags, 0, c_size_t(count), None)
        values = [c_uint64(value) for value in (first, second, size, chunk_size, flags)]
        arguments = (c_void_p * len(values))(*map(ctypes.addressof, values))
        driver.call("cuLaunchKernel", self._function, count, 1, 1, _THREADS, 1, 1, 0, None, arguments, None)
        return [index for index, flag in enumerate(driver.read_memory(flags, count)) if flag]
