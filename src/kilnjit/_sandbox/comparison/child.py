"""The tuner's sandbox process. A request runs a reference implementation, then each candidate, on the same inputs."""

from __future__ import annotations

import ctypes
import functools
import json
import mmap
import statistics
import time
from collections.abc import Callable
from typing import Any, TextIO

from kilnjit import _core
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import View
from kilnjit._sandbox import server, timing
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON, result_text
from kilnjit._sandbox.comparison import outputs
from kilnjit._sandbox.comparison.buffers import CHUNK_BYTES, AllocationPool, InitialBytes, RegionBuffer
from kilnjit._sandbox.comparison.messages import (
    REFERENCE,
    CandidateRun,
    ComparisonRequest,
    ExpectedArray,
    RunResult,
    Verdict,
)
from kilnjit._sandbox.manifests import views_in
from kilnjit._sandbox.margins import POISONS
from kilnjit._sandbox.restored_call import Memory, RestoredCall, captured_binary
from kilnjit.errors import CaptureError, Error, LaunchError

_REFERENCE_POISON, _CANDIDATE_POISON = POISONS
_SECONDS_EACH = 0.02  # How long to time a candidate, unless the request gives a count.
_MAX_COPIED_INPUT_BYTES = 1 << 30  # A larger read-only input gets no second copy, and is compared on the host.

_loaded: dict[bytes, Any] = {}  # Loaded binaries. On a device, requests share the process, so each binary loads once.
_pool_of = functools.cache(AllocationPool)


def answer(request: ComparisonRequest, device: Device) -> CaptureError | None:
    """Run a request. The results are written to the request's log file, and only a set-up error is returned."""
    try:
        with open(f"{request.folder}/{request.log}", "a", buffering=1) as log:
            _RequestRunner(request, device, log).run()
    except (Error, OSError, MemoryError, OverflowError) as error:
        return CaptureError(f"the call cannot be set up in another process: {error}")
    return None


class _LoadedRun:
    """One run of a candidate or the reference, with its binary loaded and a buffer for each memory region."""

    def __init__(
        self, run: CandidateRun, buffers: list[RegionBuffer], poison: int, folder: str, device: Device
    ) -> None:
        self.run = run
        self.buffers = buffers
        self.poison = poison
        self._device = device
        self._restored = RestoredCall(run.manifest, device, captured_binary(folder, run.manifest), loaded=_loaded)
        self._variables = self._restored.variable_addresses
        self._addresses = [self._variables.get(index, buffer.span.address) for index, buffer in enumerate(buffers)]
        self.written = {view.region for view in run.manifest.views if view.written}

    def fill_of(self, region: int) -> int:
        return self.poison if self.run.manifest.regions[region].fill == POISON else 0

    def outputs(self) -> dict[str, View]:
        return {self.run.names[view.name]: view for view in self.run.manifest.views if view.name in self.run.compared}

    def is_conclusive(self, returned: str | None) -> bool:
        if self.run.manifest.success is None and outputs.is_conclusive_result(returned):
            return True
        views = self.outputs().values()
        return any(outputs.is_conclusive(view, self.buffers[view.region], self.fill_of(view.region)) for view in views)

    def changed_input(self) -> str | None:
        """Return the name of a read-only array that the call has changed, if there is one."""
        pointer_tables = [pointer.region for pointer in self.run.pointers]
        may_change = {*self.written, *self._variables, *pointer_tables}  # The sandbox itself writes the last two.
        for view in self.run.manifest.views:
            if view.region not in may_change and outputs.is_changed(self.buffers[view.region]):
                return self.run.names[view.name]
        return None

    def bind(self) -> Callable[[], Any]:
        return self._restored.bind(Memory(self.run.manifest, self._device, self._addresses))

    def prepare(self) -> None:
        for region, buffer in enumerate(self.buffers):
            if region in self.written:
                buffer.reset(self.fill_of(region))
            for margin in buffer.margins(self.poison):
                margin.fill()
        self._finish_preparing(range(len(self.buffers)))
        self._device.finish()

    def restorer(self) -> Callable[[], None] | None:
        """Return a function that undoes a call's writes. Return None if no output's initial content matters."""
        regions = [index for index in self.written if self.buffers[index].source or not self.fill_of(index)]
        touched = {region: self.buffers[region].touched_chunks() for region in regions}

        def restore() -> None:
            for region, chunks in touched.items():
                self.buffers[region].reset(0, chunks)
            self._finish_preparing(regions)

        return restore if regions else None

    def fetch_variables(self) -> None:
        for region, address in self._variables.items():
            self.buffers[region].span.take_from(address)

    def _finish_preparing(self, regions: range | list[int]) -> None:
        """Patch this process's addresses into the regions' pointer tables, and set the binary's global variables."""
        for region in {pointer.region for pointer in self.run.pointers}.intersection(regions):
            span = self.buffers[region].span
            table = span.read()
            for pointer in self.run.pointers:
                if pointer.region == region:
                    address = self._addresses[pointer.to_region] + pointer.to_offset
                    ctypes.c_uint64.from_buffer(table, pointer.offset).value = address
            span.copy_in(ctypes.addressof(table))
        for region in self._variables.keys() & set(regions):
            span = self.buffers[region].span
            span._replace(address=self._variables[region]).take_from(span.address)


class _RequestRunner:
    def __init__(self, request: ComparisonRequest, device: Device, log: TextIO) -> None:
        self._request = request
        self._log_file = log
        self._device = device
        self._pool = _pool_of(device)
        self._pool.reclaim()
        self._buffers: dict[object, RegionBuffer] = {}

    def run(self) -> None:
        request = self._request
        self._log(REFERENCE, None)
        reference = self._place(request.reference, "reference", _REFERENCE_POISON)
        if request.expected:
            reference.prepare()
            for name, view in reference.outputs().items():
                if name in request.expected.arrays:
                    self._load_expected(request.expected.arrays[name], view, reference.buffers[view.region])
            result, returned = RunResult(), request.expected.result
        else:
            result, returned = self._call(reference, request.timeout)
        if result.verdict != Verdict.AGREES:
            self._log(REFERENCE, result)
            return
        self._log(REFERENCE, result._replace(is_conclusive=reference.is_conclusive(returned)))

        limit = request.timeout if request.expected else timing.patience(request.timeout, result.seconds)
        poison = _REFERENCE_POISON if request.has_one_poison else _CANDIDATE_POISON
        for index, run in enumerate(request.candidates):
            self._log(index, None)
            result = self._try(self._place(run, "candidate", poison), reference, returned, limit)
            self._log(index, result)
            if result.verdict in (Verdict.OVERRUN, Verdict.CRASH):  # Other buffers may be corrupt now.
                return
            if result.verdict == Verdict.AGREES and request.expected:
                limit = min(limit, timing.patience(request.timeout, result.seconds))

    def _try(self, candidate: _LoadedRun, reference: _LoadedRun, expected: str | None, limit: float) -> RunResult:
        result, returned = self._call(candidate, limit)
        if result.verdict != Verdict.AGREES:
            return result
        wanted = reference.outputs()
        for name, view in candidate.outputs().items():
            other = wanted.get(name)
            if not other:  # A global variable that the reference does not have.
                continue
            if (other.dtype, other.span) != (view.dtype, view.span):
                return RunResult(Verdict.DIFFERS, f"{name!r} differs from the reference in dtype or size")
            buffers = reference.buffers[other.region], candidate.buffers[view.region]
            if difference := outputs.compare(name, view, *buffers, candidate.fill_of(view.region), self._request):
                return difference
        if difference := outputs.compare_results(candidate.run.manifest.result, expected, returned, self._request):
            return difference
        return self._time(candidate, limit) if self._request.is_timed else result

    def _call(self, placed: _LoadedRun, limit: float) -> tuple[RunResult, str | None]:
        placed.prepare()
        try:
            call = placed.bind()
            start = time.perf_counter()
            with timing.time_limit(limit):
                returned = call()
                self._device.finish()
        except LaunchError as error:
            return self._failure(error), None
        seconds = time.perf_counter() - start
        for view in placed.run.manifest.views:
            margins = placed.buffers[view.region].margins(placed.poison)
            if view.written and any(margin.first_write() for margin in margins):
                return RunResult(Verdict.OVERRUN, f"it writes outside {placed.run.names[view.name]!r}"), None
        if name := placed.changed_input():
            return RunResult(Verdict.OVERRUN, f"it writes to {name!r}, which is const"), None
        placed.fetch_variables()
        self._device.finish()
        return RunResult(seconds=seconds), result_text(placed.run.manifest.result, returned)

    def _time(self, placed: _LoadedRun, limit: float) -> RunResult:
        call, restore, repeat = placed.bind(), placed.restorer(), self._request.repeat
        try:
            with timing.time_limit(limit * max(repeat, timing.LEAST_TIMED_CALLS)):
                if repeat:
                    samples = self._device.time_calls(call, repeat, restore, is_cold=True)
                else:
                    samples = timing.sample(self._device, call, _SECONDS_EACH, restore, is_cold=True)
        except LaunchError as error:
            return self._failure(error)
        return RunResult(seconds=statistics.median(samples))

    def _failure(self, error: LaunchError) -> RunResult:
        if fault := self._device.fault():
            return RunResult(Verdict.CRASH, f"the call faulted with {fault.text}")
        reason = str(error).splitlines()[-1].strip()
        if self._request.reference.manifest.launch:
            return RunResult(Verdict.FAILURE, reason)
        return RunResult(Verdict.FAILURE, "the call failed", reason)  # `reason` may quote user data, so is not stored.

    def _place(self, run: CandidateRun, role: str, poison: int) -> _LoadedRun:
        buffers = []
        for index, region in enumerate(run.manifest.regions):
            if any(view.written for view in views_in(run.manifest, index)):
                buffers.append(self._buffer(run, index, role))
            else:
                # A device finds a changed input fastest by comparing it with a second copy, if there is room for one.
                is_copied = CHUNK_BYTES < region.size <= _MAX_COPIED_INPUT_BYTES
                buffers.append(self._buffer(run, index, "input" if is_copied else ""))
        return _LoadedRun(run, buffers, poison, self._request.folder, self._device)

    def _buffer(self, run: CandidateRun, index: int, role: str) -> RegionBuffer:
        """Return a region's buffer, shared by runs with the same `role`. Roles "input" and "" are read-only buffers."""
        request = self._request
        region, content = run.manifest.regions[index], run.contents[index]
        names = tuple(run.names[view.name] for view in views_in(run.manifest, index))
        key = (role, names, region.memory, region.size, region.remainder, content)
        if key in self._buffers:
            return self._buffers[key]
        original = None
        source = None
        if region.size and (content.file or content.random_dtype):
            original = self._buffer(run, index, "") if role and region.memory != "host" else None
            source = original.source if original else InitialBytes(region, content, request.folder, request.style)
        # With mmap, random data is a few pages mapped many times. They would stay in the CPU's cache and skew timing.
        may_map = bool(content.file) or not request.is_timed
        buffer = self._buffers[key] = RegionBuffer(self._pool, region, source, may_map)
        buffer.original = original
        if role in ("input", ""):
            buffer.reset(0)
        return buffer

    def _load_expected(self, array: ExpectedArray, view: View, buffer: RegionBuffer) -> None:
        if not view.span[1]:
            return
        with open(f"{self._request.folder}/{array.file}", "rb") as file:
            elements = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        source = transfer.address_of(elements)
        start, size = view.span
        span = buffer.span.part(start, size)
        if array.strides != view.strides:
            image = span.read()
            first = ctypes.addressof(image) + view.offset - start
            _core.copy_elements(first, source + array.offset, view.itemsize, view.shape, view.strides, array.strides)
            source = ctypes.addressof(image)
        span.copy_in(source)

    def _log(self, index: int, result: RunResult | None) -> None:
        print(json.dumps([index, result]), file=self._log_file)


if __name__ == "__main__":
    server.serve(server.Service(answer, warm_up=lambda device: device.prepare_to_compare()))
