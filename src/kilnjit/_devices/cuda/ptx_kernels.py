"""Two helper kernels for `kilnjit.check` and tuning, written in PTX so that the driver compiles them without nvcc."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

from kilnjit._devices.cuda import driver

_HEADER = b"""
.version 7.0
.target sm_50
.address_size 64
"""

_COMPARE_THREADS = 1024
_MAX_CHUNKS = 1 << 20
# Each block compares one chunk, and sets that chunk's flag if a byte differs.
_COMPARE = b"""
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

_FILL_THREADS = 256
# Each block fills one multiprocessor's shared memory. Launch surplus blocks, so that no multiprocessor is missed.
_FILL_BLOCKS_PER_MULTIPROCESSOR = 4
_FILL = b"""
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


class Comparer:
    """Compares two ranges of GPU memory on the GPU, which is far faster than copying both to the host."""

    def __init__(self, device: int) -> None:
        self._function = _load(_COMPARE, "compare", device)
        self._flags = c_uint64()
        driver.call("cuMemAlloc_v2", byref(self._flags), c_size_t(_MAX_CHUNKS))

    def differing_chunks(self, first: int, second: int, size: int, chunk_size: int) -> list[int] | None:
        count = -(-size // chunk_size)
        if count > _MAX_CHUNKS:
            return None
        driver.call("cuMemsetD8Async", self._flags, 0, c_size_t(count), None)
        values = [c_uint64(value) for value in (first, second, size, chunk_size, self._flags.value)]
        _launch(self._function, count, _COMPARE_THREADS, 0, values)
        flags = ctypes.create_string_buffer(count)
        driver.call("cuCtxSynchronize")
        driver.call("cuMemcpyDtoH_v2", flags, self._flags, c_size_t(count))
        return [index for index, flag in enumerate(flags.raw) if flag]


class SharedMemoryFiller:
    """Overwrites every multiprocessor's shared memory, which otherwise keeps its content between kernels.

    A kernel that reads uninitialised shared memory then sees the fill byte, not correct values from its previous run.
    """

    def __init__(self, device: int) -> None:
        self._function = _load(_FILL, "fill", device)
        self._size = driver.max_shared_bytes(device)
        self._blocks = _FILL_BLOCKS_PER_MULTIPROCESSOR * driver.device_attribute(device, driver.MULTIPROCESSOR_COUNT)
        driver.call("cuFuncSetAttribute", self._function, driver.MAX_DYNAMIC_SHARED_SIZE_BYTES, self._size)

    def fill(self, byte: int, stream: int) -> None:
        values = [c_uint(byte * 0x01010101), c_uint(self._size)]
        _launch(self._function, self._blocks, _FILL_THREADS, self._size, values, stream)


def _load(ptx: bytes, name: str, device: int) -> c_void_p:
    module = driver.load_module(_HEADER + ptx, f"kilnjit's kernel {name}", "any GPU", device)
    return c_void_p(driver.module_function(module, name))


def _launch(
    function: c_void_p, blocks: int, threads: int, smem: int, values: Sequence[c_uint | c_uint64], stream: int = 0
) -> None:
    arguments = (c_void_p * len(values))(*map(ctypes.addressof, values))
    driver.call("cuLaunchKernel", function, blocks, 1, 1, threads, 1, 1, smem, c_void_p(stream), arguments, None)
