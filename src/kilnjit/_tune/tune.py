"""`tune`: its arguments, the key of a stored choice, and the winner."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._build import bundle_reader, record_writer
from kilnjit._cache import choices
from kilnjit._cache.store import Store
from kilnjit._capture import folder as capture_folder
from kilnjit._formats import choice as choice_format
from kilnjit._formats.capture import Launch
from kilnjit._formats.choice import Choice
from kilnjit._recipe.artifact import Artifact, Report
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay.messages import ReplayRequest
from kilnjit._replay.replay import check_numbers
from kilnjit._system import log, settings
from kilnjit._system.hashing import digest_of
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._tune import choice_keys
from kilnjit._tune.measure import Candidate, Contest, Entrant, Trials, show
from kilnjit._tune.reference_state import Reference
from kilnjit.errors import ArgumentError, suggestion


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
    manifest = capture_folder.read(folder) if folder else None
    launch = {**(manifest.launch._asdict() if manifest and manifest.launch else {}), **launch}
    if not isinstance(candidates, Iterable) or isinstance(candidates, Mapping | str):
        raise ArgumentError(f"tune needs a list of candidates, but got {candidates!r}.")
    if not (reference is None or callable(reference) or isinstance(reference, Mapping)):
        raise ArgumentError(f"reference needs a candidate or a function, but got {reference!r}.")
    entrants = [Entrant(function, candidate, launch) for candidate in candidates]
    if not entrants:
        raise ArgumentError("tune needs at least one candidate.")
    model = Entrant(function, reference, launch) if isinstance(reference, Mapping) else reference
    problem = choice_keys.problem_of_capture(manifest, device) if manifest else choice_keys.problem_of(args, function)
    where = problem.device
    index = where.index_to_build_for
    in_python = Reference(None if isinstance(model, Entrant) else model, args)
    everyone = [*entrants, *([model] if isinstance(model, Entrant) else [])]
    judge = model.facts(index) if isinstance(model, Entrant) else in_python.code
    facts = [[entrant.facts(index) for entrant in entrants], where.name(), problem.layout, judge, rtol, atol]
    keys = _keys(facts, problem, [entrant.checks() for entrant in everyone], in_python)
    key, base = keys[0], choice_keys.base_folder(function._program)

    environment = function._program.options.under(settings.read()).applied_to(settings.read())

    def headers(winner: int, trials: Trials) -> str:
        """The winner's, and those of the candidate that it was judged by."""
        first = next(entrant for entrant, (seconds, _) in zip(entrants, trials, strict=True) if seconds is not None)
        judges = [model] if isinstance(model, Entrant) else [] if model else [first]
        return digest_of([entrant.headers(index, environment) for entrant in (entrants[winner], *judges)])

    def stored() -> Choice | None:
        for item in () if again or in_python.unreadable else _stored_choices(environment, keys):
            fits = len(item.trials) == len(entrants) > item.winner >= 0 and item.trials[item.winner][0] is not None
            if not fits or choice_keys.have_changed(item.files, base):
                continue
            if item.headers == headers(item.winner, item.trials):
                return item
        return None

    cached, why_uncacheable = True, ""
    if not (choice := stored()):
        # Ranks that tune the same thing measure it once, and agree.
        with (
            Store(environment).claim(f"tuning-{key}", f"the tuning of {function!r}"),
            tempfile.TemporaryDirectory() as scratch,
        ):
            if not (choice := stored()):
                order = ReplayRequest(folder or f"{scratch}/call", max(where.index, 0), rtol, atol, max(repeat, 1))
                contest = Contest(order, timeout, scratch, where)
                trials = contest.run(entrants, model, None if manifest else args)
                winner = min((seconds, at) for at, (seconds, _) in enumerate(trials) if seconds is not None)[1]
                builds = _builds([*(item.function._program for item in everyone), *in_python.programs], contest, index)
                files = choice_keys.files_of(builds, base, environment)
                choice, cached = Choice(key, repr(function), winner, headers(winner, trials), trials, files), False
                if why_uncacheable := _doubt(builds, in_python):
                    log.warn(f"the choice for {function!r} is not stored, since {why_uncacheable}.")
                else:
                    choices.write(environment, choice)
    if not why_uncacheable and (record := environment.get("KILNJIT_RECORD")):
        record_writer.add_choice(record, choice)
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


def _keys(facts: object, problem: choice_keys.Problem, checks: list[object], reference: Reference) -> list[str]:
    """The key to store a choice by, and then any other that it may be found by.

    The first choices were stored by `facts` alone. One of those still serves if all else is real numbers, or options
    that every candidate shares.
    """
    first = digest_of(facts)
    if not (problem.numbers or problem.contents or any(checks) or reference.state):
        return [first]
    whole = digest_of([first, problem.numbers, problem.contents, checks, reference.state])
    is_safe = not (problem.contents or reference.state) and all(each == checks[0] for each in checks)
    return [whole, first] if is_safe else [whole]


def _builds(programs: Iterable[Program], contest: Contest, device: int | None) -> list[tuple[Recipe, Artifact]]:
    """What these have built. A build that failed counts too, since an edit may mend it."""
    builds = [(binary.recipe, binary.artifact) for program in programs for binary in program.binaries()]
    for entrant, error in contest.failed_builds:
        builds.append((entrant.recipe(device), Artifact(b"", "", Report(), error._inputs or {}, {})))
    return builds


def _doubt(builds: list[tuple[Recipe, Artifact]], reference: Reference) -> str:
    if reference.unreadable:
        return f"the reference uses a {reference.unreadable}, whose state cannot be compared"
    return next((artifact.why_uncacheable for _, artifact in builds if artifact.why_uncacheable), "")


def _stored_choices(environment: settings.Settings, keys: Sequence[str]) -> Iterator[Choice]:
    for key in keys:
        for bundle in bundle_reader.open_all(environment.bundle_paths):
            with contextlib.suppress(ValueError):
                yield from map(choice_format.from_json, bundle.choices(key))
        yield from choices.read(environment, key)
