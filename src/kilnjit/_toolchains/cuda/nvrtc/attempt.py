"""One attempt to compile a source in an NVRTC worker process, with the worker's precompiled header (PCH) if any."""

from __future__ import annotations

import io
import os
import re
import time
from typing import Any, NamedTuple

from kilnjit._cpp import diagnostics, glue
from kilnjit._model.recipe import LINK_PREFIX
from kilnjit._system import log, processes, scratch
from kilnjit._toolchains.cuda.nvrtc import stored_pch, unused_variables, worker_pool
from kilnjit._toolchains.observation import Observation
from kilnjit._toolchains.setbacks import Reason
from kilnjit._toolchains.workspace import LargeFile, Workspace
from kilnjit.errors import CompileError, InterruptedBuildError

# For example: "unit.cu": using precompiled header file "unit.pch"
_PCH_ANNOUNCEMENT = r'(?m)^.*: (creating|using) precompiled header file ".*\n'
# NVRTC has no separate status for a failure to write a PCH, but the error message always contains this word.
_PCH_ERROR = "precompiled"


class DeviceCode(NamedTuple):
    binary: bytes
    ptx: bytes


class NvrtcUnit(NamedTuple):
    """A translation unit, and how it is to be compiled."""

    flags: list[str]
    head: str  # The #include lines. Only these go into a PCH.
    bindings: str  # Generated code that instantiates the requested kernels and exposes them to Python.
    has_includes: bool  # The source may need declarations that NVRTC does not have built in.
    use_pch: bool
    may_drop_variables: bool


class Attempt:
    """One compile in one worker. Failures are returned, because an exception would make the pool end the worker."""

    def __init__(self, worker: worker_pool.Worker, workspace: Workspace) -> None:
        self.worker = worker
        self.workspace = workspace
        self.recipe = workspace.recipe
        (self.source,) = workspace.recipe.sources
        self.stored_entry: LargeFile | None = None

    def run(self, unit: NvrtcUnit) -> DeviceCode | CompileError | Reason:
        if unit.use_pch and not self.worker.precompiled:
            outcome = self._obtain_pch(unit)
            if not self.worker.precompiled:
                self.worker.end()
                if isinstance(outcome, CompileError) and not re.search(_PCH_ERROR, outcome.log):
                    return outcome
                return Reason.PCH_NOT_MADE
        return self._compile(unit)

    def _obtain_pch(self, unit: NvrtcUnit) -> DeviceCode | CompileError | Reason | None:
        """Give the worker a PCH. Return None if the PCH came from the cache, or else the outcome of compiling it."""
        entry = self.stored_entry = stored_pch.entry_for(self.worker, self.workspace)
        if not entry:
            return self._make_pch(unit)
        with entry.claim():
            restored = stored_pch.restore(entry, self.worker, self.workspace)
            if isinstance(restored, worker_pool.Precompiled):
                self.worker.precompiled = restored
                self.worker.has_compiled = True  # The pool now lends this worker only to compiles that use this PCH.
                return None
            if restored is stored_pch.Absence.NOT_YET_MADE:
                start_ns = time.time_ns()
                outcome = self._make_pch(unit)
                if self.worker.precompiled:
                    stored_pch.store(entry, self.worker, self.worker.precompiled, start_ns)
                return outcome
        return self._make_pch(unit)  # The PCH is too small to cache, so make it without the entry's lock.

    def _make_pch(self, unit: NvrtcUnit) -> DeviceCode | CompileError | Reason:
        # NVRTC 13.0 can crash on a PCH from a compile that also instantiated kernels, so request no kernels here.
        return self._compile(unit._replace(bindings=glue.bindings(self.source, [])))

    def _compile(self, unit: NvrtcUnit) -> DeviceCode | CompileError | Reason:
        worker = self.worker
        workspace = self.workspace
        for name in os.listdir(worker.folder):  # Remove the last build's symlinks and sources.
            if name.startswith(LINK_PREFIX):
                scratch.remove(os.path.join(worker.folder, name))
        workspace.populate(worker.folder)
        pch = worker.precompiled
        if pch and pch.stamps != stored_pch.stamps(pch.observation, workspace):
            worker.end()
            return Reason.PCH_IS_STALE

        assembler = pch.assembler if pch and unit.may_drop_variables else None
        ptxas = unused_variables.find_ptxas(assembler, workspace) if assembler else None
        request = self._request(unit, stops_at_ptx=bool(ptxas))
        command = ["nvrtc", *unit.flags, self.source.path]
        workspace.commands[:] = [command]
        processes.announce(command, workspace.settings)
        self._keep_file("unit.cu", request["unit"])
        start_ns = time.time_ns()
        try:
            reply = worker.compile(request, command, self.recipe.label, workspace.settings)
        except CompileError as crash:
            if pch and pch.is_borrowed and self.stored_entry and not isinstance(crash, InterruptedBuildError):
                self.stored_entry.discard()  # The cached PCH might crash every later worker too.
            raise
        if reply is None:
            return Reason.WORKER_RETIRED
        seen = workspace.collect(worker.observer)
        if pch:
            workspace.observation().add(pch.observation)
        messages = self._messages(reply["log"])
        if reply["status"]:
            if pch and not request["fork"]:
                worker.end()  # The worker's next compile could crash. See `_request`.
            shown = [workspace.with_real_paths(word) for word in command]
            return diagnostics.failure(shown, reply["status"], messages, self.recipe.label)

        if pch and pch.is_borrowed:
            self._check_cached_pch(pch, reply["log"])
        workspace.log = messages
        result = DeviceCode(reply["cubin"], reply["ptx"].rstrip(b"\0"))
        if assembler and ptxas:
            ptx = unused_variables.drop(result.ptx)
            assembled = unused_variables.assemble(ptx, ptxas, assembler, workspace)
            if not assembled:
                return Reason.TRIMMED_PTX_REFUSED
            cubin, assembler_log = assembled
            workspace.log += assembler_log
            result = DeviceCode(cubin, ptx)
        self._keep_file("unit.ptx", result.ptx)
        self._keep_file("unit.cubin", result.binary)
        if unit.use_pch and not pch:
            self._remember_pch(seen, start_ns, result)
        return result

    def _request(self, unit: NvrtcUnit, stops_at_ptx: bool) -> dict[str, Any]:
        has_pch = self.worker.precompiled is not None
        flags = list(unit.flags)
        if stops_at_ptx:
            flags[0] = flags[0].replace("-arch=sm_", "-arch=compute_")
        if unit.use_pch:
            flags.append(f"--use-pch={stored_pch.FILE}" if has_pch else f"--create-pch={stored_pch.FILE}")
        # NVRTC misreads a byte order mark and lone CRs. Decoding removes both from the source. In headers,
        # they are removed by native/tools/observer.c, which is preloaded into the worker.
        text = io.TextIOWrapper(io.BytesIO(self.source.text), "utf-8-sig", "surrogateescape").read()
        text = text.replace("\0", " ")  # NVRTC takes a C string, which would end at the first NUL.
        # After a failed compile with a PCH, the worker's next compile can crash. A failed batch of kernels is retried
        # in halves, so compile a batch in a forked child to keep the worker usable. One kernel is not worth a fork.
        is_batch = len(self.recipe.entries or ()) > 1
        return {
            "action": "compile",
            "unit": os.fsencode(unit.head + unit.bindings),
            "headers": {os.fsencode(self.workspace.spell(self.source.path)): text.encode(errors="surrogateescape")},
            "options": [os.fsencode(flag) for flag in flags],
            "fork": has_pch and is_batch,
        }

    def _keep_file(self, name: str, data: bytes) -> None:
        """Write an intermediate file, if the user has asked for them with keep=."""
        if self.workspace.settings.keep is not None:
            self.workspace.write(name, data)

    def _messages(self, raw_log: bytes) -> str:
        """Return NVRTC's log with real paths, and without its announcements about the PCH."""
        messages = self.workspace.with_real_paths(raw_log.rstrip(b"\0").decode(errors="replace"))
        messages, announcements = re.subn(_PCH_ANNOUNCEMENT, "", messages)
        if announcements:
            verb = "reused" if self.worker.precompiled else "made"
            log.debug(f"{verb} a precompiled header for {self.recipe.label}")
        return messages

    def _remember_pch(self, seen: Observation, start_ns: int, result: DeviceCode) -> None:
        """Let the worker reuse its new PCH, unless a header changed while the PCH was being made."""
        if not os.path.exists(os.path.join(self.worker.folder, stored_pch.FILE)):
            return
        seen.shorten_missing(self.workspace.links)
        stamps = stored_pch.stamps_if_older(seen, self.workspace, start_ns)
        if stamps is not None:
            assembler = unused_variables.assembler_if_worthwhile(result.binary, result.ptx)
            self.worker.precompiled = worker_pool.Precompiled(seen, stamps, assembler)

    def _check_cached_pch(self, pch: worker_pool.Precompiled, raw_log: bytes) -> None:
        """Discard a cached PCH if NVRTC did not use it. NVRTC silently ignores a PCH made at different addresses."""
        if re.search(_PCH_ANNOUNCEMENT.encode(), raw_log):
            self.worker.precompiled = pch._replace(is_borrowed=False)
            return
        if entry := stored_pch.entry_for(self.worker, self.workspace):
            entry.discard()
        self.worker.end()
