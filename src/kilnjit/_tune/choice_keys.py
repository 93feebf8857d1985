"""Describes what a stored tuning choice depends on: the call's arguments, and the headers that its candidates read."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from kilnjit import _backends, _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._backends.device import Device
from kilnjit._build import bundle_inputs
from kilnjit._call import plan
from kilnjit._capture import arguments
from kilnjit._formats.capture import Argument, Manifest
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit.errors import CaptureError

HeaderStates = tuple[tuple[str, str], ...]  # Each pair is a header's relative path and its file state.

# The memory behind an argument of such a type holds a value that the caller gave, and not an array.
_TEXT_OR_CONTAINER = r"const char\*$|(const )?std::(string|vector|optional|pair|tuple)[^*]*$"
_NUMPY_SCALAR_PREFIX = r"^np\.\w+"  # This matches the `np.float32` of `np.float32(0.5)`.


class Problem(NamedTuple):
    """The facts about a call's arguments that go into the key of a choice.

    A live call and its capture give the same facts, so that a program finds a choice that was made on the capture.
    """

    layout: list[object]  # Each array's dtype, shape and strides, each integer, and whether each other value is null.
    numbers: list[str]  # The real and complex numbers, as text.
    contents: list[str]  # The contents of strings, bytes and structs.
    device: Device


def problem_of_arguments(args: Sequence[Any], function: Function | Kernel) -> Problem:
    values = list(_flattened(args))
    arrays = [arguments.describe(value) for value in values]
    problem = Problem(layout=[], numbers=[], contents=[], device=_device_of(arrays, function))
    for value, array in zip(values, arrays, strict=True):
        is_integer = hasattr(value, "__index__")
        if array:
            problem.layout.append([array.dtype, array.shape, array.strides, array.map])
        elif is_integer:
            problem.layout.append(int(value))
        else:
            problem.layout.append(value is None)

        is_struct = array is not None and array.dtype == "record" and not array.shape
        if isinstance(value, str | ctypes.c_char_p):
            problem.contents.append(repr(getattr(value, "value", value)))
        elif isinstance(value, bytes) or is_struct:
            problem.contents.append(digest(bytes(memoryview(value))))
        elif not array and not is_integer:
            with contextlib.suppress(TypeError):  # None and streams are not numbers.
                problem.numbers.append(_number_text(value))
    return problem


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values. A struct's fields follow a text with their names, and a list's items one with their number."""
    for value in values:
        if hasattr(value, "_asdict"):
            value = value._asdict()
        if isinstance(value, dict):
            names = sorted(value, key=str)
            yield repr(names)
            yield from _flattened(value[name] for name in names)
        elif isinstance(value, tuple | list | range):
            yield f"{len(value)} items"
            yield from _flattened(value)
        else:
            yield os.fspath(value) if isinstance(value, os.PathLike) else value


def problem_of_capture(manifest: Manifest, device_index: int) -> Problem:
    if manifest.target == "triton":
        raise CaptureError("a Triton-Ascend capture has no source to tune.")
    device = _backends.open_device(manifest.target, -1 if manifest.device == "host" else device_index)
    problem = Problem(layout=[], numbers=[], contents=[], device=device)
    fields = [field for argument in manifest.arguments for field in argument.fields]
    for argument in (*manifest.arguments, *fields):
        view = next((view for view in manifest.views if view.name == argument.name), None)
        if view:
            problem.layout.append([view.dtype, view.shape, view.strides, argument.map])
            if re.match(_TEXT_OR_CONTAINER, argument.type):
                problem.contents.append(str(manifest.regions[view.region].input))
        elif argument.integer is not None:
            problem.layout.append(argument.integer)
        else:
            is_null = argument.shown == "null"
            problem.layout.append(is_null)
            if argument.kind == "value" and not is_null:
                _add_number_or_contents(argument, problem)
    return problem


def base_folder(program: Program) -> str:
    """Return the folder that a choice's paths are relative to, so that a project can move."""
    first_source = program.sources.origins[0]
    is_file = first_source.text is None
    return os.path.dirname(first_source.path) if is_file else "/"


def header_states(builds: Iterable[tuple[Recipe, Artifact]], base: str, settings: Settings) -> HeaderStates:
    """Return the state of each of the user's headers that these builds read or looked for."""
    states = {}
    for recipe, artifact in builds:
        links = bundle_inputs.links_of(recipe, settings)
        for path, state in bundle_inputs.user_headers(recipe, artifact, settings).items():
            states[os.path.relpath(resolve(path, links), base)] = state
    return tuple(sorted(states.items()))


def have_changed(headers: HeaderStates, base: str) -> bool:
    """Say whether any header has changed since its state was stored.

    As with a bundle, a header whose folder is missing is ignored: it was not shipped, so it cannot have been edited.
    """
    states = {os.path.normpath(os.path.join(base, path)): state for path, state in headers}
    shipped = {path: state for path, state in states.items() if os.path.isdir(os.path.dirname(path))}
    changed_path, _ = file_state.first_change(shipped, {}, b"")
    return changed_path is not None


def _device_of(arrays: list[arguments.Array | None], function: Function | Kernel) -> Device:
    """Return the device of the first array that is on one. Otherwise a kernel gets the current GPU."""
    for array in arrays:
        if array and array.memory != "host":
            return _backends.open_device(plan.target_for_memory(array.memory), array.device)
    if isinstance(function, Kernel):
        current_gpu = _core.in_context(-1, lambda index, _context: index)
        return _backends.open_device("kernel", current_gpu)
    return _backends.open_device("kernel", -1)  # An index of -1 gives the host.


def _number_text(value: Any) -> str:
    """Return a real or complex number as text for a key.

    A capture shows a NumPy float by its shortest decimal form, so that form is used here too.
    """
    dtype = getattr(value, "dtype", None)
    is_numpy_float = getattr(dtype, "kind", None) in ("f", "c")
    return repr(complex(str(value) if is_numpy_float else value))


def _add_number_or_contents(argument: Argument, problem: Problem) -> None:
    """Add a captured value to `numbers` if it is shown as a number, and to `contents` otherwise."""
    try:
        number = complex(re.sub(_NUMPY_SCALAR_PREFIX, "", argument.shown))
    except ValueError:
        problem.contents.append(argument.packed)
    else:
        problem.numbers.append(repr(number))
