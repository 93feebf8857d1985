"""Observes a host library's calls of the CUDA runtime, so that a check can name the kernel behind a finding.

Waiting for each kernel would hide races, and deadlock kernels that wait for each other. So the stream itself writes a
*mark* to host memory before and after each kernel. The marks can still be read after a fault has ended the context.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from kilnjit import _core
from kilnjit._cpp import demangling
from kilnjit._devices.cuda import driver
from kilnjit._devices.launches import MAX_DELAYS, Launches, RunWatch
from kilnjit._system.interception import Hook, Importer, Words
from kilnjit.errors import LaunchError

_MAX_MARKED_LAUNCHES = 1 << 16  # A finding in a later launch names no kernel.
_MAX_DELAYS_OF_A_STREAM = 8
_STARTED = 1
_FINISHED = 2
_STREAM_LEGACY = 1  # cudaStreamLegacy, another name of stream 0.
_STREAM_PER_THREAD = 2  # cudaStreamPerThread, which is what 0 means to a function whose name ends in _ptsz.
_STREAM_IN_CONFIG = 32  # offsetof(cudaLaunchConfig_t, stream)
_INT_MASK = 0xFFFFFFFF
# These take (kernel, grid, block, arguments, shared bytes, stream). A dim3 fills two words.
_PLAIN_LAUNCHES = ("cudaLaunchKernel", "__cudaLaunchKernel", "cudaLaunchCooperativeKernel")
_CONFIGURED_LAUNCH = "cudaLaunchKernelExC"  # This takes (configuration, kernel, arguments).
_STREAM_MAKERS = ("cudaStreamCreateWithFlags", "cudaStreamCreateWithPriority")

_usleep = ctypes.cast(ctypes.CDLL(None).usleep, c_void_p)


class _Mark(ctypes.Structure):
    _fields_ = (("progress", c_uint32), ("byte_before", ctypes.c_uint8), ("byte_after", ctypes.c_uint8))


class _Launch(NamedTuple):
    kernel: str | None
    mark: _Mark


class CudaLaunches(Launches):
    def __init__(self) -> None:
        super().__init__()
        self._library = 0  # The handle of a library that links the runtime.
        self._observation: RunWatch | None = None
        self._launches: list[_Launch] = []
        self._refused: str | None = None
        self._delays: collections.Counter[int] = collections.Counter()
        self._hooks = {name: Hook(self._make_stream) for name in _STREAM_MAKERS}
        for suffix, default_stream in (("", 0), ("_ptsz", _STREAM_PER_THREAD)):
            plain = Hook(functools.partial(self._launch_plain, default_stream))
            self._hooks |= {name + suffix: plain for name in _PLAIN_LAUNCHES}
            self._hooks[_CONFIGURED_LAUNCH + suffix] = Hook(functools.partial(self._launch_configured, default_stream))

    def watch(self, library: Importer) -> None:
        if _core.symbol_address(library.handle, "cudaGetLastError"):
            self._library = library.handle
            library.redirect(self._hooks)

    def begin(self, observation: RunWatch) -> None:
        self._observation = observation
        self._launches.clear()
        self._delays.clear()
        self._refused = None
        self.kernels = []
        self.uses_other_streams = False
        self.take_ignored_error()

    def note_stream(self, stream: int) -> None:
        observation = self._observation
        if not observation or (stream or _STREAM_LEGACY) == (observation.stream or _STREAM_LEGACY):
            return
        self.uses_other_streams = True
        has_room = self._delays[stream] < _MAX_DELAYS_OF_A_STREAM and self._delays.total() < MAX_DELAYS
        if observation.delay and has_room and not driver.is_capturing(stream):
            self._delays[stream] += 1
            microseconds = c_void_p(int(observation.delay * 1e6))
            with contextlib.suppress(LaunchError):
                driver.call("cuLaunchHostFunc", c_void_p(stream), _usleep, microseconds)

    def running(self) -> str | None:
        return next(self._kernels_where(lambda mark: mark.progress == _STARTED), None)

    def left_running(self) -> str | None:
        assert self._observation
        # Unlike synchronizing the stream, queued work also waits for the streams that CUDA orders implicitly.
        stream = self._observation.stream
        self._write_progress(self._marks[-1], _FINISHED, stream)
        driver.call("cuStreamSynchronize", c_void_p(stream))
        return next(self._kernels_where(lambda mark: mark.progress != _FINISHED), None)

    def writer(self) -> str | None:
        return next(self._kernels_where(lambda mark: mark.byte_before != mark.byte_after), None)

    def take_ignored_error(self) -> tuple[str | None, str] | None:
        status = self._call_runtime("cudaGetLastError")
        return (self._refused, driver.status_text(status, self._library)) if status else None

    def _kernels_where(self, holds: Callable[[_Mark], bool]) -> Iterator[str | None]:
        return (launch.kernel for launch in self._launches if holds(launch.mark))

    def _make_stream(self, real: Callable[..., int], words: Words) -> int:
        status = real(*words) & _INT_MASK
        if not status:
            self.note_stream(c_uint64.from_address(words[0]).value)
        return status

    def _launch_plain(self, default_stream: int, real: Callable[..., int], words: Words) -> int:
        return self._launch(words[0], words[7] or default_stream, lambda: real(*words))

    def _launch_configured(self, default_stream: int, real: Callable[..., int], words: Words) -> int:
        stream = c_uint64.from_address(words[0] + _STREAM_IN_CONFIG).value
        return self._launch(words[1], stream or default_stream, lambda: real(*words))

    def _launch(self, function: int, stream: int, launch: Callable[[], int]) -> int:
        assert self._observation
        kernel = self._name_of(function)
        if kernel and kernel not in self.kernels:
            self.kernels.append(kernel)
            self._observation.on_new_kernel()
        mark = self._mark_start(kernel, stream)
        status = launch() & _INT_MASK
        if status:
            self._refused = kernel
        if mark:
            self._mark_end(mark, stream)
        return status

    def _mark_start(self, kernel: str | None, stream: int) -> _Mark | None:
        if len(self._launches) == _MAX_MARKED_LAUNCHES or driver.is_capturing(stream):
            return None
        try:
            self.note_stream(stream)
            mark: _Mark = self._marks[len(self._launches)]
            mark.progress = mark.byte_before = mark.byte_after = 0
            self._copy_watched(mark, _Mark.byte_before.offset, stream)
            self._write_progress(mark, _STARTED, stream)
            # Any earlier kernel may have overwritten the poison. With several streams, one may wait for this kernel.
            if self._observation and not self.uses_other_streams:
                self._observation.poison_scratch_memory()
        except LaunchError:  # An earlier kernel has faulted. The launch will tell the caller so.
            return None
        self._launches.append(_Launch(kernel, mark))
        return mark

    def _mark_end(self, mark: _Mark, stream: int) -> None:
        with contextlib.suppress(LaunchError):  # If the kernel has faulted, its mark rightly stays at _STARTED.
            self._copy_watched(mark, _Mark.byte_after.offset, stream)
            self._write_progress(mark, _FINISHED, stream)

    def _write_progress(self, mark: _Mark, progress: int, stream: int) -> None:
        driver.call("cuStreamWriteValue32_v2", c_void_p(stream), c_uint64(ctypes.addressof(mark)), progress, 0)

    def _copy_watched(self, mark: _Mark, offset: int, stream: int) -> None:
        if address := self._observation and self._observation.watched():
            target = c_uint64(ctypes.addressof(mark) + offset)
            driver.call("cuMemcpyAsync", target, c_uint64(address), c_size_t(1), c_void_p(stream))

    @functools.cached_property
    def _marks(self) -> ctypes.Array[_Mark]:
        """One mark for each launch, and a last one for `left_running`."""
        marks = _Mark * (_MAX_MARKED_LAUNCHES + 1)
        address = c_uint64()
        driver.call("cuMemHostAlloc", byref(address), c_size_t(ctypes.sizeof(marks)), driver.MEMHOSTALLOC_DEVICEMAP)
        return marks.from_address(address.value)

    def _name_of(self, function: int) -> str | None:
        """Return a kernel's name. Runtimes before CUDA 12.3 cannot tell it."""
        name = c_char_p()
        had_error = self._call_runtime("cudaPeekAtLastError")
        if self._call_runtime("cudaFuncGetName", byref(name), c_void_p(function)) and not had_error:
            self._call_runtime("cudaGetLastError")  # The call must not see an error that is not its own.
        return demangling.without_arguments(name.value.decode(errors="replace")) if name.value else None

    def _call_runtime(self, name: str, *arguments: object) -> int:
        address = self._library and _core.symbol_address(self._library, name)
        if not address:
            return 0
        return int(ctypes.CFUNCTYPE(c_int, *[c_void_p] * len(arguments))(address)(*arguments))
