"""Compares a call of a torch extension with a Python reference, which runs in this process on copies of the tensors."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from kilnjit._sandbox import python_reference
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import mismatches
from kilnjit._sandbox.check.messages import SavedArray, SavedOutputs
from kilnjit._sandbox.check.mismatches import Mismatches, PythonReference
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.extension import arguments, tensors
from kilnjit._sandbox.extension.snapshot import ExtensionSnapshot
from kilnjit._sandbox.extension.tensors import Named
from kilnjit._sandbox.manifests import GRADIENT, RESULT
from kilnjit.errors import ArgumentError


def compare(
    reference: PythonReference, snapshot: ExtensionSnapshot, spool: Spool, actual: SavedOutputs, wording: Wording
) -> Mismatches:
    inputs = mismatches.inputs_of(wording.manifest, spool.folder)
    given, returned, written = _run(reference, snapshot)
    expected = dict(given)
    results = list(tensors.leaves(RESULT, returned))
    returns_nothing = RESULT in actual.values and actual.values[RESULT].text == "None"
    if returns_nothing and returned is not None and given:
        # The call writes its outputs into arguments, and the reference returns them.
        names = python_reference.returned_names(len(results), list(expected), mismatches.changed_by(actual, inputs))
        if len(names) != len(results):
            raise ArgumentError(f"the reference returns {len(results)} values, but the call has {len(names)} tensors.")
        results = [*zip(names, [value for _, value in results], strict=True), (RESULT, None)]
    elif len(results) == 1:  # A list of one tensor is as good as that tensor.
        names = [name for name in (*actual.arrays, *actual.values) if name.startswith(RESULT)]
        results = [(names[0], results[0][1])] if len(names) == 1 else results
    expected |= results

    argument_dtypes = {tensor.dtype for _, tensor in given if tensor.is_floating_point() or tensor.is_complex()}
    converted = [(name, _like(actual.arrays.get(name), value, argument_dtypes)) for name, value in expected.items()]
    with open(spool.new_path(), "wb") as file:
        saved = tensors.save(converted, file)
    arrays = {name: array for name, array in actual.arrays.items() if not name.startswith(GRADIENT)}
    findings = list(mismatches.find(actual._replace(arrays=arrays), saved, inputs, reference, wording))
    written |= {*dict(results), *mismatches.changed_by(saved, inputs)}
    return Mismatches(findings, read_only=[name for name, _ in given if name not in written])


def _run(reference: PythonReference, snapshot: ExtensionSnapshot) -> tuple[Named, object, set[str]]:
    """Call the reference. Return the tensors that it got, its result, and the names of the tensors that it wrote."""
    manifest, device = snapshot.manifest, snapshot.device

    def copy_of(region: int, start: int) -> torch.UntypedStorage:
        storage = arguments.storage_for(manifest, device, region, start)
        original = snapshot.span(region).part(start, storage.nbytes())
        copy = original._replace(address=storage.data_ptr())
        transfer = copy.copy_in if copy.memory == "host" else copy.copy_from
        device.within(lambda: transfer(original.address))
        return storage

    unpacked = arguments.PackedCall(manifest, device, snapshot.call.function.extension.module).unpack(copy_of)
    given = unpacked.tensors()
    versions = _versions(given)
    devices = [] if device.is_host else [device.index]
    with torch.random.fork_rng(devices):  # The call got the same random numbers.
        returned = reference.function(*unpacked.args, **unpacked.keywords)
    device.within(device.finish)
    written = {name for name, version in _versions(given).items() if version is None or version != versions[name]}
    return given, returned, written


def _versions(named: Named) -> dict[str, int | None]:
    """torch counts each tensor's writes, except in inference mode."""
    return {name: None if tensor.is_inference() else tensor._version for name, tensor in named}


def _like(actual: SavedArray | None, value: Any, argument_dtypes: set[torch.dtype]) -> object:
    """Convert a value of the reference's to the form of the call's, where the difference is no fault of the call."""
    if not actual:
        is_number = isinstance(value, numbers.Number | torch.Tensor) and getattr(value, "shape", None) == ()
        return value.item() if is_number else value
    dtype = getattr(torch, actual.view.dtype)
    if isinstance(value, numbers.Number):
        return torch.tensor(value, dtype=dtype if dtype.is_floating_point or value == int(value.real) else None)  # type: ignore[attr-defined]
    if type(value).__module__ == "numpy":
        value = torch.tensor(value.copy())
    if not isinstance(value, torch.Tensor):
        return value
    # A reference is often more precise. But a call may not lower the precision of its own arguments.
    is_same_kind = (value.is_floating_point(), value.is_complex()) == (dtype.is_floating_point, dtype.is_complex)
    is_wider = is_same_kind and value.element_size() > dtype.itemsize and (dtype.is_floating_point or dtype.is_complex)
    may_narrow = dtype in argument_dtypes or value.dtype not in argument_dtypes
    return value.detach().to(dtype) if is_wider and may_narrow else value
