"""Defines the TunedFamily, which chooses among the families of an operator's candidates.

The call core keeps one variant for each value of the rules' key. Here that key has all that a choice depends on: the
sizes of the operator's own `key`, the conditions that rule candidates out, and each candidate's template arguments. So
a tuned call is one look-up, as any other is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kilnjit import _core
from kilnjit._backends.device import Device
from kilnjit._op import expressions, shapes
from kilnjit._op.evaluation import Scope
from kilnjit._op.expressions import Expression, Node
from kilnjit._op.family import BaseFamily, Family
from kilnjit._op.measurement import Candidate, Outcome
from kilnjit._op.rules import ABSENT, MAX_VALUES, Variant
from kilnjit._op.spec import Spec, python_name
from kilnjit._op.staged_call import Arguments
from kilnjit._op.stored_outcomes import Key, Known, Storage, candidate_text
from kilnjit._op.tune_spec import TuneSpec
from kilnjit._op.tuner import Tuner
from kilnjit._op.tunings import Tuning
from kilnjit._system import log, threads
from kilnjit._tune import trials
from kilnjit._tune.trials import Trial
from kilnjit.errors import ArgumentError, CaptureError, Error, LaunchError

_MADE_UP = ", with random inputs"  # This follows the device's name, which keeps such choices apart from the others.


class ChosenVariant(NamedTuple):
    """native/python/op_call.cpp reads these fields by name."""

    variant: Variant
    is_final: bool  # The variant serves every later call that has the same key.


class _Ranking(NamedTuple):
    candidates: list[Candidate]
    is_final: bool
    is_made_up: bool = False  # It rests on random inputs, so a call with real ones tunes again.


class _Situation(NamedTuple):
    sizes: tuple[int, ...]
    allowed: tuple[str, ...]  # These candidates meet the call's conditions.


class TunedFamily(BaseFamily):
    def __init__(
        self,
        candidates: Sequence[Candidate],
        refusals: Mapping[str, Error],
        declared: Spec,
        tuning: TuneSpec,
        dtypes: tuple[str, ...],
    ) -> None:
        """`refusals` has the candidates that cannot take these dtypes. `declared` has no candidate's values."""
        first = candidates[0].family
        self.callee, self.roles, self.device = first.callee, first.roles, first.device
        self.candidates = candidates
        self._refusals = refusals
        self._declared = declared
        self._tuning = tuning
        self._dtypes = dtypes
        self._rankings: dict[_Situation, _Ranking] = {}
        self.tunings: dict[_Situation, Tuning] = {}
        self._sizes = _key_expressions(first, dtypes)
        for candidate in candidates:
            self._check_is_alike(candidate)

        all_rules = [candidate.family.rules for candidate in candidates]
        shared = [item for item in first.rules.conditions if all(item in rules.conditions for rules in all_rules)]
        key = {expression.node: expression for expression in self._sizes.values()}
        for rules in all_rules:
            own = [item for item in rules.conditions if item not in shared]
            key |= {item.node: _as_truth(item) for item in own if item.depends_on_call}
            key |= {guarded.node: guarded for guarded in (_only_if(own, item) for item in rules.key)}
        if len(key) > MAX_VALUES:
            raise ArgumentError(f"its candidates have over {MAX_VALUES} conditions and arguments that a call decides.")
        uses_sms = any(rules.uses_sms for rules in all_rules)
        self.rules = first.rules._replace(
            conditions=tuple(shared), key=tuple(key.values()), is_tuned=True, uses_sms=uses_sms
        )

    def output_dtypes(self, scope: Scope) -> list[str]:
        evident = self.candidates[0].family.evident_output_dtypes()
        return super().output_dtypes(scope) if evident is None else evident

    def variant_in(self, scope: Scope) -> Variant:
        return self.choose(scope, None).variant

    def choose(
        self, scope: Scope, make_arguments: Callable[[], Arguments] | None, is_traced: bool = False
    ) -> ChosenVariant:
        """Return the quickest variant that takes a call. Without `make_arguments`, nothing is measured."""
        allowed, refusals = self.allowed_in(scope)
        sizes = tuple(int(scope.evaluate(expression)) for expression in self._sizes.values())
        situation = _Situation(sizes, tuple(candidate.text for candidate in allowed))
        ranking = self._rankings.get(situation)
        if not ranking or not ranking.is_final or (ranking.is_made_up and not is_traced):
            may_measure = self._storage.settings.may_measure
            if make_arguments and may_measure and self._can_measure_now(scope):
                ranking = self._tune(situation, allowed, refusals, scope, make_arguments, is_traced)
            elif not ranking:
                ranking = self._guess(situation, allowed, refusals)._replace(is_final=not may_measure)
            self._rankings[situation] = ranking

        errors = []
        for candidate in ranking.candidates:
            variant = candidate.family.variant_in(scope)
            try:
                shapes.check_conditions(variant.conditions, scope)
            except ArgumentError as error:
                errors.append(error)
            else:
                may_change = ranking.is_made_up or (bool(errors) and _depends_on_call(variant))
                return ChosenVariant(variant, is_final=ranking.is_final and not may_change)
        raise errors[0]

    def allowed_in(self, scope: Scope) -> tuple[list[Candidate], dict[str, Error]]:
        """Return the candidates that meet a call's conditions, and the refusal of each other one."""
        allowed = []
        refusals = dict(self._refusals)
        for candidate in self.candidates:
            try:
                shapes.check_conditions(candidate.family.rules.conditions, scope)
                allowed.append(candidate)
            except ArgumentError as error:
                refusals[candidate.text] = error
        if not allowed:
            reasons = {text: _reason(error) for text, error in refusals.items()}
            raise ArgumentError(trials.listing("no candidate takes this call:", reasons.items()))
        return allowed, refusals

    @threads.cached_property
    def _place(self) -> Device:
        """Return the device that the candidates run on."""
        if self.device < 0 and not self.callee.callable._on_device:
            return Device()
        index = self.device if self.device >= 0 else _core.in_context(-1, lambda index, _context: index)
        return self.callee.callable._program.backend.current_device(index) or Device()

    @threads.cached_property
    def _device_name(self) -> str:
        name = self._place.name()
        return f"{name}, {self.roles.green_sms} multiprocessors" if self.roles.green_sms else name

    @threads.cached_property
    def _storage(self) -> Storage:
        return Storage(self.callee, self._declared, self._tuning, self._place.index_to_build_for)

    def _check_is_alike(self, candidate: Candidate) -> None:
        first, family = self.candidates[0], candidate.family
        pair = f"the candidates {first.text} and {candidate.text}"
        if family.roles.passed != self.roles.passed:
            raise ArgumentError(f"{pair} leave different parameters to the caller. Give both the same names.")
        if family.roles.slots != self.roles.slots:
            raise ArgumentError(f"{pair} use different integers of the call. Name each of those in key=.")
        if family.rules.arrays != first.family.rules.arrays:
            raise ArgumentError(f"{pair} give its arrays different shapes or strides, which tuning cannot change.")
        if _key_expressions(family, self._dtypes) != self._sizes:
            raise ArgumentError("key= cannot use a name that is being tuned.")

    def _can_measure_now(self, scope: Scope) -> bool:
        """An empty array says nothing of a candidate's speed, and a graph's capture must not be disturbed."""
        outputs = scope.operands[len(self._declared.inputs) :]
        if not all(math.prod(operand.shape) for operand in (scope.operands[0], *outputs)):
            return False
        if self._place.is_host:
            return True
        device = self.callee.callable._program.backend.current_device(self._place.index)
        assert device is not None
        return not device.within(device.is_recording_a_graph)

    def _tune(
        self,
        situation: _Situation,
        allowed: list[Candidate],
        refusals: dict[str, Error],
        scope: Scope,
        make_arguments: Callable[[], Arguments],
        is_traced: bool,
    ) -> _Ranking:
        tuner = self._tuner(allowed, self._device_name, situation)
        is_made_up = is_traced and bool(tuner.missing())
        if is_made_up:
            allowed = tuner.remaining()  # A candidate that real inputs have shown to be wrong stays out.
            tuner = self._tuner(allowed, self._device_name + _MADE_UP, situation)
        try:
            if tuner.missing():
                tuner.complete(self._tuning, self._place, scope, make_arguments())
            _check_some_work(allowed, tuner.known, tuner.refusals, is_made_up)
        except (CaptureError, OSError) as error:
            log.warn(f"{self.callee.name} is not tuned, since {str(error).rstrip('.')}.")
            return self._guess(situation, allowed, refusals)._replace(is_final=True, is_made_up=is_made_up)
        tuner.warn_of_faults()
        origin = "measured" if tuner.measured else "stored"
        self._note(situation, origin, tuner.known, {**refusals, **tuner.refusals})
        return _Ranking(_by_time(allowed, tuner.known), is_final=True, is_made_up=is_made_up)

    def _tuner(self, allowed: list[Candidate], device_name: str, situation: _Situation) -> Tuner:
        declared = [candidate.text for candidate in self.candidates]
        return Tuner(allowed, declared, self._storage, Key(self._dtypes, device_name, situation.sizes))

    def _guess(self, situation: _Situation, allowed: list[Candidate], refusals: dict[str, Error]) -> _Ranking:
        """Rank the candidates by the nearest stored choice, if that has compared them with the first."""
        tuner = self._tuner(allowed, self._device_name, situation)
        origin = "stored" if tuner.known.outcomes else "nearest"
        if not tuner.known.outcomes:
            tuner.known = self._storage.nearest(self._dtypes, self._device_name, situation.sizes)
        remaining, missing = tuner.remaining(), tuner.missing()
        if not remaining:
            _check_some_work(allowed, tuner.known, {}, are_made_up=False)
        if remaining[0] in missing:
            self._note(situation, "first", Known({}), refusals)
            return _Ranking(remaining, is_final=False)
        tuner.warn_of_faults()
        self._note(situation, origin, tuner.known, refusals)
        compared = [candidate for candidate in remaining if candidate not in missing]
        return _Ranking([*_by_time(compared, tuner.known), *missing], is_final=False)

    def _note(self, situation: _Situation, origin: str, known: Known, refusals: Mapping[str, Error]) -> None:
        found = []
        for values in self._tuning.candidates:
            text = candidate_text(values)
            outcome = known.outcomes.get(text, Outcome(problem="it has not been measured"))
            if text in refusals:
                outcome = Outcome(problem=_reason(refusals[text]))
            found.append(Trial(values, outcome.seconds, outcome.problem))
        key = dict(zip(self._sizes, situation.sizes, strict=True))
        self.tunings[situation] = Tuning(key, self._dtypes, self._device_name, origin, trials.ranked(found))
        log.info(f"{self.callee.name} with {self.tunings[situation]!r}")


def _key_expressions(family: Family, dtypes: Sequence[str]) -> dict[str, Expression]:
    """Return the expressions of an operator's `key` by their text. The default has the bucket of each dimension."""
    declared = family.roles.spec
    given = declared.key
    if given is None:
        in_shapes = family.roles.nodes_behind(size for array in declared.arrays for size in array.dimensions)
        named = {node.name for node in in_shapes}
        texts = [f"bucket({name})" for name in family.roles.slots if name in named]
        inputs = [array for array, dtype in zip(declared.inputs, dtypes, strict=True) if dtype != ABSENT]
        texts += [f"bucket(numel({python_name(array.name)}))" for array in inputs if array.has_any_shape]
        if batched := next((array for array in inputs if array.has_batch), None):
            divisors = "".join(f" // max(1, {size.text})" for size in batched.dimensions)
            texts.append(f"bucket(numel({python_name(batched.name)}){divisors})")
        given = tuple(expressions.parse(text, "key=") for text in texts)
    return {expression.text: family.resolver.resolve(expression) for expression in given}


def _as_truth(condition: Expression) -> Expression:
    return condition._replace(node=Node("if", (condition.node, expressions.number(1), expressions.number(0))))


def _only_if(conditions: Sequence[Expression], expression: Expression) -> Expression:
    """Return an expression that is 0 for a candidate that is ruled out, since its value might then be undefined."""
    node = expression.node
    if any(item.operation not in ("named", "slot") for item in node.walk()):
        for condition in reversed(conditions):
            node = Node("if", (condition.node, node, expressions.number(0)))
    return expression._replace(node=node)


def _depends_on_call(variant: Variant) -> bool:
    return any(condition.depends_on_call for condition in variant.conditions)


def _by_time(candidates: Sequence[Candidate], known: Known) -> list[Candidate]:
    times = {text: outcome.seconds for text, outcome in known.outcomes.items() if outcome.seconds is not None}
    return sorted((item for item in candidates if item.text in times), key=lambda item: times[item.text])


def _check_some_work(
    candidates: Sequence[Candidate], known: Known, refusals: Mapping[str, Error], are_made_up: bool
) -> None:
    if _by_time(candidates, known):
        return
    reasons = {text: _reason(error) for text, error in refusals.items()}
    if len(refusals) == len(candidates) and len(set(reasons.values())) == 1:
        raise next(iter(refusals.values()))  # The mistake is in the call.
    reasons |= {text: outcome.problem for text, outcome in known.outcomes.items()}
    if are_made_up:
        raise CaptureError(trials.listing("no candidate works on random inputs:", reasons.items()))
    raise LaunchError(trials.listing(f"{candidates[0].family.callee.label}\n  no candidate works:", reasons.items()))


def _reason(error: Error) -> str:
    return str(error).splitlines()[-1].strip()
