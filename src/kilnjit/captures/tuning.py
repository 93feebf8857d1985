"""`tune`: its arguments, the key of a stored choice, and the winner."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kilnjit import _core, settings, supply
from kilnjit.cache import choices
from kilnjit.cache.choices import Choice
from kilnjit.cache.store import Store
from kilnjit.callables import Function, Kernel
from kilnjit.captures import devices, references, snapshot
from kilnjit.captures import manifest as manifests
from kilnjit.captures.contest import Candidate, Contest, Entrant, Trials, show
from kilnjit.captures.manifest import Launch, Manifest
from kilnjit.captures.replaying import check_numbers
from kilnjit.captures.stage import Order
from kilnjit.deploy import bundles, records
from kilnjit.errors import ArgumentError, CaptureError, suggestion
from kilnjit.library import StrPath
from kilnjit.options import absolute_path
from kilnjit.recipe import digest_of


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
            f"{rank:>4}  {trial.seconds * 1e6:>10.1f} us  {trial.seconds / best:>5.2f} x  {show(trial.candidate)}"
            if trial.seconds is not None
            else f"{'-':>4}  {'dropped':>13}  {'':>7}  {show(trial.candidate)}: {trial.problem}"
            for rank, trial in enumerate(self.trials, 1)
        ]
        return "\n".join([f"{'rank':>4}  {'time':>13}  {'':>7}  candidate", *rows])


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
    again: bool = False,
    **launch: Any,
) -> Tuned:
    """Time each candidate on these arguments, or on a capture's, and return the quickest that is right.

    A candidate is a dict of `template` arguments, launch keywords, and options such as `defines`. `reference` is a
    candidate, or a function of the arguments that writes or returns the outputs. The choice is stored, and
    measured anew only with `again`.
    """
    if not isinstance(function, Function | Kernel):
        raise ArgumentError(f"tune needs a function or kernel, but got {function!r}.")
    check_numbers(rtol=rtol, atol=atol, repeat=repeat, timeout=timeout, device=device)
    if unknown := [name for name in launch if name not in Launch._fields]:
        advice = suggestion(unknown[0], [*Launch._fields, *(tune.__kwdefaults__ or ())])
        raise ArgumentError(f"tune takes no {unknown[0]}=." + (advice or " Give the function's arguments by position."))
    if capture is not None and (args or callable(reference)):
        raise ArgumentError("a capture takes the place of the arguments, and its reference must be a candidate.")
    folder = None if capture is None else absolute_path("capture", capture)
    manifest = manifests.read(folder) if folder else None
    launch = {**(manifest.launch._asdict() if manifest and manifest.launch else {}), **launch}
    entrants = [Entrant(function, candidate, launch) for candidate in candidates]
    if not entrants:
        raise ArgumentError("tune needs at least one candidate.")
    model = Entrant(function, reference, launch) if isinstance(reference, Mapping) else reference
    problem, where = _problem_of_capture(manifest, device) if manifest else _problem_of(args, function)
    index = where.index if isinstance(where, devices.Gpu) else None
    judge = model.facts(index) if isinstance(model, Entrant) else references.identity(model)
    key = digest_of([[entrant.facts(index) for entrant in entrants], where.name(), problem, judge, rtol, atol])

    environment = function._program.options.under(settings.read()).applied_to(settings.read())

    def headers(winner: int, trials: Trials) -> str:
        """The winner's, and those of the candidate that it was judged by."""
        first = next(entrant for entrant, (seconds, _) in zip(entrants, trials, strict=True) if seconds is not None)
        judges = [model] if isinstance(model, Entrant) else [] if model else [first]
        return digest_of([entrant.headers(index, environment) for entrant in (entrants[winner], *judges)])

    def stored() -> Choice | None:
        for item in () if again else _stored_choices(environment, key):
            fits = len(item.trials) == len(entrants) > item.winner >= 0 and item.trials[item.winner][0] is not None
            if fits and item.headers == headers(item.winner, item.trials):
                return item
        return None

    cached = True
    if not (choice := stored()):
        # Ranks that tune the same thing measure it once, and agree.
        with (
            Store(environment).claim(f"tuning-{key}", f"the tuning of {function!r}"),
            tempfile.TemporaryDirectory() as scratch,
        ):
            if not (choice := stored()):
                order = Order(folder or f"{scratch}/call", max(where.index, 0), rtol, atol, max(repeat, 1))
                trials = Contest(order, timeout, scratch, where).run(entrants, model, None if manifest else args)
                winner = min((seconds, at) for at, (seconds, _) in enumerate(trials) if seconds is not None)[1]
                choice, cached = Choice(key, repr(function), winner, headers(winner, trials), trials), False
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

    def part(value: Any, array: snapshot.Array | None) -> object:
        if array:
            return [array.dtype, array.shape, array.strides, array.map]
        return int(value) if hasattr(value, "__index__") else value is None

    arrays = [snapshot.describe(value) for value in args]
    if placed := next((array for array in arrays if array and array.memory != "host"), None):
        device = devices.choose("npu_host" if placed.memory == "npu" else "kernel", placed.device)
    else:
        current = _core.in_context(-1, lambda index, _: index) if isinstance(function, Kernel) else -1
        device = devices.choose("kernel", current)
    return [*map(part, args, arrays)], device


def _problem_of_capture(manifest: Manifest, device: int) -> tuple[object, devices.Host]:
    """The same, so that a program finds the choice that was made on its capture."""

    def part(item: manifests.Argument) -> object:
        if view := next((view for view in manifest.views if view.name == item.name), None):
            return [view.dtype, view.shape, view.strides, item.map]
        return item.shown == "null" if item.integer is None else item.integer

    if manifest.target == "triton":
        raise CaptureError("a Triton-Ascend capture has no source to tune.")
    return [*map(part, manifest.arguments)], devices.choose(
        manifest.target, -1 if manifest.device == "host" else device
    )
