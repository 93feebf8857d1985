"""Wraps the arguments of `kilnjit.tune` as a call for the tuner, and computes the cache key of the tuning choice."""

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
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._system.hashing import digest, digest_of
from kilnjit._tune import kinds
from kilnjit._tune.call import Candidate, Captured, TunableCall, TuningRules
from kilnjit._tune.inputs import TEXT_OR_CONTAINER
from kilnjit._tune.store import options_outside_recipe, recipe_of
from kilnjit.errors import ArgumentError, CaptureError, suggestion

_NON_OPTION_NAMES = ("template", *Launch._fields)
_NUMPY_SCALAR_PREFIX = r"^np\.\w+"  # Matches the `np.float32` of `np.float32(0.5)`.


class Configured(NamedTuple):
    """The function being tuned, with a candidate's settings applied."""

    function: Function | Kernel
    keywords: Mapping[str, Any]
    launch: Launch | None


def configure(function: Function | Kernel, values: object, shared_launch: Mapping[str, Any]) -> Configured:
    if not isinstance(values, Mapping):
        raise ArgumentError(
            f"a candidate is a dict, such as {{'template': (128, 4), 'block': 128}}, but got {values!r}."
        )
    known = [*_NON_OPTION_NAMES, *OPTION_NAMES]
    for name in values.keys() - set(known):
        advice = suggestion(name, known) or " It takes 'template', launch keywords such as 'block', and build options."
        raise ArgumentError(f"a candidate cannot have {name!r}.{advice}")
    chosen = function.with_options(**{name: value for name, value in values.items() if name not in _NON_OPTION_NAMES})
    if (template := values.get("template")) is not None:
        chosen = chosen[tuple(template) if isinstance(template, list) else template]
    keywords = {**shared_launch, **{name: values[name] for name in Launch._fields if name in values}}
    if isinstance(function, Function) and keywords:
        raise ArgumentError(f"{function!r} is a host function, so it takes no {next(iter(keywords))}=.")
    return Configured(chosen, keywords, _parse_launch(keywords) if isinstance(function, Kernel) else None)


def parameter_names(function: Function | Kernel, device: Device) -> Sequence[str | None]:
    origin = function._origin(device.index_to_build_for)
    assert origin and origin[2].signature
    return origin[2].signature.names


class PlainCall(TunableCall):
    def __init__(
        self, configured: Mapping[Candidate, Configured], args: Sequence[Any], are_exact: Sequence[bool], device: Device
    ) -> None:
        super().__init__(list(configured), device)
        self._configured = configured
        self._args = args
        self._are_exact = are_exact
        self.has_reals = any(map(kinds.is_real, args))
        # A kind is a group of similar calls, and a wide kind is normally a larger group. Verifying that group would
        # need test calls of other sizes, which cannot be generated: unlike `kilnjit.op`, `tune` has no declared shapes.
        self.kind = self.wide_kind = (_core.kind_of(args, are_exact, True), device.architecture())

    def callable_of(self, candidate: Candidate) -> Function | Kernel:
        return self._configured[candidate].function

    def check(self, candidate: Candidate) -> None:
        self.callable_of(candidate)._origin(self.device.index_to_build_for)

    def stage(self, candidate: Candidate) -> StagedCall | Captured:
        function, keywords, _ = self._configured[candidate]
        return StagedCall(function.bind(*self._args, **keywords))

    def extremes(self) -> tuple[TunableCall, TunableCall]:
        return self.with_arguments(kinds.least_real), self.with_arguments(kinds.greatest_real)

    def with_arguments(self, replace: Callable[[Any], Any]) -> TunableCall:
        return PlainCall(self._configured, list(map(replace, self._args)), self._are_exact, self.device)

    def given_array(self, name: str) -> object:
        names = parameter_names(self.callable_of(self.candidates[0]), self.device)
        value = dict(zip(names, self._args, strict=False)).get(name)
        return value if is_array(value) else None

    def run_function(self, function: Callable[..., Any]) -> Any:
        return function(*self._args)


class CapturedCall(PlainCall):
    """A call saved to disk. It lacks the library's globals, so a match on it proves nothing about live calls."""

    def __init__(
        self, configured: Mapping[Candidate, Configured], folder: str, manifest: Manifest, device: Device
    ) -> None:
        super().__init__(configured, (), (), device)
        self.kind = self.wide_kind = "captured"
        self._folder = folder
        self._manifest = manifest

    def stage(self, candidate: Candidate) -> Captured:
        function, _, launch = self._configured[candidate]
        try:
            manifest, binary = rebuild.build_for_capture(function, self.device.index_to_build_for, self._manifest)
        except CaptureError as error:
            raise ArgumentError(str(error)) from None
        return Captured(self._folder, manifest._replace(launch=launch), binary)

    def extremes(self) -> tuple[TunableCall, TunableCall]:
        return self, self


class KeyFacts(NamedTuple):
    """The properties of a call that go into the cache key. A live call and its capture have equal KeyFacts."""

    layout: list[object]  # Each array's dtype, shape and strides, each integer, and whether each other value is null.
    numbers: list[str]  # The real and complex numbers, as text.
    contents: list[str]  # The contents of strings, bytes and structs.


def keys_of(
    facts: KeyFacts, configured: Mapping[Candidate, Configured], rules: TuningRules, device: Device
) -> list[str]:
    """Return the cache keys to try: the full key, then the shorter key of kilnjit's first release, if unambiguous."""

    def code_of(candidate: Candidate) -> object:
        function, _, launch = configured[candidate]
        return [function._name, launch, recipe_of(function, device.index_to_build_for).portable_facts()]

    listed = [candidate for candidate in configured if candidate is not rules.reference]
    reference: object = "function" if rules.function else "None"
    if isinstance(rules.reference, Candidate):
        reference = code_of(rules.reference)
    first_key = digest_of([list(map(code_of, listed)), device.name(), facts.layout, reference, rules.rtol, rules.atol])
    options = [
        options_outside_recipe(configured[item].function._program)
        for item in sorted(configured, key=lambda item: item is rules.reference)
    ]
    if not (facts.numbers or facts.contents or any(options) or rules.as_given):
        return [first_key]
    key = digest_of([first_key, facts.numbers, facts.contents, options, list(rules.as_given)])
    has_one_set_of_options = all(item == options[0] for item in options)
    return [key, first_key] if has_one_set_of_options and not (facts.contents or rules.as_given) else [key]


def facts_of_arguments(args: Sequence[Any]) -> KeyFacts:
    facts = KeyFacts([], [], [])
    for value in _flattened(args):
        array = arguments.describe(value)
        is_integer = hasattr(value, "__index__")
        if array:
            facts.layout.append([array.dtype, array.shape, array.strides, array.map])
        else:
            facts.layout.append(int(value) if is_integer else value is None)
        if isinstance(value, str | ctypes.c_char_p):
            facts.contents.append(repr(getattr(value, "value", value)))
        elif isinstance(value, bytes) or (array and array.dtype == "record" and not array.shape):
            facts.contents.append(digest(bytes(memoryview(value))))
        elif not array and not is_integer:
            # Use a NumPy float's shortest decimal form, as a capture does, so that both give the same key.
            is_numpy_float = getattr(getattr(value, "dtype", None), "kind", None) in ("f", "c")
            with contextlib.suppress(TypeError):  # None and streams are not numbers.
                facts.numbers.append(repr(complex(str(value) if is_numpy_float else value)))
    return facts


def facts_of_capture(manifest: Manifest) -> KeyFacts:
    facts = KeyFacts([], [], [])
    views = {view.name: view for view in manifest.views}
    fields = [field for argument in manifest.arguments for field in argument.fields]
    for argument in (*manifest.arguments, *fields):
        if view := views.get(argument.name):
            facts.layout.append([view.dtype, view.shape, view.strides, argument.map])
            if re.match(TEXT_OR_CONTAINER, argument.type):
                facts.contents.append(str(manifest.regions[view.region].input))
            continue
        facts.layout.append(argument.shown == "null" if argument.integer is None else argument.integer)
        if argument.kind == "value" and argument.integer is None and argument.shown != "null":
            try:
                facts.numbers.append(repr(complex(re.sub(_NUMPY_SCALAR_PREFIX, "", argument.shown))))
            except ValueError:
                facts.contents.append(argument.packed)
    return facts


def device_of(args: Sequence[Any], function: Function | Kernel) -> Device:
    """Return the device of the first non-host array. Without such an array, a kernel uses the current device."""
    for array in map(arguments.describe, _flattened(args)):
        if array and array.memory != "host":
            return _devices.for_memory(array.memory).open_device(array.device)
    if not isinstance(function, Kernel):
        return Device()
    platform = function._program.platform
    return platform.open_device(platform.current_index())


def _flattened(values: Iterable[Any]) -> Iterator[Any]:
    """Yield the values, flattening structs and lists. A string with the field names or the length precedes each one."""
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
        smem = operator.index(keywords.get("smem") or 0)
        return Launch(extent(keywords["grid"]), extent(keywords["block"]), smem, cluster, *flags)
    except (KeyError, TypeError):
        raise ArgumentError(
            f"each candidate needs whole numbers for grid= and block=, but one has {dict(keywords)}."
        ) from None
