"""Runs a call once in the sandbox process, for `kilnjit.check`. Reports its outputs, and any fault or stray access."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import functools
import mmap
import os
import signal
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._devices.device import Device, Fault
from kilnjit._devices.launches import MAX_DELAYS, RunWatch
from kilnjit._model.formats.capture import View
from kilnjit._sandbox import sandbox, server, timing
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.check.arena import Arena, Stray
from kilnjit._sandbox.check.messages import CheckRequest, Finding, Progress, SavedOutputs
from kilnjit._sandbox.check.setting import Part, Setting
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.restored_call import Memory
from kilnjit.errors import CaptureError, LaunchError

# Mirrors FaultRecord in native/python/checking.cpp: the kind of access (0 if none was recorded), and the address.
_FAULT_RECORD = struct.Struct("qQ")
_IS_WRITE = {1: False, 2: True, 3: None}  # By the kind of access. None means unknown.
_STDERR = 2  # The sandbox's standard output is the same open file.
_UNBUFFERED = 2  # _IONBF

_libc = ctypes.CDLL(None)


class FinishedRun(NamedTuple):
    wording: Wording  # It knows this run's regions, including those that the call made.
    fault: Fault | None = None
    strays: tuple[Stray, ...] = ()
    outputs: SavedOutputs | None = None
    unchecked: tuple[str, ...] = ()
    seconds: float = 0.0
    has_written_far: bool = False
    kernels: tuple[str, ...] = ()
    uses_other_streams: bool = False
    # With `Setting.watched`, the kernel that wrote there. With `Setting.delay`, the kernel that was left running.
    culprit: str | None = None


def fault_of_exit(status: int, timeout: float) -> Fault:
    if status == -signal.SIGALRM:
        advice = "timeout= or KILNJIT_CHECK_TIMEOUT sets that limit"
        return Fault(f"had not finished after {timeout:g} s, and was stopped. {advice}", is_timeout=True)
    return Fault(f"ended its process with {sandbox.exit_text(status)}")


class Runner(abc.ABC):
    """A subclass loads the call's binary, and knows how to make the call and where its outputs are."""

    makes_arrays = False

    def __init__(self, request: CheckRequest, device: Device, variable_addresses: dict[int, int]) -> None:
        self.request = request
        self.device = device
        self.arena = Arena(request.manifest, request.folder, device, variable_addresses)
        self.has_shared_memory = False
        self.grace_seconds = 0.0  # The next run may exceed the time limit by this much.
        self.suspect: Finding | None = None  # What a crash of the next run would prove.
        self._missed_calls = 0  # Allocations and launches that other threads made in the last run.
        self._log_start = os.lseek(_STDERR, 0, os.SEEK_CUR)
        # A crash would lose what C's stdio has buffered.
        _libc.setvbuf(ctypes.c_void_p.in_dll(_libc, "stdout"), None, _UNBUFFERED, ctypes.c_size_t(0))

    @abc.abstractmethod
    def _bind(self, memory: Memory) -> Callable[[], Any]:
        """Return a function that makes the call. If the call fails cleanly, that function raises a LaunchError."""

    @abc.abstractmethod
    def _save(self, result: Any, path: str) -> SavedOutputs: ...

    def _made_views(self, result: Any) -> list[View]:
        """Return the outputs that lie in regions which the call made."""
        return []

    def _unchecked(self) -> list[str]:
        unguarded = [region for region, block in self.arena.blocks.items() if not block.guard_bytes]
        names = [view.name for region in unguarded for view in self.arena.views[region]]
        return [f"{name!r} is in memory with no guard pages, so only small overruns are found" for name in names]

    def _end_run(self) -> None:  # noqa: B027
        """Free what the call has made."""

    def run(self, setting: Setting, outputs_path: str | None = None) -> FinishedRun:
        memory = self.arena.load(setting)
        os.ftruncate(_STDERR, self._log_start)  # Keep only what the last run prints.
        os.lseek(_STDERR, self._log_start, os.SEEK_SET)
        self._write_progress(setting, [])
        if self.device.is_host:
            return self._in_fork(setting, memory, outputs_path)
        run = self._here(setting, lambda: self._bind(memory), outputs_path)
        self.grace_seconds = 0.0
        if not self.device.fault():
            self._end_run()
        return run

    def findings_of(self, run: FinishedRun, setting: Setting) -> list[Finding]:
        """Describe a run's stray accesses. To name the kernel behind the first, run again and watch that place."""
        findings = [run.wording.stray_access(*stray) for stray in run.strays]
        if run.strays and run.kernels and not run.fault:
            watched = run.strays[0]
            again = self.run(setting._replace(watched=watched[:2]))
            # Only a first run allocates what it caches, so the later regions may now have other numbers.
            if again.strays and again.strays[0] != watched:
                again = self.run(setting._replace(watched=again.strays[0][:2]))
            findings[0] = run.wording.by(again.culprit).stray_access(*watched)
        return findings

    def _here(self, setting: Setting, bind: Callable[[], Callable[[], Any]], outputs_path: str | None) -> FinishedRun:
        launches = self.device.launches
        result = outputs = culprit = None
        start = time.perf_counter()
        try:
            with timing.time_limit(self.request.timeout + self.grace_seconds + MAX_DELAYS * setting.delay):
                call = bind()
                with self._observing(setting):
                    # This comes last, since another process's turn on the device may clear that memory.
                    self.has_shared_memory = self._poison_scratch_memory(setting)
                    result = call()
                if setting.delay and outputs_path:
                    culprit = launches.left_running()
                    outputs = self._save(result, outputs_path)
                self.device.finish()
            fault = self._ignored_error()
        except LaunchError as error:
            fault = Fault(f"failed: {str(error).splitlines()[-1].strip()}", is_clean=True)
        seconds = time.perf_counter() - start
        if fault and (ended := self.device.fault()):  # The device's memory cannot be read any more.
            fault = ended._replace(text=f"faulted with {ended.text}")
            return FinishedRun(self._wording([]), fault, kernels=tuple(launches.kernels))
        if outputs_path and not (fault or outputs):
            outputs = self._save(result, outputs_path)
        far_margin = self.arena.far_margin
        return FinishedRun(
            wording=self._wording([] if fault else self._made_views(result)),
            fault=fault,
            strays=tuple(self.arena.stray_writes()),
            outputs=outputs,
            unchecked=tuple(self._unchecked()),
            seconds=seconds,
            has_written_far=bool(far_margin and far_margin.first_write()),
            kernels=tuple(launches.kernels),
            uses_other_streams=launches.uses_other_streams,
            culprit=launches.writer() if setting.watched else culprit,
        )

    @contextlib.contextmanager
    def _observing(self, setting: Setting) -> Iterator[None]:
        def watched() -> int | None:
            if not setting.watched or setting.watched[0] not in self.arena.blocks:
                return None
            region, offset = setting.watched
            return self.arena.spans[region].address + offset

        def on_new_kernel() -> None:
            self._write_progress(setting, launches.kernels)

        launches = self.device.launches
        poison = functools.partial(self._poison_scratch_memory, setting)
        launches.begin(RunWatch(self.device.stream, setting.delay, watched, on_new_kernel, poison))
        _core.activate_hooks(True)
        try:
            yield
        finally:
            self._missed_calls = _core.activate_hooks(False)

    def _poison_scratch_memory(self, setting: Setting) -> bool:
        return self.device.fill_scratch_memory(setting.poison_for(Part.SHARED_MEMORY, 0))

    def _ignored_error(self) -> Fault | None:
        ignored = self.device.launches.take_ignored_error()
        if not ignored:
            return None
        kernel, text = ignored
        problem = "could not be launched, and the error was ignored" if kernel else "ignored an error"
        return Fault(f"{problem}: {text}", kernel=kernel)

    def _in_fork(self, setting: Setting, memory: Memory, outputs_path: str | None) -> FinishedRun:
        """Run in a fork, so that each run starts with fresh C++ globals. The arguments are shared with the fork."""
        # Each page that the child touches costs a page fault, so do as much as possible before forking.
        call = self._bind(memory)
        record = mmap.mmap(-1, _FAULT_RECORD.size)
        record_address = transfer.address_of(record)

        def run() -> FinishedRun | CaptureError:
            _core.record_faults(record_address)
            try:
                return self._here(setting, lambda: call, outputs_path)
            except Exception as error:  # If the fork died of this, the call would be blamed.
                return CaptureError(str(error))

        try:
            finished = server.in_fork(run)
        except sandbox.Crashed as crash:
            return self._crashed(fault_of_exit(crash.status, self.request.timeout), record)
        if isinstance(finished, CaptureError):
            raise finished
        return finished

    def _crashed(self, fault: Fault, record: mmap.mmap) -> FinishedRun:
        strays = self.arena.stray_writes()
        access, address = _FAULT_RECORD.unpack(record)
        if access:
            fault = Fault(f"{fault.text}, at the address {address:#x}", True, address, _IS_WRITE[access])
            if (region := self.arena.region_near(address)) is not None:
                block = self.arena.blocks[region]
                # Inside the array's memory block, the only access that can fault is a write to a const array.
                is_write = True if block.start <= address < block.end else fault.is_write
                strays.append(Stray(region, address - self.arena.spans[region].address, is_write))
        return FinishedRun(self._wording([]), fault, tuple(strays))

    def _wording(self, made_views: list[View]) -> Wording:
        manifest = self.request.manifest
        whole = manifest._replace(regions=tuple(self.arena.regions), views=(*manifest.views, *made_views))
        return Wording(whole, first_made=len(manifest.regions))

    def _write_progress(self, setting: Setting, kernels: list[str]) -> None:
        Progress(setting.placement, tuple(kernels), self.suspect).write(self.request.progress_path)
