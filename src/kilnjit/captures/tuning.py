"""`tune`. Each candidate runs on a capture, in its own process, so none can spoil the caller's arrays or device."""

from __future__ import annotations

import contextlib
import operator
import os
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kilnjit import _core, batches, inputs, log, parcels, settings, supply, templates
from kilnjit.cache import choices
from kilnjit.cache.choices import Choice
from kilnjit.cache.store import Store
from kilnjit.callables import Function, Kernel
from kilnjit.captures import devices, rebuilding, snapshot, transfer
from kilnjit.captures import manifest as manifests
from kilnjit.captures.manifest import Launch, Manifest
from kilnjit.captures.replaying import Difference, check_numbers, perform
from kilnjit.captures.stage import Code, Finding, Order, output_name, variables_of
from kilnjit.deploy import bundles, records
from kilnjit.errors import (
    ArgumentError,
    CaptureError,
    CompileError,
    Error,
    LaunchError,
    NotPrebuiltError,
    ToolchainError,
)
from kilnjit.library import StrPath
from kilnjit.options import absolute_path
from kilnjit.recipe import digest_of

Candidate = Mapping[str, Any]


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    seconds: float | None  # The median. None if it was dropped.
    problem: str


@dataclass(frozen=True)
class Tuned:
    """The winner. Call it with the arguments alone: it has its launch shape. `trials` are ranked."""

    function: Function | Kernel
    launch: Mapping[str, Any]
    candidate: Candidate
    trials: tuple[Trial, ...]
    cached: bool

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.function(*args, **{**self.launch, **keywords})

    def bind(self, /, *args: Any, **keywords: Any) -> _core.Step:
        return self.function.bind(*args, **{**self.launch, **keywords})

    def __str__(self) -> str:
        best = self.trials[0].seconds or 1.0
        rows = [
            f"{rank:>4}  {trial.seconds * 1e6:>10.1f} us  {trial.seconds / best:>5.2f} x  {_show(trial.candidate)}"
            if trial.seconds is not None
            else f"{'-':>4}  {'dropped':>13}  {'':>7}  {_show(trial.candidate)}: {trial.problem}"
            for rank, trial in enumerate(self.trials, 1)
        ]
        return "\n".join([f"{'rank':>4}  {'time':>13}  {'':>7}  candidate", *rows])


def _show(candidate: Candidate) -> str:
    return ", ".join(f"{name}={value}" for name, value in candidate.items()) or "as it is"


class _Entrant:
    def __init__(self, function: Function | Kernel, candidate: Candidate, launch: Mapping[str, Any]) -> None:
        if not isinstance(candidate, Mapping):
            raise ArgumentError(
                f"a candidate is a dict, such as {{'template': (128, 4), 'block': 128}}, but got {candidate!r}."
            )
        options = {name: value for name, value in candidate.items() if name not in ("template", *Launch._fields)}
        self.candidate, self.function = candidate, function.with_options(**options)
        if (arguments := candidate.get("template")) is not None:
            self.function = self.function[tuple(arguments) if isinstance(arguments, list) else arguments]
        self.launch = {**launch, **{name: candidate[name] for name in Launch._fields if name in candidate}}
        self.shape = _launch_of(self.launch) if isinstance(function, Kernel) else None
        if self.launch and not self.shape:
            raise ArgumentError(f"{function!r} is a host function, so it takes no {next(iter(self.launch))}=.")

    def facts(self, device: int | None) -> object:
        program, on_device = self.function._program, isinstance(self.function, Kernel)
        home = program.homes(templates.split_name(self.function._name)[0] if self.function._name else "", on_device)[0]
        return [
            self.function._name,
            self.shape,
            program.recipe(on_device, home, (), device, program.sources.read())[0].portable_facts(),
        ]

    def headers(self, device: int | None) -> str:
        origin = self.function._origin(device)
        assert origin is not None
        recipe, artifact, _ = origin
        states = artifact.inputs.items()
        return digest_of(
            sorted(state for path, state in states if inputs.is_content(state) and parcels.is_users(path, recipe))
        )


def _launch_of(given: Mapping[str, Any]) -> Launch:
    def extent(value: Any) -> Any:
        return (*map(operator.index, value if isinstance(value, Sequence) else [value]), 1, 1)[:3]

    try:
        cluster = None if given.get("cluster") is None else extent(given["cluster"])
        switches = (bool(given.get(name)) for name in ("cooperative", "pdl"))
        return Launch(
            extent(given["grid"]), extent(given["block"]), operator.index(given.get("smem") or 0), cluster, *switches
        )
    except (KeyError, TypeError):
        raise ArgumentError(
            f"each candidate needs whole numbers for grid= and block=, but one has {dict(given)}."
        ) from None


def tune(
    function: Function | Kernel,
    candidates: Iterable[Candidate],
    /,
    *args: Any,
    capture: StrPath | None = None,
    reference: Candidate | Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int = 10,
    timeout: float = 120.0,
    device: int = 0,
    quiet: bool = False,
    **launch: Any,
) -> Tuned:
    """Time each candidate on these arguments, or on a capture's, and return the quickest that is right.

    A candidate is a dict of `template` arguments, launch keywords, and options such as `defines`. `reference` is a
    candidate, or a function of the arguments that writes or returns the outputs. The choice is stored.
    """
    if not isinstance(function, Function | Kernel):
        raise ArgumentError(f"tune needs a function or kernel, but got {function!r}.")
    check_numbers(rtol=rtol, atol=atol, repeat=repeat, timeout=timeout, device=device)
    if unknown := [name for name in launch if name not in Launch._fields]:
        raise ArgumentError(f"tune takes no {unknown[0]}=. Give the function's arguments by position.")
    if capture is not None and (args or callable(reference)):
        raise ArgumentError("a capture takes the place of the arguments, and its reference must be a candidate.")
    folder = None if capture is None else absolute_path("capture", capture)
    manifest = manifests.read(folder) if folder else None
    launch = {**(manifest.launch._asdict() if manifest and manifest.launch else {}), **launch}
    entrants = [_Entrant(function, candidate, launch) for candidate in candidates]
    if not entrants:
        raise ArgumentError("tune needs at least one candidate.")
    model = _Entrant(function, reference, launch) if isinstance(reference, Mapping) else reference
    problem, where = _problem_of_capture(manifest, device) if manifest else _problem_of(args, function)
    index = where.index if isinstance(where, devices.Gpu) else None
    judge = model.facts(index) if isinstance(model, _Entrant) else getattr(model, "__qualname__", callable(model))
    key = digest_of([[entrant.facts(index) for entrant in entrants], where.name(), problem, judge, rtol, atol])

    environment = function._program.options.under(settings.read()).applied_to(settings.read())

    def stored() -> Choice | None:
        found = (
            item for item in _stored_choices(environment, key) if len(item.trials) == len(entrants) > item.winner >= 0
        )
        return next((item for item in found if item.headers == entrants[item.winner].headers(index)), None)

    cached = True
    if not (choice := stored()):
        # Ranks that tune the same thing measure it once, and agree.
        with (
            Store(environment).claim(f"probe-{key}", f"the tuning of {function!r}"),
            tempfile.TemporaryDirectory() as scratch,
        ):
            if not (choice := stored()):
                order = Order(folder or f"{scratch}/call", max(where.index, 0), rtol, atol, max(repeat, 1))
                trials = _Contest(order, timeout, scratch, where).run(entrants, model, None if manifest else args)
                winner = min((seconds, at) for at, (seconds, _) in enumerate(trials) if seconds is not None)[1]
                choice, cached = Choice(key, repr(function), winner, entrants[winner].headers(index), trials), False
                choices.write(environment, choice)
    if record := environment.get("KILNJIT_RECORD"):
        records.add_choice(record, choice)
    ranked = sorted(zip(entrants, choice.trials, strict=True), key=lambda pair: (pair[1][0] is None, pair[1][0]))
    best = entrants[choice.winner]
    tuned = Tuned(
        best.function,
        best.launch,
        best.candidate,
        tuple(Trial(item.candidate, *trial) for item, trial in ranked),
        cached,
    )
    if not (quiet or cached):
        print(tuned)
    return tuned


def _stored_choices(environment: settings.Settings, key: str) -> Iterator[Choice]:
    for bundle in bundles.open_all(supply.bundle_paths(environment)):
        with contextlib.suppress(ValueError):
            yield from map(choices.from_json, bundle.choices(key))
    yield from choices.read(environment, key)


def _problem_of(args: Sequence[Any], function: Function | Kernel) -> tuple[object, devices.Host]:
    """What a choice depends on among the arguments, and the device."""
    arrays = [snapshot.describe(value) for value in args]
    problem = [
        [array.dtype, array.shape, array.strides, array.map]
        if array
        else int(value)
        if hasattr(value, "__index__")
        else value is None
        for value, array in zip(args, arrays, strict=True)
    ]
    placed = next((array for array in arrays if array and array.memory != "host"), None)
    if placed:
        return problem, devices.choose("npu_host" if placed.memory == "npu" else "kernel", placed.device)
    return problem, devices.choose(
        "kernel", _core.in_context(-1, lambda index, _: index) if isinstance(function, Kernel) else -1
    )


def _problem_of_capture(manifest: Manifest, device: int) -> tuple[object, devices.Host]:
    if manifest.target == "triton":
        raise CaptureError("a Triton-Ascend capture has no source to tune.")
    views = {view.name: view for view in manifest.views}
    problem = [
        [view.dtype, view.shape, view.strides, item.map]
        if (view := views.get(item.name))
        else item.shown == "null"
        if item.integer is None
        else item.integer
        for item in manifest.arguments
    ]
    return problem, devices.choose(manifest.target, -1 if manifest.device == "host" else device)


class _Contest:
    def __init__(self, order: Order, timeout: float, scratch: str, device: devices.Host) -> None:
        self._order, self._timeout, self._scratch, self._device = order, timeout, scratch, device
        self._index = device.index if isinstance(device, devices.Gpu) else None
        self._expected = f"{scratch}/expected"
        os.mkdir(self._expected)

    def run(
        self, entrants: list[_Entrant], model: Any, args: Sequence[Any] | None
    ) -> tuple[tuple[float | None, str], ...]:
        everyone = [*([model] if isinstance(model, _Entrant) else []), *entrants]
        problems: dict[_Entrant, str] = {}
        try:
            self._device.within(lambda: batches.precompile([entrant.function for entrant in everyone]))
        except CompileError as error:
            failures = dict(error.failures)
            for failure in failures.values():  # These say nothing against a candidate.
                if isinstance(failure, NotPrebuiltError | ToolchainError):
                    raise failure from None
            problems = {item: _first_line(failures[item.function]) for item in everyone if item.function in failures}
        if args is not None:
            self._capture([item for item in everyone if item not in problems], problems, args, model)
        judged = callable(model)
        times: dict[_Entrant, float] = {}
        with log.progress("tuning", len(everyone)) as advance:
            for entrant in everyone:
                if entrant not in problems:
                    found = self._try(entrant, judged)
                    if found.error or found.differences:
                        problems[entrant] = _first_line(
                            found.error[1] if found.error else Difference(*found.differences[0])
                        )
                    else:
                        times[entrant] = statistics.median(found.seconds)
                        if not judged:
                            self._adopt(found)
                        judged = True
                if entrant is model and entrant in problems:
                    raise LaunchError(f"the reference cannot be run: {problems[entrant]}")
                advance()
        if not times.keys() & entrants:
            lines = (f"{_show(entrant.candidate)}: {problems[entrant]}" for entrant in entrants[:10])
            raise LaunchError("\n  ".join(["no candidate is both runnable and right:", *lines]))
        return tuple((times.get(entrant), problems.get(entrant, "")) for entrant in entrants)

    def _adopt(self, found: Finding) -> None:
        self._order = self._order._replace(returned=found.returned)
        if not found.wrote and found.returned is None:
            log.warn(
                "the reference changed no output, so a candidate that does nothing will pass. Clear the outputs first."
            )

    def _capture(self, built: list[_Entrant], problems: dict[_Entrant, str], args: Sequence[Any], model: Any) -> None:
        steps, refusals = [], []
        for entrant in built:
            try:
                steps.append(entrant.function.bind(*args, **entrant.launch))
            except Error as error:
                refusals.append(error)
                problems[entrant] = str(error).splitlines()[-1].strip()
        if refusals and not steps:
            raise refusals[0]
        if steps:
            taken = snapshot.Snapshot(steps[0])
            taken.plan()
            os.mkdir(self._order.folder)
            taken.save_inputs(self._order.folder)
            if callable(model):
                self._follow(model, args, taken)

    def _follow(self, reference: Callable[..., Any], args: Sequence[Any], taken: snapshot.Snapshot) -> None:
        """Run a Python reference on the caller's own arrays, keep what it wrote or returned, and put them back."""
        manifest, device = taken.manifest, taken.device
        written = [view for view in manifest.views if view.written]

        def keep(result: Any) -> None:
            device.synchronize()
            given = list(result) if isinstance(result, tuple | list) else [result]
            arrays = [array for array in map(snapshot.describe, given) if array]
            outputs = [view for view in written if not view.name.startswith("::")]
            if arrays and [(a.dtype, a.shape, a.strides) for a in arrays] != [
                (v.dtype, v.shape, v.strides) for v in outputs
            ]:
                wanted = ", ".join(f"{view.name} ({view.dtype} {list(view.shape)})" for view in outputs)
                raise ArgumentError(f"the reference must write its outputs, or return arrays laid out as {wanted}.")
            returned = dict(zip(outputs, arrays, strict=False))
            for view in written:
                start, size = view.span
                span = taken.span(view.region, start, size)
                if array := returned.get(view):
                    span = transfer.Span(device, array.memory, array.address + start - view.offset, size)
                transfer.save(span, self._expected, output_name(view))
            if not arrays and result is not None:
                self._order = self._order._replace(
                    returned=snapshot.result_text(manifest.result, getattr(result, "item", lambda: result)())
                )

        def put_back() -> None:
            for index, region in enumerate(manifest.regions):
                if region.input and index in {view.region for view in written}:
                    transfer.load(taken.span(index, 0, region.size), self._order.folder, region.input)
            device.synchronize()

        with contextlib.ExitStack() as cleanup:
            cleanup.callback(device.within, put_back)
            result = reference(*args)
            device.within(lambda: keep(result))

    def _try(self, entrant: _Entrant, judged: bool) -> Finding:
        origin = entrant.function._origin(self._index)
        assert origin is not None and origin[2].signature is not None
        try:
            rebuilding.check_fits(origin[2].signature, manifests.read(self._order.folder))
        except CaptureError as error:
            return Finding(error=("CaptureError", str(error)))
        parcels.write_tree(self._scratch, {"binary": origin[1].binary})
        code = Code(f"{self._scratch}/binary", origin[2].symbol, variables_of(origin[1]))
        expected, output = (self._expected, None) if judged else ("", self._expected)
        return perform(
            self._order._replace(code=code, launch=entrant.shape, expected=expected, output=output), self._timeout
        )[0]


def _first_line(problem: object) -> str:
    return " ".join(
        line.strip() for line in str(problem).splitlines()[: 1 + str(problem).partition("\n")[0].endswith(")")]
    )
