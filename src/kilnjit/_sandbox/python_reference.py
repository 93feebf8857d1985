"""Runs a *reference*, a Python function that gives a call's right outputs, in this process. Saves those outputs."""

from __future__ import annotations

import numbers
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from kilnjit import _devices
from kilnjit._call import outputs
from kilnjit._call.exporters import is_array
from kilnjit._model.formats.capture import Blob, View
from kilnjit._model.numbers import NUMBER_KINDS
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.arguments import Array, describe
from kilnjit._sandbox.capture.snapshot import VARIABLE_PREFIX, result_text
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.comparison.messages import Expected, ExpectedArray
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._sandbox.tolerances import is_floating
from kilnjit._system import file_state
from kilnjit.errors import ArgumentError


class ReferenceCall(Protocol):
    @property
    def output_names(self) -> Sequence[str]:
        """The outputs that the reference must return."""

    def run_function(self, function: Callable[..., Any]) -> Any:
        """Call a reference with the call's arguments."""

    def given_array(self, name: str) -> object:
        """Return the caller's original array with this name, or None. The C++ function may receive a copy instead."""


def run(
    function: Callable[..., Any],
    call: ReferenceCall,
    staged: StagedCall,
    spool: Spool,
    choose: Callable[[Sequence[object]], list[str]] | None = None,
) -> Expected:
    """Call the reference and save the outputs that it returns or writes. Then restore the caller's arrays.

    With `choose`, a reference may return only some of the writable arrays. It gets their shapes, and names them.
    """
    views = {
        staged.name_of(view.name): view
        for view in staged.manifest.views
        if view.name not in staged.scratch_views and not view.name.startswith(VARIABLE_PREFIX)
    }
    written = {name: view for name, view in views.items() if view.written}
    given = {name: _given(call, staged, view) for name, view in views.items() if name not in call.output_names}
    in_place = {name: array for name, array in given.items() if name in written}
    backups = {name: spool.save(span_of(array)) for name, array in given.items()}
    try:
        returned = call.run_function(lambda *args, **keywords: function(*_aliased(args), **_aliased(keywords)))
        values = _as_list(returned)
        names = list(call.output_names or written)
        result = None
        has_result = staged.manifest.result.kind in NUMBER_KINDS and staged.manifest.success is None
        # The reference may also return the value that the C++ function should return. That value follows the output
        # arrays, or is the only value if the reference writes its outputs in place.
        is_last_a_result = len(values) == len(names) + 1 or (len(values) == 1 and not call.output_names)
        if has_result and is_last_a_result and not getattr(values[-1], "shape", ()):
            number = values.pop()
            result = result_text(staged.manifest.result, number.item() if hasattr(number, "item") else number)
        shapes = [tuple(getattr(value, "shape", ())) if _is_numeric(value) else None for value in values]
        if values and choose and not call.output_names:
            names = choose(shapes)
        if (values or call.output_names) and shapes != [written[name].shape for name in names]:
            wanted = ", ".join(f"{name} ({written[name].dtype} {list(written[name].shape)})" for name in names)
            expected = f"write its outputs, or return arrays laid out as {wanted}" if wanted else "return no array"
            raise ArgumentError(f"the reference must {expected}.")
        values = [_with_dtype(value, written[name]) for name, value in zip(names, values, strict=False)]
        arrays = in_place | {name: described(value) for name, value in zip(names, values, strict=False)}
        return Expected({name: _save(array, spool) for name, array in arrays.items()}, result)
    finally:
        for name, blob in backups.items():
            _restore(span_of(given[name]), blob, spool)


def _aliased(value: Any) -> Any:
    """Give each torch or NumPy array a new object for its memory. The caller's keeps its shape, history and version."""
    if type(value) in (list, tuple):
        return type(value)(map(_aliased, value))
    if type(value) is dict:
        return {key: _aliased(item) for key, item in value.items()}
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor):
        return value.data
    return value.view() if numpy and isinstance(value, numpy.ndarray) else value


def _given(call: ReferenceCall, staged: StagedCall, view: View) -> Array:
    """Return the array that the reference receives for `view`, one of the C++ function's array arguments."""
    if array := describe(call.given_array(staged.name_of(view.name))):
        return array
    _, memory, address, _ = staged.span(view.region).part(view.offset, 0)
    device_index = staged.device.index
    return Array(address, view.dtype, view.itemsize, view.shape, view.strides, memory, device_index, None)


def _restore(span: Span, backup: Blob, spool: Spool) -> None:
    """Restore memory from its backup. Skip the write if nothing changed, since the memory may be read-only."""
    current = spool.save(span)
    paths = [os.path.join(spool.folder, blob.file) for blob in (backup, current)]
    if file_state.digest_file(paths[0]) != file_state.digest_file(paths[1]):
        span.device.within(lambda: transfer.load(span, spool.folder, backup))
        span.device.within(span.device.finish)
    spool.delete(backup.file)
    spool.delete(current.file)


def _as_list(returned: object) -> list[Any]:
    if isinstance(returned, tuple | list):
        return list(returned)
    return [] if returned is None else [returned]


def _is_numeric(value: object) -> bool:
    return hasattr(value, "shape") or isinstance(value, numbers.Number)


def _with_dtype(value: Any, view: View) -> Any:
    """Convert a reference's output to the dtype that the C++ function writes. A reference is often more precise."""
    is_real = "complex" not in view.dtype
    if is_real and "complex" in str(getattr(value, "dtype", type(value))):
        raise ArgumentError(f"the reference returns complex numbers for {view.name}, whose dtype is {view.dtype}.")
    if hasattr(value, "detach"):
        converted = value.detach().to(getattr(sys.modules["torch"], view.dtype)).resolve_conj().resolve_neg()
    else:
        import numpy

        dtype: Any = outputs.numpy_dtype(view.dtype) if view.dtype != "record" else None
        value = value if is_array(value) else numpy.asarray(value)
        converted = value.astype(dtype or value.dtype)
    is_rounded = is_floating(view.dtype) or not is_real or converted.dtype == value.dtype
    if not (is_rounded or bool((converted == value).all())):
        raise ArgumentError(f"the reference returns values for {view.name} that {view.dtype} cannot hold.")
    return converted


def described(value: object) -> Array:
    array = describe(value)
    if not array:
        raise ArgumentError(f"the reference has returned a {type(value).__name__}, which cannot be read as an array.")
    return array


def span_of(array: Array) -> Span:
    """Return an array's memory, once all work on its device has finished."""
    device = _devices.for_memory(array.memory).open_device(array.device)
    device.within(device.finish)
    return Span(device, array.memory, *array.view().span)


def _save(array: Array, spool: Spool) -> ExpectedArray:
    span = span_of(array)
    return ExpectedArray(spool.save(span).file, array.address - span.address, array.strides)
