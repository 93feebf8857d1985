"""Makes one run of a call in the sandbox, and says how it ended."""

from __future__ import annotations

import ctypes
import mmap
import signal
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._devices.device import Device, Fault
from kilnjit._sandbox import sandbox
from kilnjit._sandbox.capture.snapshot import result_text
from kilnjit._sandbox.check.arena import Arena, Part, Setting
from kilnjit._sandbox.check.messages import Problem, Request
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.restored_call import Memory, RestoredCall, captured_code
from kilnjit.errors import LaunchError

# This is FaultRecord in native/python/checking.cpp. Its first field is 0 if there is no address.
_FAULT_RECORD = struct.Struct("qQ")
_IS_WRITE = {1: False, 2: True, 3: None}


class Ending(NamedTuple):
    returned: str | None = None
    fault: Fault | None = None


class Run(NamedTuple):
    memory: Memory
    ending: Ending
    problems: list[Problem]


def fault_of_exit(status: int, timeout: float) -> Fault:
    if status == -signal.SIGALRM:
        return Fault(f"had not finished after {timeout:g} s, and was stopped. KILNJIT_CHECK_TIMEOUT sets that limit")
    return Fault(f"ended its process with {sandbox.exit_text(status)}")


class Runner:
    def __init__(self, request: Request, device: Device) -> None:
        self.request = request
        self.device = device
        manifest = request.manifest
        self.wording = Wording(manifest, request.array_names)
        self._call = RestoredCall(manifest, device, captured_code(request.folder, manifest))
        self.arena = Arena(manifest, request.folder, device, self._call.variable_addresses)
        self.has_scratch_memory = False

    def run(self, setting: Setting, last_protected: int = -1) -> Run:
        """`last_protected` makes the const regions up to that one read-only, in a setting that protects none."""
        memory = self.arena.load(setting)
        for region in self.arena.blocks:
            if region <= last_protected and self.arena.is_const(region):
                self.arena.protect(region, True)
        self.has_scratch_memory = self.device.fill_scratch_memory(setting.poison_for(Part.SCRATCH, 0))
        ending = self._in_fork(memory) if self.device.is_host else self._here(lambda: self._call.bind(memory)())
        if ending.fault and not self.device.is_host:
            return Run(memory, ending, [])
        places = [(region, offset, True) for region, offset in self.arena.stray_writes(setting, memory)]
        problems = [self.wording.stray_access(*place) for place in places]
        if ending.fault and (problem := self._blame(ending.fault, memory)):
            problems.append(problem)
        return Run(memory, ending, problems)

    def _here(self, call: Callable[[], Any]) -> Ending:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, self.request.timeout)  # The signal ends the process if the call hangs.
        try:
            result = call()
            self.device.finish()
        except LaunchError as error:
            fault = self.device.fault()
            if fault:
                return Ending(fault=fault._replace(text=f"faulted with {fault.text}"))
            return Ending(fault=Fault(f"failed: {str(error).splitlines()[-1].strip()}", is_clean=True))
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        return Ending(result_text(self.request.manifest.result, result))

    def _in_fork(self, memory: Memory) -> Ending:
        """Each run gets the library's variables afresh. The arrays are shared with the fork."""
        # A fork pays for each page that it touches, so it is left as little to do as possible.
        step = self._call.bind(memory)
        record = mmap.mmap(-1, _FAULT_RECORD.size)
        record_address = ctypes.addressof(ctypes.c_char.from_buffer(record))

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

    def _blame(self, fault: Fault, memory: Memory) -> Problem | None:
        for region, block in self.arena.blocks.items():
            if fault.address is not None and block.is_near(fault.address):
                is_write = True if block.start <= fault.address < block.end else fault.is_write
                return self.wording.stray_access(region, fault.address - memory.addresses[region], is_write)
        return None
