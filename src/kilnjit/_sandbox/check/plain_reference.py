"""Compares a call of a function, kernel or operator with a Python reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit._sandbox import python_reference
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import mismatches
from kilnjit._sandbox.check.messages import SavedArray, SavedOutputs
from kilnjit._sandbox.check.mismatches import Mismatches, PythonReference
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.manifests import RESULT
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit.errors import ArgumentError


class GivenCall(NamedTuple):
    """The arguments that a reference gets. This is a `python_reference.ReferenceCall`."""

    args: Sequence[Any]
    keywords: Mapping[str, Any]
    arrays: Mapping[str, object] = {}  # By name, those arrays of which the C++ function may get a copy.
    output_names: Sequence[str] = ()

    def run_function(self, function: Callable[..., Any]) -> Any:
        return function(*self.args, **self.keywords)

    def given_array(self, name: str) -> object:
        return self.arrays.get(name)


def compare(
    reference: PythonReference,
    call: GivenCall,
    staged: StagedCall,
    spool: Spool,
    actual: SavedOutputs,
    wording: Wording,
) -> Mismatches:
    inputs = mismatches.inputs_of(wording.manifest, spool.folder)
    writable = {name: array.view.shape for name, array in actual.arrays.items()}
    unchecked: list[str] = []

    def choose(shapes: Sequence[object]) -> list[str]:
        names, doubts = mismatches.arrays_meant_by(shapes, writable, mismatches.changed_by(actual, inputs))
        unchecked.extend(doubts)
        return names

    expected = python_reference.run(reference.function, call, staged, spool, choose)
    arrays = {}
    for name, array in actual.arrays.items():
        saved = expected.arrays[name]
        view = array.view._replace(offset=saved.offset, strides=saved.strides)
        arrays[name] = SavedArray(view, f"{spool.folder}/{saved.file}", 0)
    result = actual.values[RESULT]
    if expected.result is not None:
        result = result._replace(text=expected.result)
    elif result.type.kind != "none" and staged.manifest.success is None:
        if not arrays:
            raise ArgumentError(f"the reference must return a number, since {wording.function} writes no array.")
        unchecked.append("the result, which the reference does not return")
    findings = mismatches.find(actual, SavedOutputs(arrays, {RESULT: result}), inputs, reference, wording)
    return Mismatches(list(findings), unchecked=unchecked)
