"""Compares a checked call's outputs with those of a Python reference."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._model.dtypes import contiguous_strides
from kilnjit._model.formats.capture import Manifest, ResultValue
from kilnjit._model.numbers import NUMBER_KINDS
from kilnjit._sandbox import tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.check import outputs
from kilnjit._sandbox.check.messages import Finding, SavedArray, SavedOutputs
from kilnjit._sandbox.check.wording import Wording, shown

_OUTPUT_NAME = r"(?i).*(out|dst|dest|result)"
_SMALLEST_TOLERANCE = 5e-324  # With no tolerance at all, bits are compared, and -0 would differ from 0.


class PythonReference(NamedTuple):
    function: Callable[..., Any]
    rtol: float | None
    atol: float | None

    def tolerances_for(self, dtype: str, expected: memoryview) -> tuple[float, float]:
        rtol, atol = tolerances.of_rounding(dtype, expected, self.rtol)
        atol = max(atol, tolerances.negligible(dtype, expected)) if self.atol is None else self.atol
        return rtol, max(atol, _SMALLEST_TOLERANCE)


class Mismatches(NamedTuple):
    findings: list[Finding]
    read_only: Collection[str] = ()  # The arrays that the reference is known not to write.
    unchecked: Sequence[str] = ()


def inputs_of(manifest: Manifest, folder: str) -> dict[str, SavedArray]:
    """Return each array that has content before the call."""
    blobs = {view: manifest.regions[view.region].input for view in manifest.views}
    return {view.name: SavedArray(view, f"{folder}/{blob.file}", view.span[0]) for view, blob in blobs.items() if blob}


def changed_by(actual: SavedOutputs, inputs: Mapping[str, SavedArray]) -> list[str]:
    """Return the names of the inputs that a call has changed."""
    return [name for name, array in actual.arrays.items() if name in inputs and not _is_equal(array, inputs[name])]


def arrays_meant_by(
    shapes: Sequence[object], writable: Mapping[str, tuple[int, ...]], changed: Collection[str]
) -> tuple[list[str], list[str]]:
    """Return the arguments that a reference means by returning arrays of these shapes, and any doubt about that.

    Those named like outputs come first, then those that the call changed, and then the last ones.
    """
    fitting = [name for name, shape in writable.items() if shape in shapes]
    if len(fitting) < len(shapes):
        fitting = list(writable)
    named = [name for name in fitting if re.match(_OUTPUT_NAME, name)]
    chosen = sorted(fitting, key=lambda name: (name in named, name in changed))[-len(shapes) :]
    unsure = [name for name in chosen if name not in (*named, *fitting[-len(shapes) :])]
    advice = "To be sure, have the reference write it"
    doubts = [f"whether {name!r} is where the reference's result belongs. {advice}" for name in unsure]
    return [name for name in fitting if name in chosen], doubts


def find(
    actual: SavedOutputs,
    expected: SavedOutputs,
    inputs: Mapping[str, SavedArray],
    reference: PythonReference,
    wording: Wording,
) -> Iterator[Finding]:
    has_other_form = False
    for name in dict.fromkeys([*actual.arrays, *actual.values, *expected.arrays, *expected.values]):
        got, wanted = actual.arrays.get(name), expected.arrays.get(name)
        if got and wanted and outputs.is_alike(got, wanted):
            if finding := _compare_arrays(got, wanted, inputs.get(name), reference, wording):
                yield finding
        elif not (has_other_form or _values_agree(actual.values.get(name), expected.values.get(name), reference)):
            has_other_form = True  # One such finding is enough. A list in place of a tensor would give one an item.
            texts = outputs.describe(name, actual), outputs.describe(name, expected)
            message = f"{shown(name)} is {texts[0]}, but the reference gives {texts[1]}"
            yield Finding("mismatch", name, message, kernel=wording.blamed_kernel)


def _values_agree(got: ResultValue | None, wanted: ResultValue | None, reference: PythonReference) -> bool:
    if not (got and wanted):
        return False
    if got.text is None or wanted.text is None:  # Of such values, only the types can be compared.
        return got == wanted
    got_number, wanted_number = _as_number(got), _as_number(wanted)
    if got_number is None or wanted_number is None:
        return got.text == wanted.text
    if got.type.kind == "integer":
        return got_number == wanted_number
    rtol, atol = reference.tolerances_for(got.type.dtype, memoryview(b""))
    return tolerances.results_agree(got.type, repr(wanted_number), repr(got_number), rtol, atol)


def _as_number(value: ResultValue) -> complex | None:
    if value.type.kind not in NUMBER_KINDS or value.text is None:
        return None
    if value.text in ("False", "True"):
        return value.text == "True"
    for kind in (int, float, complex):
        with contextlib.suppress(ValueError):
            return kind(value.text)
    return None


def _compare_arrays(
    got: SavedArray, wanted: SavedArray, before: SavedArray | None, reference: PythonReference, wording: Wording
) -> Finding | None:
    view = got.view._replace(strides=contiguous_strides(got.view.shape, got.view.itemsize))
    actual, expected = _contiguous(got), _contiguous(wanted)
    if not len(actual):
        return None
    # An input that the reference leaves alone must stay exactly as it was.
    is_input = before is not None and _is_equal(wanted, before)
    limits = (0.0, 0.0) if is_input else reference.tolerances_for(view.dtype, expected)
    addresses = transfer.address_of(expected), transfer.address_of(actual)
    deviation = tolerances.compare(*addresses, len(actual), view.dtype, *limits)
    if not deviation:
        return None
    element, position = wording.position(view, deviation.offset)
    value, right = (_number_text(number, view.dtype) for number in (deviation.actual, deviation.expected))
    if is_input:
        problem = f"{wording.function} changed {wording.array(view)}, which the reference leaves as it is"
        return wording.finding("const_written", view, f"{problem}: {position} is {value}, not {right}", element)
    count = min(deviation.differing, math.prod(view.shape))
    problem = f"{wording.array(view)} differs from the reference's in {count:,} of its elements"
    return wording.finding("mismatch", view, f"{problem}: {position} is {value}, not {right}", element)


def _number_text(number: float, dtype: str) -> str:
    is_exact_in_nine_digits = tolerances.is_floating(dtype) and dtype not in ("float64", "complex128")
    return repr(float(f"{number:.9g}")) if is_exact_in_nine_digits else repr(number)


def _is_equal(one: SavedArray, other: SavedArray) -> bool:
    if not outputs.is_alike(one, other):
        return False
    first, second = _contiguous(one), _contiguous(other)
    return not (len(first) and tolerances.compare(transfer.address_of(first), transfer.address_of(second), len(first)))


def _contiguous(array: SavedArray) -> memoryview:
    view, stored = array.view, outputs.mapped(array)
    strides = contiguous_strides(view.shape, view.itemsize)
    if view.strides == strides or not len(stored):
        return stored
    elements = memoryview(bytearray(math.prod(view.shape) * view.itemsize))
    first = transfer.address_of(stored) + view.offset - view.span[0]
    _core.copy_elements(transfer.address_of(elements), first, view.itemsize, view.shape, strides, view.strides)
    return elements
