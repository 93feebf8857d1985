"""Compares a call of a torch extension with a Python reference, which runs in this process on copies of the tensors."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from kilnjit._devices.device import Device
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import mismatches
from kilnjit._sandbox.check.messages import SavedArray, SavedOutputs
from kilnjit._sandbox.check.mismatches import Mismatches, PythonReference
from kilnjit._sandbox.check.wording import Wording
from kilnjit._sandbox.extension import arguments, tensors
from kilnjit._sandbox.extension.arguments import Unpacked
from kilnjit._sandbox.extension.snapshot import ExtensionSnapshot
from kilnjit._sandbox.extension.tensors import Named
from kilnjit._sandbox.manifests import GRADIENT, RESULT


def compare(
    reference: PythonReference, snapshot: ExtensionSnapshot, spool: Spool, actual: SavedOutputs, wording: Wording
) -> Mismatches:
    inputs = mismatches.inputs_of(wording.manifest, spool.folder)
    copies = _copies_of_arguments(snapshot)
    given = tensors.within(copies.named)
    returned, written = _run(reference, copies, snapshot.device)
    expected = dict(given)
    results = [(name, _as_tensor(value)) for name, value in tensors.leaves(RESULT, returned)]
    doubts: list[str] = []
    returns_nothing = RESULT in actual.values and actual.values[RESULT].text == "None"
    if returns_nothing and returned is not None and 0 < len(results) <= len(given):
        # The call writes its outputs into arguments, and the reference returns them.
        values = [value for _, value in results]
        shapes = [tuple(getattr(value, "shape", ())) for value in values]
        writable = {name: array.view.shape for name, array in actual.arrays.items() if name in expected}
        names, doubts = mismatches.arrays_meant_by(shapes, writable, mismatches.changed_by(actual, inputs))
        results = [*zip(names, values, strict=False), (RESULT, None)]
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
    return Mismatches(findings, [name for name, _ in given if name not in written], doubts)


def _copies_of_arguments(snapshot: ExtensionSnapshot) -> Unpacked:
    manifest, device = snapshot.manifest, snapshot.device

    def copy_of(region: int, start: int) -> torch.UntypedStorage:
        storage = arguments.storage_for(manifest, device, region, start)
        original = snapshot.span(region).part(start, storage.nbytes())
        copy = original._replace(address=storage.data_ptr())
        device.within(lambda: copy.take_from(original.address))
        return storage

    return arguments.PackedCall(manifest, device, snapshot.call.function.extension.module).unpack(copy_of)


def _run(reference: PythonReference, unpacked: Unpacked, device: Device) -> tuple[object, set[str]]:
    """Call the reference. Return its result, and the names of the tensors that it wrote."""
    given = tensors.within(unpacked.named)
    versions = _versions(given)
    devices = [] if device.is_host else [device.index]
    with torch.random.fork_rng(devices):  # The call got the same random numbers.
        returned = reference.function(*unpacked.args, **unpacked.keywords)
    device.within(device.finish)
    written = {name for name, version in _versions(given).items() if version is None or version != versions[name]}
    return returned, written


def _versions(named: Named) -> dict[str, int | None]:
    """torch counts each tensor's writes, except in inference mode."""
    return {name: None if tensor.is_inference() else tensor._version for name, tensor in named}


def _as_tensor(value: Any) -> object:
    """Convert another library's array or scalar, if it holds numbers."""
    if isinstance(value, torch.Tensor) or not hasattr(value, "__array__"):
        return value
    with contextlib.suppress(TypeError):
        return torch.from_numpy(value.__array__().copy())
    return value


def _like(actual: SavedArray | None, value: Any, argument_dtypes: set[torch.dtype]) -> object:
    """Convert a value of the reference's to the form of the call's, where the difference is no fault of the call."""
    if not actual:
        return value.item() if isinstance(value, torch.Tensor) and value.shape == () and not value.is_meta else value
    dtype = getattr(torch, actual.view.dtype)
    if isinstance(value, int) and not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        limits = torch.iinfo(dtype)
        return torch.tensor(value, dtype=dtype) if limits.min <= value <= limits.max else value
    if isinstance(value, bool) and dtype == torch.bool:
        return torch.tensor(value)
    if isinstance(value, int | float) and dtype.is_floating_point:
        return torch.tensor(value, dtype=torch.float64).to(dtype)
    if not isinstance(value, torch.Tensor):
        return value
    # A reference is often more precise. But a call may not lower the precision of its own arguments.
    is_same_kind = (value.is_floating_point(), value.is_complex()) == (dtype.is_floating_point, dtype.is_complex)
    is_wider = is_same_kind and value.element_size() > dtype.itemsize and (dtype.is_floating_point or dtype.is_complex)
    may_narrow = dtype in argument_dtypes or value.dtype not in argument_dtypes
    return value.detach().to(dtype) if is_wider and may_narrow else value
