"""Saves a call's inputs for the *sandbox* (the process that runs tuning candidates), and picks inputs to randomise."""

from __future__ import annotations

import re
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.formats.capture import Manifest, NoteKind, View
from kilnjit._sandbox import indirect_state
from kilnjit._sandbox.capture import phantoms
from kilnjit._sandbox.capture.snapshot import POISON, RAW_PREFIX, VARIABLE_PREFIX
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.comparison.messages import CandidateRun, Content, Style
from kilnjit._sandbox.manifests import has_tensor_map, notes_of, views_in
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._sandbox.tolerances import is_floating
from kilnjit._tune import kinds
from kilnjit._tune.call import Candidate, Captured, TunableCall
from kilnjit.errors import ArgumentError, CaptureError

ANY_INTEGER = 0
# Matches the C++ types of strings and containers, whose contents must not be replaced with random data.
TEXT_OR_CONTAINER = r"const char\*$|(const )?std::(string|vector|optional|pair|tuple)[^*]*$"
_SMALL_BYTES = 64 << 10
_MAX_INDEX_LIMITS = 3
_NO_DATA = Content(offset=-1)  # Marks an array of a synthetic call that is larger than the real call's saved array.
_PADDED_DTYPES = ("record", "longdouble")  # These dtypes have padding that is never written, so fill them with zeros.


class Incomparable(CaptureError):
    """The call may have an output that a sandbox cannot see."""


class InputData(NamedTuple):
    """Says what data to fill a call's inputs with."""

    style: Style = Style.REAL
    seed: int = 0
    limit: int | None = None  # Exclusive bound for random integers, or ANY_INTEGER. None keeps the real integers.
    moves_arrays: bool = False  # Align each array only to kinds.ALIGNMENT, the least that the tuner counts as aligned.
    alters_variables: bool = False


class Survey(NamedTuple):
    """Facts about the real call's inputs."""

    is_uniform: bool  # Within each input array all elements are equal, as in a warm-up call.
    integer_limits: Sequence[int]  # Upper bounds to try for random integers, largest first.
    has_variables: bool
    has_addresses: bool
    may_lack_state: bool  # The call may need memory, handles or variables that were not copied to the sandbox.


class Inputs:
    def __init__(self, spool: Spool, as_given: Sequence[str]) -> None:
        self._spool = spool
        self._as_given = set(as_given)
        self.saving_seconds = 0.0
        self._saved: dict[object, Content] = {}
        self._by_names: dict[object, tuple[Content, int]] = {}  # The real call's (content, size) by array names.

    def run_of(self, call: TunableCall, candidate: Candidate, data: InputData, spool: Spool) -> CandidateRun:
        """Describe one candidate's run for the sandbox. Files needed only by this request are written to `spool`."""
        staged = call.stage(candidate)
        run = _run_of_capture(staged, spool) if isinstance(staged, Captured) else self._run_of_call(call, staged, spool)
        manifest = run.manifest
        if notes := notes_of(manifest, NoteKind.INCOMPARABLE):
            raise Incomparable(notes[0])
        regions, contents = list(manifest.regions), list(run.contents)
        for index, region in enumerate(regions):
            views = views_in(manifest, index)
            names = [run.names[view.name] for view in views]
            is_made_up = data.style != Style.REAL and contents[index] != Content() and self._as_given.isdisjoint(names)
            if is_made_up and (dtype := _made_up_dtype(run, index, data)):
                seed = zlib.crc32(f"{names} {data.seed}".encode())
                contents[index] = Content(random_dtype=dtype, seed=seed, limit=data.limit or 0)
            elif contents[index] == _NO_DATA and data.style != Style.REAL:
                raise ArgumentError(f"the elements of {names[0]} cannot be replaced with random data")
            if region.fill == POISON and any(view.dtype in _PADDED_DTYPES for view in views):
                regions[index] = region._replace(fill="00")
            may_move = not (has_tensor_map(manifest, index) or region.symbol or set(names) & set(call.fixed_in_place))
            if data.moves_arrays and may_move and region.remainder % kinds.ALIGNMENT == 0:
                regions[index] = regions[index]._replace(remainder=kinds.ALIGNMENT)
        return run._replace(manifest=manifest._replace(regions=tuple(regions)), contents=tuple(contents))

    def survey(self, call: TunableCall, candidate: Candidate) -> Survey:
        """Summarise a real call's inputs, from the first bytes of each array."""
        with Spool() as spool:
            run = self.run_of(call, candidate, InputData(), spool)
        manifest = run.manifest
        inputs = [
            view for view in manifest.views if run.contents[view.region] != Content() and _is_array(view, manifest)
        ]
        samples = {view: self._first_bytes(view, run.contents[view.region]) for view in inputs}
        # Skip one-element arrays, which are trivially constant. An integer array that holds only 0 is handled below.
        long = [view for view in inputs if len(samples[view]) > view.itemsize]
        constant = [view for view in long if samples[view][view.itemsize :] == samples[view][: -view.itemsize]]
        integers = [view for view in inputs if not is_floating(view.dtype)]
        limits: list[int] = []
        if any(view in constant or not any(samples[view]) for view in integers):
            # Constant integers do not reveal their valid range. They may be indices, so try array sizes as bounds.
            sizes = sorted({size for view in manifest.views for size in view.shape if size > 2}, reverse=True)
            limits = [ANY_INTEGER, *sizes[:_MAX_INDEX_LIMITS], 2]
        elif integers and integers == inputs:  # There are no float arrays to randomise, so randomise the integers.
            limits = [ANY_INTEGER]
        has_addresses = bool(run.pointers) or NoteKind.UNFOLLOWED in manifest.note_kinds
        has_words = any(view.dtype in ("int64", "uint64") for view in inputs)  # Could be handles or addresses.
        return Survey(
            is_uniform=bool(long) and constant == long,
            integer_limits=limits,
            has_variables=any(region.symbol for region in manifest.regions),
            has_addresses=has_addresses,
            may_lack_state=has_addresses or has_words or NoteKind.FRESH_STATE in manifest.note_kinds,
        )

    def _first_bytes(self, view: View, content: Content) -> bytes:
        start, size = view.span
        return self._spool.read(content.file, content.offset + start, min(size, _SMALL_BYTES)) if content.file else b""

    def _run_of_call(self, call: TunableCall, staged: StagedCall, spool: Spool) -> CandidateRun:
        staged.device.within(staged.device.synchronize)
        indirect_state.add_host_variables(staged)
        pointers = indirect_state.follow_addresses(staged)
        manifest = staged.for_sandbox(spool.write(staged.origin[1].binary))
        contents = tuple(self._content(call, staged, index) for index in range(len(manifest.regions)))
        # Do not compare tables of addresses, which differ in each run, or host globals, which may be call counters.
        ignored = {pointer.region for pointer in pointers}
        ignored |= {index for index, region in enumerate(manifest.regions) if region.symbol and region.memory == "host"}
        outputs = [view for view in manifest.views if view.written and view.name not in staged.scratch_views]
        compared = tuple(view.name for view in outputs if view.region not in ignored)
        names = {view.name: staged.name_of(view.name) for view in manifest.views}
        return CandidateRun(manifest, contents, names, compared, pointers)

    def _content(self, call: TunableCall, staged: StagedCall, index: int) -> Content:
        region, views = staged.manifest.regions[index], views_in(staged.manifest, index)
        span = staged.span(index)
        is_dense = all(view.is_dense or view.name in staged.scratch_views for view in views)
        # An output is normally not saved but filled with a marker byte, which differs between runs. A strided output
        # is saved, or else the markers left in the gaps between its elements would compare as different.
        if (index in staged.filled_regions and is_dense) or not region.size:
            return Content()
        names = tuple(staged.name_of(view.name) for view in views)
        if not phantoms.has_memory(span.address):
            content, size = self._by_names.get(names, (Content(), -1))
            return content if region.size <= size else _NO_DATA
        is_named = all(view.name in staged.array_names for view in views)
        if not is_named and region.size <= _SMALL_BYTES:  # Key on content: a string's address varies by candidate.
            key: object = staged.device.within(lambda: span.read().raw)
        else:
            key = (call, names, tuple(view.span for view in views)) if is_named else (span.address, span.size)
        if key not in self._saved:
            # Make the file offset equal the region's offset within a page, so that the sandbox can mmap the file.
            start = time.monotonic()
            self._saved[key] = Content(self._spool.save(span, region.remainder).file, region.remainder)
            self.saving_seconds += time.monotonic() - start
            self._by_names.setdefault(names, (self._saved[key], region.size))
        return self._saved[key]


def _run_of_capture(captured: Captured, spool: Spool) -> CandidateRun:
    manifest = captured.manifest._replace(binary=spool.write(captured.binary), run_paths=())
    contents = tuple(Content(f"{captured.folder}/{region.input.file}") for region in manifest.regions if region.input)
    written = tuple(view.name for view in manifest.views if view.written)
    return CandidateRun(manifest, contents, {view.name: view.name for view in manifest.views}, written, pointers=())


def _is_array(view: View, manifest: Manifest) -> bool:
    types = [item.type for item in manifest.arguments if item.name == view.name]
    is_value = any(re.match(TEXT_OR_CONTAINER, type) for type in types)
    is_of_numbers = view.dtype in DTYPE_SIZES and view.dtype != "longdouble"
    return is_of_numbers and not is_value and not view.name.startswith(VARIABLE_PREFIX)


def _made_up_dtype(run: CandidateRun, region: int, data: InputData) -> str:
    """Return the dtype of the random data for a region, or "" if the region keeps its real data."""
    manifest = run.manifest
    views = views_in(manifest, region)
    if any(pointer.region == region for pointer in run.pointers):
        return ""
    if manifest.regions[region].symbol:  # A global variable's type is unknown, so use bytes that suit most types.
        return ("float32" if manifest.regions[region].size % 4 == 0 else "bool") if data.alters_variables else ""
    if len({view.dtype for view in views}) != 1 or not all(_is_array(view, manifest) for view in views):
        return ""
    view = views[0]
    if is_floating(view.dtype):
        return view.dtype
    # If the call also has float arrays, a writable integer array probably holds counters or locks.
    is_counter = view.written and any(is_floating(other.dtype) for other in manifest.views)
    return "" if data.limit is None or is_counter or view.name.startswith(RAW_PREFIX) else view.dtype
