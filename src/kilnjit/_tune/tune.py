"""Implements `tune()`, the tuner's front end for a function or kernel. A `kilnjit.op` uses tuned_op.py instead."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kilnjit import _core, _devices
from kilnjit._api import prototypes
from kilnjit._api.callables import Function, Kernel
from kilnjit._cpp.declaration import DeclaredParameter
from kilnjit._model import template_args
from kilnjit._model.formats.capture import Launch
from kilnjit._model.formats.choice import Choice
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.replay.replay import check_numbers
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._tune import kinds, plain_call, trials
from kilnjit._tune.call import DEFAULT_TIMEOUT_SECONDS, Candidate, TunableCall, TuningRules, parse_as_given
from kilnjit._tune.plain_call import CapturedCall, Configured, PlainCall
from kilnjit._tune.store import ChoiceStore
from kilnjit._tune.tuner import Decision, Tuner
from kilnjit.errors import ArgumentError, CaptureError, suggestion

_MAX_CACHED_KINDS = 10_000
_MAX_EXACT = 64  # The C++ core takes `are_exact` as a 64-bit mask.


class Tuned(_core.ByKind):
    """Calls the fastest correct candidate with its own grid and block sizes, so pass only the function's arguments.

    Similar calls form a *kind*. A call of a new kind (other sizes, say) runs a candidate verified for that kind.
    `trials` lists every candidate from fastest to slowest, with the dropped candidates last.
    """

    def __init__(
        self,
        tuner: Tuner,
        configured: Mapping[Candidate, Configured],
        call: TunableCall,
        winner: Candidate,
        are_exact: Sequence[bool],
    ) -> None:
        self.function = configured[winner].function
        self.launch = configured[winner].keywords
        self.candidate = winner.values
        self.trials = tuner.evidence.trials(call)
        self.cached = not tuner.has_timed and bool(tuner.evidence.outcomes)
        self._winner = winner
        self._tuner = tuner
        self._configured = configured
        self._are_exact = are_exact
        self._device = call.device
        self._by_kind: dict[int, object] = {}
        exact_bits = sum(is_exact << position for position, is_exact in enumerate(are_exact[:_MAX_EXACT]))
        self._set_targets(self._by_kind, exact_bits)

    def bind(self, /, *args: Any, **keywords: Any) -> _core.Step:
        decision = self._choose(args, keywords)
        if decision.is_only_for_this_call:
            raise ArgumentError(f"{self!r}\n  {trials.NEEDS_REAL_DATA}")
        function, launch, _ = self._configured[decision.candidate]
        step = function.bind(*args, **{**launch, **keywords})
        step._keep_kind()
        return step

    def __copy__(self) -> Tuned:
        return self

    def __deepcopy__(self, memo: object) -> Tuned:
        return self

    def __repr__(self) -> str:
        return f"<kilnjit.Tuned {self.function!r} with {trials.format_candidate(self.candidate)}>"

    def __str__(self) -> str:
        return trials.table(self.trials)

    def _steps_to_check(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, _core.Step]:
        return {"": self.bind(*args, **keywords)}

    def _find_target(self, kind: int, args: Sequence[Any], keywords: Mapping[str, Any]) -> object:
        """Return the callable and its launch keywords. The C++ core calls this when `kind` is not in `_by_kind`."""
        decision = self._choose(args, keywords)
        function, launch, _ = self._configured[decision.candidate]
        entry = (function, tuple(launch), tuple(launch.values()))
        if decision.is_final and len(self._by_kind) < _MAX_CACHED_KINDS:
            self._by_kind[kind] = entry
        return entry

    def _choose(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Decision:
        args = self._by_position(args, keywords)
        call = PlainCall(self._configured, args, self._are_exact, plain_call.device_of(args, self.function))
        # Explicit launch keywords were chosen for the winner, so they may be wrong for any other candidate.
        own_launch = sorted(keywords.keys() & set(Launch._fields))
        decision = self._tuner.choose(call, self._tuner.store.settings.may_measure and not own_launch)
        if decision.revokes_others:
            self._by_kind.clear()
        if own_launch and decision.candidate is not self._winner:
            problem = f"is not known to be right for these arguments, and {own_launch[0]}= may fit no other candidate"
            raise ArgumentError(f"{self!r}\n  {problem}. Tune this call too, or call .function with .launch.")
        return decision

    def _by_position(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
        names = plain_call.parameter_names(self.function, self._device)[len(args) :]
        named = [keywords.get(name or "", keywords.get(f"{name}_", _core.DEFERRED)) for name in names]
        while named and named[-1] is _core.DEFERRED:
            named.pop()
        return [*args, *named]


def tune(
    function: Function | Kernel,
    candidates: Iterable[Mapping[str, Any]],
    /,
    *args: Any,
    capture: StrPath | None = None,
    reference: Mapping[str, Any] | Callable[..., Any] | None = None,
    as_given: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    repeat: int = 10,
    timeout: float = DEFAULT_TIMEOUT_SECONDS,
    device: int = 0,
    quiet: bool = False,
    again: bool = False,
    **launch: Any,
) -> Tuned:
    """Time each candidate on these arguments, or on a call saved in `capture`, and return the fastest correct one.

    A candidate is a dict of `template` arguments, launch keywords, and options such as `defines`. `reference` defines
    the correct outputs: either a candidate, or a Python function that takes the arguments and writes or returns the
    outputs. The choice is stored, and a later `tune` reuses it unless `again` is true.
    """
    check_numbers(rtol=rtol, atol=atol, repeat=repeat, timeout=timeout, device=device)
    _check_arguments(function, candidates, reference, launch)
    if capture is not None and (args or callable(reference)):
        raise ArgumentError("with capture=, pass no arguments, and reference= must be a candidate, not a function.")
    folder = None if capture is None else absolute_path("capture", capture)
    manifest = capture_folder.read(folder) if folder else None
    if manifest and manifest.launch:
        launch = {**manifest.launch._asdict(), **launch}

    configured = {}
    given = {"reference": reference} if isinstance(reference, Mapping) else {}
    for name, values in (*given.items(), *enumerate(candidates)):
        settings = plain_call.configure(function, values, launch)
        configured[Candidate(str(name), trials.format_candidate(values), values)] = settings
    listed = list(configured)[len(given) :]
    if not listed:
        raise ArgumentError("tune needs at least one candidate.")
    declared = _declared_parameters(configured[listed[0]].function)
    kept = parse_as_given(as_given, [parameter.name or "" for parameter in declared or ()])
    trusted = next(iter(configured)) if isinstance(reference, Mapping) else reference
    rules = TuningRules(trusted, kept, rtol, atol, timeout, max(repeat, 1), is_plain_call=True)

    call: TunableCall
    if folder and manifest:
        if manifest.is_foreign:
            raise CaptureError("a Triton-Ascend capture has no source to tune.")
        if manifest.extension:
            raise CaptureError("a torch extension's call cannot be tuned. Time an edited source with `kilnjit replay`.")
        capture_folder.check_files(folder, manifest)
        place = _devices.open_captured(manifest, device)
        facts, call = plain_call.facts_of_capture(manifest), CapturedCall(configured, folder, manifest, place)
        are_exact = [kinds.is_exact(argument.type) for argument in manifest.arguments]
    else:
        place = plain_call.device_of(args, function)
        # `are_exact` marks arguments whose every value is a new kind, like enums. If types are unknown, mark them all.
        are_exact = [kinds.is_exact(item.type) for item in declared] if declared else [True] * _MAX_EXACT
        facts, call = plain_call.facts_of_arguments(args), PlainCall(configured, args, are_exact, place)

    keys = plain_call.keys_of(facts, configured, rules, place)
    store = ChoiceStore(item.function._program for item in configured.values())
    tuner = Tuner(repr(function), listed, rules, store, Choice(keys[0], repr(function), 0, "", ()))
    tuner.reads_store = not again
    tuner.adopt(None if again else next(filter(None, map(store.read, keys)), None))
    winner = tuner.choose(call, may_measure=True).candidate
    if not tuner.evidence.ranked(call):
        raise tuner.evidence.no_candidate(call)
    tuned = Tuned(tuner, configured, call, winner, are_exact)
    if not quiet and not tuned.cached:
        print(tuned)
    return tuned


def _check_arguments(function: object, candidates: object, reference: object, launch: Mapping[str, Any]) -> None:
    if not isinstance(function, Function | Kernel):
        raise ArgumentError(f"tune needs a function or kernel, but got {function!r}.")
    for name in launch.keys() - set(Launch._fields):
        advice = suggestion(name, [*Launch._fields, *(tune.__kwdefaults__ or ())])
        raise ArgumentError(f"tune takes no {name}=.{advice or ' Give the arguments by position.'}")
    if not isinstance(candidates, Iterable) or isinstance(candidates, Mapping | str):
        raise ArgumentError(f"tune needs a list of candidates, but got {candidates!r}.")
    if not (reference is None or callable(reference) or isinstance(reference, Mapping)):
        raise ArgumentError(f"reference needs a candidate or a function, but got {reference!r}.")


def _declared_parameters(function: Function | Kernel) -> Sequence[DeclaredParameter]:
    """Return the parameters as declared in the source, or () unless the function has exactly one declaration."""
    program = function._program
    name = template_args.split_name(function._name)[0] if function._name else ""
    found = prototypes.find(program.sources, program.options, name) if name else []
    return found[0].parameters if len(found) == 1 else ()
