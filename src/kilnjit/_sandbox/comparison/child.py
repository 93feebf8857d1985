"""The program of the sandbox for tuning. A request runs the reference, and then each candidate, on the same inputs."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import mmap
import pickle
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from kilnjit import _core
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import View
from kilnjit._sandbox import sandbox, timing
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON, result_text
from kilnjit._sandbox.comparison import outputs
from kilnjit._sandbox.comparison.buffers import Buffer, Pool, Source
from kilnjit._sandbox.comparison.messages import REFERENCE, ExpectedArray, Request, Result, Run, Verdict
from kilnjit._sandbox.restored_call import Memory, RestoredCall, captured_code
from kilnjit.errors import Error, LaunchError

# As a float, the first poison is a NaN and the second is huge. As an integer, they are -1 and huge.
_REFERENCE_POISON = 0xFF
_CANDIDATE_POISON = 0x7B
_SECONDS_EACH = 0.02

_loaded: dict[bytes, Any] = {}  # A device's sandbox loads each binary once.
_pool_of = functools.cache(Pool)


def answer(data: Any, device: Device) -> str:
    """Return why the sandbox could not do its part, if that is so."""
    try:
        request = pickle.loads(bytes.fromhex(data))
        with open(f"{request.folder}/{request.log}", "a", buffering=1) as log:
            _Comparison(request, device, log).run()
    except (Error, OSError, MemoryError, OverflowError) as error:
        return f"the call cannot be set up in another process: {error}"
    return ""


class _Placed:
    """One run, with its code loaded and its regions in buffers."""

    def __init__(self, run: Run, buffers: list[Buffer], poison: int, folder: str, device: Device) -> None:
        self.run = run
        self.buffers = buffers
        self.poison = poison
        self._device = device
        self._restored = RestoredCall(run.manifest, device, captured_code(folder, run.manifest), loaded=_loaded)
        self._variables = self._restored.variable_addresses
        self._addresses = [self._variables.get(index, buffer.span.address) for index, buffer in enumerate(buffers)]
        self.written = {view.region for view in run.manifest.views if view.written}

    def fill_of(self, region: int) -> int:
        return self.poison if self.run.manifest.regions[region].fill == POISON else 0

    def outputs(self) -> dict[str, View]:
        return {self.run.names[view.name]: view for view in self.run.manifest.views if view.name in self.run.compared}

    def bind(self) -> Callable[[], Any]:
        return self._restored.bind(Memory(self.run.manifest, self._device, self._addresses))

    def prepare(self) -> None:
        for region, buffer in enumerate(self.buffers):
            if region in self.written:
                buffer.reset(self.fill_of(region))
            buffer.poison_margins(self.poison)
        self._finish_preparing(range(len(self.buffers)))
        self._device.finish()

    def restorer(self) -> Callable[[], None] | None:
        """Return a function that undoes a call, unless the call reads nothing that it writes."""
        regions = [index for index in self.written if self.buffers[index].source or not self.fill_of(index)]
        touched = {region: self.buffers[region].touched_chunks() for region in regions}

        def restore() -> None:
            for region, chunks in touched.items():
                self.buffers[region].reset(0, chunks)
            self._finish_preparing(regions)

        return restore if regions else None

    def fetch_variables(self) -> None:
        for region, address in self._variables.items():
            _, memory, target, size = self.buffers[region].span
            self._copy(memory, target, address, size)

    def _finish_preparing(self, regions: range | list[int]) -> None:
        """Put this process's addresses into these regions, and set those of them that are variables."""
        for region in {pointer.region for pointer in self.run.pointers}.intersection(regions):
            span = self.buffers[region].span
            table = transfer.read(span)
            for pointer in self.run.pointers:
                if pointer.region == region:
                    address = self._addresses[pointer.target] + pointer.target_offset
                    ctypes.c_uint64.from_buffer(table, pointer.offset).value = address
            self._device.copy_in(span.memory, span.address, ctypes.addressof(table), span.size)
        for region in self._variables.keys() & set(regions):
            _, memory, source, size = self.buffers[region].span
            self._copy(memory, self._variables[region], source, size)

    def _copy(self, memory: str, target: int, source: int, size: int) -> None:
        copy = self._device.copy_in if memory == "host" else self._device.copy_within
        copy(memory, target, source, size)


class _Comparison:
    def __init__(self, request: Request, device: Device, log: TextIO) -> None:
        self._request = request
        self._log_file = log
        self._device = device
        self._pool = _pool_of(device)
        self._pool.reclaim()
        self._buffers: dict[object, Buffer] = {}

    def run(self) -> None:
        request = self._request
        self._log(REFERENCE, None)
        reference = self._place(request.reference, "reference", _REFERENCE_POISON)
        if request.expected:
            reference.prepare()
            for name, view in reference.outputs().items():
                if name in request.expected.arrays:
                    self._load_expected(request.expected.arrays[name], view, reference.buffers[view.region])
            result, returned = Result(), request.expected.result
        else:
            result, returned = self._call(reference, request.timeout)
        if result.verdict != Verdict.AGREES:
            self._log(REFERENCE, result)
            return
        views = reference.outputs().values()
        tells = (
            outputs.is_telling(view, reference.buffers[view.region], reference.fill_of(view.region)) for view in views
        )
        has_telling_result = request.reference.manifest.success is None and outputs.is_telling_result(returned)
        self._log(REFERENCE, result._replace(is_telling=has_telling_result or any(tells)))

        limit = request.timeout if request.expected else timing.patience(request.timeout, result.seconds)
        poison = _REFERENCE_POISON if request.has_one_poison else _CANDIDATE_POISON
        for index, run in enumerate(request.candidates):
            self._log(index, None)
            result = self._try(self._place(run, "candidate", poison), reference, returned, limit)
            self._log(index, result)
            if result.verdict in (Verdict.OVERRUN, Verdict.CRASH):  # It may have spoilt the others' memory.
                return
            if result.verdict == Verdict.AGREES and request.expected:
                limit = min(limit, timing.patience(request.timeout, result.seconds))

    def _try(self, candidate: _Placed, reference: _Placed, expected: str | None, limit: float) -> Result:
        result, returned = self._call(candidate, limit)
        if result.verdict != Verdict.AGREES:
            return result
        wanted = reference.outputs()
        for name, view in candidate.outputs().items():
            other = wanted.get(name)
            if not other:  # It is a variable that only this candidate has.
                continue
            if (other.dtype, other.span) != (view.dtype, view.span):
                return Result(Verdict.DIFFERS, f"{name!r} has another dtype or size")
            buffers = reference.buffers[other.region], candidate.buffers[view.region]
            if difference := outputs.compare(name, view, *buffers, candidate.fill_of(view.region), self._request):
                return difference
        if difference := outputs.compare_results(
            candidate.run.manifest.result.dtype, expected, returned, self._request
        ):
            return difference
        return self._time(candidate, limit) if self._request.is_timed else result

    def _call(self, placed: _Placed, limit: float) -> tuple[Result, str | None]:
        placed.prepare()
        try:
            call = placed.bind()
            start = time.perf_counter()
            with _time_limit(limit):
                returned = call()
                self._device.finish()
        except LaunchError as error:
            return self._failure(error), None
        seconds = time.perf_counter() - start
        for view in placed.run.manifest.views:
            if view.written and placed.buffers[view.region].is_overrun(placed.poison):
                return Result(Verdict.OVERRUN, f"it writes outside {placed.run.names[view.name]!r}"), None
        placed.fetch_variables()
        self._device.finish()
        return Result(seconds=seconds), result_text(placed.run.manifest.result, returned)

    def _time(self, placed: _Placed, limit: float) -> Result:
        call, restore, repeat = placed.bind(), placed.restorer(), self._request.repeat
        try:
            with _time_limit(limit * max(repeat, timing.LEAST_TIMED_CALLS)):
                if repeat:
                    samples = self._device.time_calls(call, repeat, restore, is_cold=True)
                else:
                    samples = timing.sample(self._device, call, _SECONDS_EACH, restore, is_cold=True)
        except LaunchError as error:
            return self._failure(error)
        return Result(seconds=statistics.median(samples))

    def _failure(self, error: LaunchError) -> Result:
        if fault := self._device.fault():
            return Result(Verdict.CRASH, f"the call faulted with {fault.text}")
        reason = str(error).splitlines()[-1].strip()
        if self._request.reference.manifest.launch:
            return Result(Verdict.FAILURE, reason)
        return Result(Verdict.FAILURE, "the call failed", reason)  # An exception or a status may show an element.

    def _place(self, run: Run, role: str, poison: int) -> _Placed:
        buffers = []
        for index in range(len(run.contents)):
            is_written = any(view.written for view in run.manifest.views if view.region == index)
            buffers.append(self._buffer(run, index, role if is_written else ""))
        return _Placed(run, buffers, poison, self._request.folder, self._device)

    def _buffer(self, run: Run, index: int, role: str) -> Buffer:
        """The candidates use the same buffers in turn. All runs share those with no role, which are never written."""
        region, content = run.manifest.regions[index], run.contents[index]
        names = tuple(run.names[view.name] for view in run.manifest.views if view.region == index)
        key = (role, names, region.memory, region.size, region.remainder, content)
        if key in self._buffers:
            return self._buffers[key]
        original = None
        source = None
        if region.size and (content.file or content.random_dtype):
            original = self._buffer(run, index, "") if role and region.memory != "host" else None
            source = original.source if original else Source(region, content, self._request.folder, self._request.style)
        # A mapping of random elements repeats one piece of memory, which would flatter a candidate's time.
        may_map = bool(content.file) or not self._request.is_timed
        buffer = self._buffers[key] = Buffer(self._pool, region, source, may_map)
        buffer.original = original
        if not role:
            buffer.reset(0)
        return buffer

    def _load_expected(self, array: ExpectedArray, view: View, buffer: Buffer) -> None:
        if not view.span[1]:
            return
        with open(f"{self._request.folder}/{array.file}", "rb") as file:
            elements = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        source = ctypes.addressof(ctypes.c_char.from_buffer(elements))
        start, size = view.span
        _, memory, address, _ = buffer.span
        if array.strides != view.strides:
            image = transfer.read(buffer.span._replace(address=address + start, size=size))
            first = ctypes.addressof(image) + view.offset - start
            _core.copy_elements(first, source + array.offset, view.itemsize, view.shape, view.strides, array.strides)
            source = ctypes.addressof(image)
        self._device.copy_in(memory, address + start, source, size)

    def _log(self, index: int, result: Result | None) -> None:
        print(json.dumps([index, result]), file=self._log_file)


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """The signal ends the process if the call hangs."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, timing.MAX_LIMIT_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


if __name__ == "__main__":
    sandbox.serve(answer, warm_up=lambda device: device.prepare_to_compare())
