"""Checks and times the candidates.

Each candidate runs on a capture, in a sandbox, so that none can spoil the caller's arrays or device.
"""

from __future__ import annotations

import numbers
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.precompile import precompile
from kilnjit._backends.device import Device
from kilnjit._capture import folder as capture_folder
from kilnjit._capture import snapshot, transfer
from kilnjit._capture.arguments import Array, describe
from kilnjit._capture.snapshot import VARIABLE_PREFIX, Snapshot
from kilnjit._formats.capture import Blob, Manifest, NoteKind, View
from kilnjit._replay import rebuild
from kilnjit._replay.messages import (
    Failure,
    ReplacementBinary,
    ReplayOutcome,
    ReplayRequest,
    output_name,
    variable_symbols,
)
from kilnjit._replay.replay import run_in, to_difference
from kilnjit._replay.sandbox import Sandbox
from kilnjit._system import counters, log, paths, progress
from kilnjit._tune.candidates import PreparedCandidate
from kilnjit._tune.trials import format_candidate, listing
from kilnjit.errors import (
    ArgumentError,
    CaptureError,
    CompileError,
    Error,
    LaunchError,
    NotPrebuiltError,
    ToolchainError,
)

# Each candidate has a pair: its median seconds and "", or None and the reason why it was dropped.
Trials = tuple[tuple[float | None, str], ...]

_NO_OUTPUT_WARNING = (
    "the reference changed no output, so a candidate that does nothing will pass. Clear the outputs first."
)


class Benchmark:
    """One measurement of a list of candidates.

    The expected outputs come from the reference. If there is none, they come from the first candidate that runs.
    """

    def __init__(self, request: ReplayRequest, timeout: float, scratch: str, device: Device, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._request = request  # Each candidate's request is derived from this one.
        self._timeout = timeout
        self._scratch = scratch
        self._device = device
        self._expected_folder = f"{scratch}/expected"
        self._expected_result: str | None = None
        self._has_expected_outputs = False
        self._seconds: dict[PreparedCandidate, float] = {}
        self._dropped: dict[PreparedCandidate, str] = {}  # The values are the reasons.
        self.failed_builds: list[tuple[PreparedCandidate, CompileError]] = []
        os.mkdir(self._expected_folder)

    def run(
        self,
        candidates: list[PreparedCandidate],
        reference_candidate: PreparedCandidate | None,
        reference_function: Callable[..., Any] | None,
        args: Sequence[Any] | None,
    ) -> Trials:
        """Measure the candidates on `args`, or on the request's existing capture if `args` is None."""
        to_run = [reference_candidate, *candidates] if reference_candidate else candidates
        self._build(to_run)
        if args is not None:
            self._capture_call(to_run, args, reference_function)
        if len(self._dropped) < len(to_run):
            check_is_comparable(capture_folder.read(self._request.folder))
        with progress.showing("tuning", len(to_run)) as advance:
            for candidate in to_run:
                if candidate not in self._dropped:
                    self._measure(candidate)
                if candidate is reference_candidate and candidate in self._dropped:
                    raise LaunchError(f"the reference cannot be run: {self._dropped[candidate]}")
                advance()
        if all(candidate in self._dropped for candidate in candidates):
            reasons = [(format_candidate(item.candidate), self._dropped[item]) for item in candidates]
            raise LaunchError(listing("no candidate is both runnable and right:", reasons))
        return tuple((self._seconds.get(candidate), self._dropped.get(candidate, "")) for candidate in candidates)

    def _build(self, candidates: list[PreparedCandidate]) -> None:
        """Build the candidates together, and drop those that fail."""
        failures = build_together([candidate.function for candidate in candidates], self._device)
        for candidate in candidates:
            if failure := failures.get(candidate.function):
                self._dropped[candidate] = summary(failure)
                if isinstance(failure, CompileError):
                    self.failed_builds.append((candidate, failure))

    def _capture_call(
        self, candidates: list[PreparedCandidate], args: Sequence[Any], reference_function: Callable[..., Any] | None
    ) -> None:
        """Drop the candidates that refuse the arguments, and capture the call of the first that accepts them."""
        steps: list[_core.Step] = []
        refusals = []
        for candidate in candidates:
            if candidate in self._dropped:
                continue
            try:
                step = candidate.function.bind(*args, **candidate.launch_keywords)
                if steps:
                    _check_packed_alike(steps[0], step)
                steps.append(step)
            except Error as error:
                refusals.append(error)
                self._dropped[candidate] = str(error).splitlines()[-1].strip()
        if not steps:
            if refusals:
                raise refusals[0]
            return
        call = Snapshot(steps[0])
        call.prepare()
        os.mkdir(self._request.folder)
        call.save_inputs(self._request.folder)
        if reference_function is not None:
            self._run_reference(reference_function, args, call)

    def _run_reference(self, reference: Callable[..., Any], args: Sequence[Any], call: Snapshot) -> None:
        """Run a Python reference on the caller's own arrays, save what it wrote or returned, and restore the arrays."""
        try:
            result = reference(*args)
            call.device.within(lambda: self._save_reference_outputs(result, call))
        finally:
            call.device.within(lambda: self._restore_inputs(call))
        self._has_expected_outputs = True

    def _save_reference_outputs(self, result: Any, call: Snapshot) -> None:
        call.device.synchronize()
        manifest = call.manifest
        written = [view for view in manifest.views if view.written]
        output_arguments = [view for view in written if not view.name.startswith(VARIABLE_PREFIX)]
        arrays = _arrays_in(result)
        is_number = isinstance(result, numbers.Number) and manifest.result.kind != "none"
        if result is not None and not is_number:
            _check_layouts(arrays, output_arguments)

        returned_arrays = dict(zip(output_arguments, arrays, strict=False))
        for view in written:
            start, size = view.span
            if array := returned_arrays.get(view):
                span = transfer.Span(call.device, array.memory, array.address + start - view.offset, size)
            else:
                span = call.span(view.region, start, size)
            transfer.save(span, self._expected_folder, output_name(view))

        if is_number:
            number = result.item() if hasattr(result, "item") else result  # A NumPy scalar becomes a Python number.
            self._expected_result = snapshot.result_text(manifest.result, number)
        elif not arrays and not self._inputs_have_changed(call):
            log.warn(_NO_OUTPUT_WARNING)

    def _inputs_have_changed(self, call: Snapshot) -> bool:
        return any(transfer.differs(span, self._request.folder, blob) for span, blob in _writable_inputs(call))

    def _restore_inputs(self, call: Snapshot) -> None:
        for span, blob in _writable_inputs(call):
            transfer.load(span, self._request.folder, blob)
        call.device.synchronize()

    def _measure(self, candidate: PreparedCandidate) -> None:
        """Run a candidate, and either record its time or drop it."""
        outcome = self._replay(candidate)
        if outcome.failure:
            self._dropped[candidate] = summary(outcome.failure.message)
            return
        if outcome.mismatches:
            self._dropped[candidate] = summary(to_difference(outcome.mismatches[0]))
            return
        self._seconds[candidate] = statistics.median(outcome.seconds)
        if not self._has_expected_outputs:
            # This run has saved its outputs, and the later candidates are compared with them.
            self._has_expected_outputs = True
            self._expected_result = outcome.returned
            if not outcome.changed_outputs and outcome.returned is None:
                log.warn(_NO_OUTPUT_WARNING)

    def _replay(self, candidate: PreparedCandidate) -> ReplayOutcome:
        _, artifact, entry = candidate.build(self._device.index_to_build_for)
        assert entry.signature is not None
        try:
            rebuild.check_same_parameters(entry.signature, capture_folder.read(self._request.folder))
        except CaptureError as error:
            return ReplayOutcome(failure=Failure("CaptureError", str(error)))
        paths.write_tree(self._scratch, {"binary": artifact.binary})
        binary = ReplacementBinary(f"{self._scratch}/binary", entry.symbol, variable_symbols(artifact))
        request = self._request._replace(binary=binary, launch=candidate.launch)
        if self._has_expected_outputs:
            request = request._replace(expected_folder=self._expected_folder, expected_result=self._expected_result)
        else:
            request = request._replace(compare=False, output_folder=self._expected_folder)
        counters.measurements.add()
        return run_in(self._sandbox, request, self._timeout)


def build_together(functions: Sequence[Function | Kernel], device: Device) -> dict[object, Error]:
    """Build the candidates' functions, and return the error of each that fails."""
    try:
        device.within(lambda: precompile(functions))
    except CompileError as error:
        for _, failure in error.failures:
            if isinstance(failure, NotPrebuiltError | ToolchainError):  # These are not a candidate's fault.
                raise failure from None
        return dict(error.failures)
    return {}


def _check_packed_alike(first: _core.Step, other: _core.Step) -> None:
    """Refuse a candidate that gets other bytes for a default or a struct, since all are tried on the first's."""
    call = other._describe()
    signature = call["signature"]
    arguments = zip(signature.types, call["arguments"], first._describe()["arguments"], strict=False)
    for index, (type, (value, packed), (_, first_packed)) in enumerate(arguments):
        is_built_by_compiler = value is None or isinstance(value, str | dict | tuple | list)
        is_value = type.kind in ("integer", "real", "complex", "record")
        if is_value and is_built_by_compiler and packed != first_packed:
            raise ArgumentError(f"its {signature.label(index)} is packed differently from the first candidate's.")


def check_is_comparable(manifest: Manifest) -> None:
    """Refuse a call that may have outputs that a replay cannot see, and warn of addresses that were not followed."""
    for note, kind in zip(manifest.notes, manifest.note_kinds, strict=True):
        if kind == NoteKind.INCOMPARABLE:
            raise ArgumentError(f"{manifest.signature}\n  cannot be tuned: {note} Use arrays for inputs and outputs.")
        if kind == NoteKind.UNFOLLOWED:
            log.warn(f"tuning {manifest.name}: {note}")


def _writable_inputs(call: Snapshot) -> Iterator[tuple[transfer.Span, Blob]]:
    """Yield the caller's memory and the saved input of each region that the call may write."""
    written_regions = {view.region for view in call.manifest.views if view.written}
    for index, region in enumerate(call.manifest.regions):
        if region.input and index in written_regions:
            yield call.span(index, 0, region.size), region.input


def _arrays_in(result: object) -> list[Array]:
    values = result if isinstance(result, tuple | list) else [result]
    return [array for array in map(describe, values) if array]


def _check_layouts(arrays: list[Array], outputs: list[View]) -> None:
    """Raise an ArgumentError unless the reference returned an array for each output, with the same layout."""
    actual = [(array.dtype, array.shape, array.strides) for array in arrays]
    expected = [(view.dtype, view.shape, view.strides) for view in outputs]
    if not arrays or actual != expected:
        layouts = [f"{view.name} ({view.dtype} {list(view.shape)}, strides {list(view.strides)})" for view in outputs]
        raise ArgumentError(f"the reference must write its outputs, or return arrays laid out as {', '.join(layouts)}.")


def summary(problem: object) -> str:
    """Return the first line of a message, joined with the second if the first is only a signature."""
    lines = str(problem).splitlines() or [""]
    starts_with_signature = lines[0].endswith(")")
    kept = lines[:2] if starts_with_signature else lines[:1]
    return " ".join(line.strip() for line in kept)
