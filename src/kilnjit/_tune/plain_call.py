"""Defines the calls that `kilnjit.tune` gives to the tuner, and the key of their choice."""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core, _devices
from kilnjit._api.callables import Function, Kernel
from kilnjit._call.exporters import is_array
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Launch, Manifest
from kilnjit._model.options import NAMES as OPTION_NAMES
from kilnjit._sandbox import rebuild
from kilnjit._sandbox.capture import arguments
from kilnjit._sandbox.capture.snapshot import VARIABLE_PREFIX, Snapshot, StagedCall
from kilnjit._sandbox.replay.messages import variable_symbols
from kilnjit._system.hashing import digest, digest_of
from kilnjit._tune import kinds, python_reference
from kilnjit._tune.call import Call, Candidate, Captured, Rules
from kilnjit._tune.inputs import TEXT_OR_CONTAINER
from kilnjit._tune.store import options_outside_recipe, recipe_of
from kilnjit.errors import ArgumentError, CaptureError, suggestion

_NON_OPTION_NAMES = ("template", *Launch._fields)
_NUMPY_SCALAR_PREFIX = r"^np\.\w+"  # This matches the `np.float32` of `np.float32(0.5)`.


class Target(NamedTuple):
    """The function being tuned, with a candidate's settings applied."""

    function: Function | Kernel
    keywords: Mapping[str, Any]
    launch: Launch | None


def target_of(function: Function | Kernel, values: object, shared_launch: Mapping[str, Any]) -> Target:
    if not isinstance(values, Mapping):
        raise ArgumentError(
            f"a candidate is a dict, such as {{'template': (128, 4), 'block': 128}}, but got {values!r}."
        )
    for name in values.keys() - {*_NON_OPTION_NAMES, *OPTION_NAMES}:
        advice = (
            suggestion(name, [*_NON_OPTION_NAMES, *OPTION_NAMES])
            or " It takes 'template', launch keywords and options."
        )
        raise ArgumentError(f"a candidate cannot have {name!r}.{advice}")
    chosen = function.with_options(**{name: value for name, value in values.items() if name not in _NON_OPTION_NAMES})
    if (template := values.get("template")) is not None:
        chosen = chosen[tuple(template) if isinstance(template, list) else template]
    keywords = {**shared_launch, **{name: values[name] for name in Launch._fields if name in values}}
    if isinstance(function, Function) and keywords:
        raise ArgumentError(f"{function!r} is a host function, so it takes no {next(iter(keywords))}=.")
    return Target(chosen, keywords, _parse_launch(keywords) if isinstance(function, Kernel) else None)


class PlainCall(Call):
    def __init__(
        self, targets: Mapping[Candidate, Target], args: Sequence[Any], are_exact: Sequence[bool], device: Device
    ) -> None:
        super().__init__(list(targets), device)
        self._targets = targets
        self._args = args
        self._are_exact = are_exact
        self.has_reals = any(map(kinds.is_real, args))
        # No other sizes can be made up, since nothing says how the arguments relate. So there is no wider kind.
        self.kind = self.wide_kind = (_core.kind_of(args, are_exact, True), device.architecture())

    def callable_of(self, candidate: Candidate) -> Function | Kernel:
        return self._targets[candidate].function

    def check(self, candidate: Candidate) -> None:
        self.callable_of(candidate)._origin(self.device.index_to_build_for)

    def stage(self, candidate: Candidate) -> StagedCall | Captured:
        function, keywords, _ = self._targets[candidate]
        snapshot = Snapshot(function.bind(*self._args, **keywords))
        snapshot.prepare()
        return StagedCall(snapshot, {})

    def extremes(self) -> tuple[Call, Call]:
        return self.with_arguments(kinds.least_real), self.with_arguments(kinds.greatest_real)

    def with_arguments(self, replace: Callable[[Any], Any]) -> Call:
        return PlainCall(self._targets, list(map(replace, self._args)), self._are_exact, self.device)

    def with_random_floats(self, made: dict[int, Any]) -> Call:
        return self.with_arguments(lambda value: python_reference.random_like(value, made))

    def given_array(self, name: str) -> object:
        origin = self.callable_of(self.candidates[0])._origin(self.device.index_to_build_for)
        names = origin[2].signature.names if origin and origin[2].signature else ()
        value = dict(zip(names, self._args, strict=False)).get(name)
        return value if is_array(value) else None

    def run_function(self, function: Callable[..., Any]) -> Any:
        return function(*self._args)


class CapturedCall(PlainCall):
    """A capture lacks its library's variables, so its kind is one that no live call has."""

    def __init__(self, targets: Mapping[Candidate, Target], folder: str, manifest: Manifest, device: Device) -> None:
        super().__init__(targets, (), (), device)
        self.kind = self.wide_kind = "captured"
        self._folder = folder
        self._manifest = manifest

    def stage(self, candidate: Candidate) -> Captured:
        function, _, launch = self._targets[candidate]
        origin = function._origin(self.device.index_to_build_for)
        assert origin and origin[2].signature
        _, artifact, entry = origin
        try:
            rebuild.check_same_parameters(origin[2].signature, self._manifest)
        except CaptureError as error:
            raise ArgumentError(str(error)) from None
        symbols = {VARIABLE_PREFIX + name: symbol for name, symbol in variable_symbols(artifact).items()}
        regions = list(self._manifest.regions)
        for view in self._manifest.views:
            regions[view.region] = regions[view.region]._replace(symbol=symbols.get(view.name, ""))
        manifest = self._manifest._replace(symbol=entry.symbol, launch=launch, regions=tuple(regions))
        return Captured(self._folder, manifest, artifact.binary)

    def extremes(self) -> tuple[Call, Call]:
        return self, self


class Problem(NamedTuple):
    """The facts about a call that go into its key. A call and its capture have the same ones."""

    layout: list[object]  # Each array's dtype, shape and strides, each integer, and whether each other value is null.
    numbers: list[str]  # The real and complex numbers, as text.
    contents: list[str]  # The contents of strings, bytes and structs.


def keys_of(problem: Problem, targets: Mapping[Candidate, Target], rules: Rules, device: Device) -> list[str]:
    """Return the key of a call's choice. The first release's key follows, which has less in it."""

    def facts(candidate: Candidate) -> object:
        function, _, launch = targets[candidate]
        return [function._name, launch, recipe_of(function, device.index_to_build_for).portable_facts()]

    listed = [candidate for candidate in targets if candidate is not rules.reference]
    reference: object = "function" if rules.function else "None"
    if isinstance(rules.reference, Candidate):
        reference = facts(rules.reference)
    first_key = digest_of([list(map(facts, listed)), device.name(), problem.layout, reference, rules.rtol, rules.atol])
    options = [
        options_outside_recipe(targets[item].function._program)
        for item in sorted(targets, key=lambda item: item is rules.reference)
    ]
    if not (problem.numbers or problem.contents or any(options) or rules.as_given):
        return [first_key]
    key = digest_of([first_key, problem.numbers, problem.contents, options, list(rules.as_given)])
    has_one_set_of_options = all(item == options[0] for item in options)
    return [key, first_key] if has_one_set_of_options and not (problem.contents or rules.as_given) else [key]


def problem_of_arguments(args: Sequence[Any]) -> Problem:
    problem = Problem([], [], [])
    for value in _flattened(args):
        array = arguments.describe(value)
        is_integer = hasattr(value, "__index__")
        if array:
            problem.layout.append([array.dtype, array.shape, array.strides, array.map])
        else:
            problem.layout.append(int(value) if is_integer else value is None)
        if isinstance(value, str | ctypes.c_char_p):
            problem.contents.append(repr(getattr(value, "value", value)))
        elif isinstance(value, bytes) or (array and array.dtype == "record" and not array.shape):
            problem.contents.append(digest(bytes(memoryview(value))))
        elif not array and not is_integer:
            # A capture shows a NumPy float by its shortest decimal form, so that form is used here too.
            is_numpy_float = getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")
            with contextlib.suppress(TypeError):  # None and streams are not numbers.
                problem.numbers.append(repr(complex(str(value) if is_numpy_float else value)))
    return problem


def problem_of_capture(manifest: Manifest) -> Problem:
    problem = Problem([], [], [])
    views = {view.name: view for view in manifest.views}
    fields = [field for argument in manifest.arguments for field in argument.fields]
    for argument in (*manifest.arguments, *fields):
        if view := views.get(argument.name):
            problem.layout.append([view.dtype, view.shape, view.strides, argument.map])
            if re.match(TEXT_OR_CONTAINER, argument.type):
                problem.contents.append(str(manifest.regions[view.region].input))
            continue
        problem.layout.append(argument.shown == "null" if argument.integer is None else argument.integer)
        if argument.kind == "value" and argument.integer is None and argument.shown != "null":
            try:
                problem.numbers.append(repr(complex(re.sub(_NUMPY_SCALAR_PREFIX, "", argument.shown))))
            except ValueError:
                problem.contents.append(argument.packed)
    return problem


def device_of(args: Sequence[Any], function: Function | Kernel) -> Device:
    """Return the device of the first array that is on one. Otherwise a kernel gets the current device."""
    for array in map(arguments.describe, _flattened(args)):
        if array and array.memory != "host":
            return _devices.for_memory(array.memory).open_device(array.device)
    if not isinstance(function, Kernel):
        return Device()
    platform = function._program.platform
    return platform.open_device(platform.current_index())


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


def _parse_launch(keywords: Mapping[str, Any]) -> Launch:
    def extent(value: Any) -> Any:
        return (*map(operator.index, value if isinstance(value, Sequence) else [value]), 1, 1)[:3]

    try:
        cluster = None if keywords.get("cluster") is None else extent(keywords["cluster"])
        flags = bool(keywords.get("cooperative")), bool(keywords.get("pdl"))
        return Launch(
            extent(keywords["grid"]),
            extent(keywords["block"]),
            operator.index(keywords.get("smem") or 0),
            cluster,
            *flags,
        )
    except (KeyError, TypeError):
        raise ArgumentError(
            f"each candidate needs whole numbers for grid= and block=, but one has {dict(keywords)}."
        ) from None
