"""What a stored tuning choice depends on: the call's arguments, and the files that its candidates were built from."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kilnjit import _backends, _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._backends.device import Device
from kilnjit._build import bundle_inputs
from kilnjit._call import plan
from kilnjit._capture import snapshot
from kilnjit._formats.capture import Argument, Manifest
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit.errors import CaptureError

Files = tuple[tuple[str, str], ...]


class Problem(NamedTuple):
    """A program's call and its capture give the same, so that the program finds a choice made on the capture."""

    layout: list[object]  # Each array's dtype, shape and strides, and each integer.
    numbers: list[str]  # The real and complex ones.
    contents: list[str]  # Of text, bytes and structs.
    device: Device


def problem_of(args: Sequence[Any], function: Function | Kernel) -> Problem:
    arrays = [snapshot.describe(value) for value in args]
    if placed := next((array for array in arrays if array and array.memory != "host"), None):
        device = _backends.open_device(plan.target_for_memory(placed.memory), placed.device)
    else:
        current = _core.in_context(-1, lambda index, _: index) if isinstance(function, Kernel) else -1
        device = _backends.open_device("kernel", current)
    problem = Problem([], [], [], device)
    for value, array in zip(args, arrays, strict=True):
        if array:
            problem.layout.append([array.dtype, array.shape, array.strides, array.map])
        else:
            problem.layout.append(int(value) if hasattr(value, "__index__") else value is None)
        if isinstance(value, str | ctypes.c_char_p):
            problem.contents.append(repr(getattr(value, "value", value)))
        elif isinstance(value, bytes) or (array and array.dtype == "record" and not array.shape):
            problem.contents.append(digest(bytes(memoryview(value))))
        elif not (array or hasattr(value, "__index__")):
            with contextlib.suppress(TypeError):  # None and streams are no numbers.
                problem.numbers.append(_number_text(value))
    return problem


def _number_text(value: Any) -> str:
    """A capture shows a NumPy float by its fewest digits, so those digits count here too."""
    is_numpy_float = getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")
    return repr(complex(str(value) if is_numpy_float else value))


def problem_of_capture(manifest: Manifest, device: int) -> Problem:
    if manifest.target == "triton":
        raise CaptureError("a Triton-Ascend capture has no source to tune.")
    problem = Problem([], [], [], _backends.open_device(manifest.target, -1 if manifest.device == "host" else device))
    for item in manifest.arguments:
        if view := next((view for view in manifest.views if view.name == item.name), None):
            problem.layout.append([view.dtype, view.shape, view.strides, item.map])
            if item.type == "const char*":
                problem.contents.append(str(manifest.regions[view.region].input))
            continue
        problem.layout.append(item.shown == "null" if item.integer is None else item.integer)
        if item.kind == "value" and item.integer is None and item.shown != "null":
            _add_value(item, problem)
    return problem


def _add_value(item: Argument, problem: Problem) -> None:
    try:
        problem.numbers.append(repr(complex(re.sub(r"^np\.\w+", "", item.shown))))
    except ValueError:
        problem.contents.append(item.packed)


def base_folder(program: Program) -> str:
    """The folder that a choice's paths are relative to, so that a project can move."""
    first = program.sources.origins[0]
    return os.path.dirname(first.path) if first.text is None else "/"


def files_of(builds: Iterable[tuple[Recipe, Artifact]], base: str, settings: Settings) -> Files:
    """The user's headers that these builds read or sought."""
    found = {}
    for recipe, artifact in builds:
        links = bundle_inputs.links_of(recipe, settings)
        for path, state in bundle_inputs.user_headers(recipe, artifact, settings).items():
            found[os.path.relpath(resolve(path, links), base)] = state
    return tuple(sorted(found.items()))


def have_changed(files: Files, base: str) -> bool:
    """As for a bundle, a folder that is not here was not shipped, and cannot have been edited."""
    state = {os.path.normpath(os.path.join(base, path)): was for path, was in files}
    shipped = {path: was for path, was in state.items() if os.path.isdir(os.path.dirname(path))}
    return file_state.first_change(shipped, {}, b"")[0] is not None
