"""Runs a call once in the sandbox process, for `kilnjit.check`. Reports its result, and any fault or stray access."""

from __future__ import annotations

import mmap
import signal
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._devices.device import Device, Fault
from kilnjit._sandbox import sandbox, timing
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import result_text
from kilnjit._sandbox.check.arena import Arena, Part, Setting
from kilnjit._sandbox.check.messages import CheckRequest, Finding
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.restored_call import Memory, RestoredCall, captured_binary
from kilnjit.errors import LaunchError

# Mirrors FaultRecord in native/python/checking.cpp: the kind of access (0 if none was recorded), and the address.
_FAULT_RECORD = struct.Struct("qQ")
_IS_WRITE = {1: False, 2: True, 3: None}  # By the kind of access. None means unknown.


class Ending(NamedTuple):
    returned: str | None = None
    fault: Fault | None = None


class FinishedRun(NamedTuple):
    memory: Memory
    ending: Ending
    findings: list[Finding]


def fault_of_exit(status: int, timeout: float) -> Fault:
    if status == -signal.SIGALRM:
        return Fault(f"had not finished after {timeout:g} s, and was stopped. KILNJIT_CHECK_TIMEOUT sets that limit")
    return Fault(f"ended its process with {sandbox.exit_text(status)}")


class Runner:
    def __init__(self, request: CheckRequest, device: Device) -> None:
        self.request = request
        self.device = device
        manifest = request.manifest
        self.wording = Wording(manifest)
        self._call = RestoredCall(manifest, device, captured_binary(request.folder, manifest))
        self.arena = Arena(manifest, request.folder, device, self._call.variable_addresses)
        self.has_shared_memory = False

    def run(self, setting: Setting) -> FinishedRun:
        memory = self.arena.load(setting)
        self.has_shared_memory = self.device.fill_scratch_memory(setting.poison_for(Part.SHARED_MEMORY, 0))
        ending = self._in_fork(memory) if self.device.is_host else self._here(lambda: self._call.bind(memory)())
        if ending.fault and not self.device.is_host:  # The device's memory cannot be read after a fault.
            return FinishedRun(memory, ending, [])
        writes = self.arena.stray_writes(setting, memory)
        findings = [self.wording.stray_access(region, offset, is_write=True) for region, offset in writes]
        if ending.fault and (finding := self._blame(ending.fault, memory)):
            findings.append(finding)
        return FinishedRun(memory, ending, findings)

    def _here(self, call: Callable[[], Any]) -> Ending:
        try:
            with timing.time_limit(self.request.timeout):
                result = call()
                self.device.finish()
        except LaunchError as error:
            if fault := self.device.fault():
                return Ending(fault=fault._replace(text=f"faulted with {fault.text}"))
            return Ending(fault=Fault(f"failed: {str(error).splitlines()[-1].strip()}", is_clean=True))
        return Ending(result_text(self.request.manifest.result, result))

    def _in_fork(self, memory: Memory) -> Ending:
        """Run in a fork, so that each run starts with fresh C++ globals. The arrays are shared with the fork."""
        # Each page that the child touches costs a page fault, so do as much as possible before forking.
        step = self._call.bind(memory)
        record = mmap.mmap(-1, _FAULT_RECORD.size)
        record_address = transfer.address_of(record)

        def run() -> Ending:
            _core.record_faults(record_address)
            return self._here(step)

        try:
            return sandbox.in_fork(run)
        except sandbox.Crashed as crash:
            fault = fault_of_exit(crash.status, self.request.timeout)
        access, address = _FAULT_RECORD.unpack(record)
        if access:
            fault = Fault(f"{fault.text}, at the address {address:#x}", True, address, _IS_WRITE[access])
        return Ending(fault=fault)

    def _blame(self, fault: Fault, memory: Memory) -> Finding | None:
        for region, block in self.arena.blocks.items():
            if fault.address is not None and block.is_near(fault.address):
                # Inside the array's memory block, the only access that can fault is a write to a const array.
                is_write = True if block.start <= fault.address < block.end else fault.is_write
                return self.wording.stray_access(region, fault.address - memory.addresses[region], is_write)
        return None
