"""Defines TunedFamily, which asks the tuner which of an operator's candidates should run each call.

A *family* holds an operator's rules for one device and one set of input dtypes. Each candidate has its own family.

The C++ core caches one *variant* (a compiled function) per value of `rules.key`. Here that key holds all that affects
the choice: the operator's `key=`, the conditions that rule out candidates, and each candidate's template arguments. The
core adds the call's *kind*, an id shared by similar calls. So a tuned call costs one look-up, like an untuned call.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._devices.device import Device
from kilnjit._model.formats.choice import Choice
from kilnjit._op import expressions
from kilnjit._op.call_arguments import Arguments
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.expressions import Expression, Node
from kilnjit._op.family import BaseFamily, Family
from kilnjit._op.rules import ABSENT, MAX_VALUES, Variant
from kilnjit._op.spec import python_name
from kilnjit._sandbox.capture.arguments import Array, describe
from kilnjit._system import log, threads
from kilnjit._system.hashing import digest_of
from kilnjit._tune import kinds, trials
from kilnjit._tune.call import Candidate, TuningRules
from kilnjit._tune.store import ChoiceStore
from kilnjit._tune.trials import Tuning
from kilnjit._tune.tuned_call import FamilySetup, OperatorCall
from kilnjit._tune.tuner import Tuner
from kilnjit.errors import ArgumentError, CompileError, Error, NotPrebuiltError

_MAX_VARIANTS = 100_000  # The C++ core caches at most this many variants for each family.


class ChosenVariant(NamedTuple):
    """The reply to the C++ core. native/python/op_call.cpp reads these fields by name."""

    variant: Variant
    is_final: bool  # The three flags are copied from Decision in tuner.py.
    revokes_others: bool
    is_only_for_this_call: bool


class Tunable(NamedTuple):
    """State shared by all tuned families of one operator."""

    candidates: Sequence[Candidate]
    operators: Mapping[Candidate, _core.Operator]
    rules: TuningRules
    store: ChoiceStore
    prefix: Callable[[int | None], str]  # Given a device, returns the common prefix of the choices' cache keys.


class TunedFamily(BaseFamily):
    def __init__(
        self,
        tunable: Tunable,
        families: Mapping[Candidate, Family],
        refusals: Mapping[Candidate, Error],
        dtypes: tuple[str, ...],
    ) -> None:
        """`refusals` holds the error of each candidate that does not accept these dtypes."""
        self._first = first = next(iter(families.values()))
        self.callee, self.roles, self.device = first.callee, first.roles, first.device
        self.evident_dtypes = first.evident_dtypes
        self.tunable = tunable
        self._families = families
        self._refusals = refusals
        self._dtypes = dtypes
        self._tuners: dict[tuple[int, ...], Tuner] = {}
        self._final_count = 0
        self.chosen_by_kind: dict[object, Family] = {}  # Cache for JAX's calls, which bypass the C++ core's cache.
        self.tunings: dict[object, Tuning] = {}
        self._sizes = _key_expressions(first, dtypes)
        for candidate in families:
            self._check_is_alike(candidate)

        all_rules = [family.rules for family in families.values()]
        shared = [item for item in first.rules.conditions if all(item in rules.conditions for rules in all_rules)]
        key = {expression.node: expression for expression in self._sizes.values()}
        for rules in all_rules:
            own = [item for item in rules.conditions if item not in shared]
            key |= {item.node: _as_truth(item) for item in own if item.depends_on_call}
            key |= {guarded.node: guarded for guarded in (_only_if(own, item) for item in rules.key)}
        if len(key) > MAX_VALUES:
            raise ArgumentError(f"its candidates have over {MAX_VALUES} conditions and arguments that vary per call.")
        self.rules = first.rules._replace(
            conditions=tuple(shared),
            key=tuple(key.values()),
            is_tuned=True,
            are_exact=tuple(kinds.is_exact(self.roles.prototype.parameters[item].type) for item in self.roles.passed),
            aligned_arrays=tuple({name for rules in all_rules for name in rules.aligned_arrays}),
            uses_sms=any(rules.uses_sms for rules in all_rules),
        )

    def variant_in(self, scope: Scope) -> Variant:
        """Return the first variant that accepts a call. Any will do: callers need only output dtypes or an error."""
        errors = []
        for family in self._families.values():
            try:
                scope.check(family.rules.conditions)
                scope.check(family.variant_in(scope).conditions)
                return family.variant_in(scope)
            except (ArgumentError, CompileError, NotPrebuiltError) as error:
                errors.append(error)
        raise errors[0]

    def call_of(self, scope: Scope, arrays: Sequence[Array | None], arguments: Arguments) -> OperatorCall:
        call = OperatorCall(self._setup, scope, arrays, arguments)
        call.refusals |= self._refusals
        if not call.candidates:
            reasons = [(candidate.label, trials.reason(error)) for candidate, error in call.refusals.items()]
            raise ArgumentError(trials.listing("no candidate takes this call:", reasons))
        return call

    def choose_variant(
        self, arrays: Sequence[Any], operands: Sequence[Any], integers: Sequence[int], args: Any, keywords: Any
    ) -> ChosenVariant:
        """Choose the variant for a call. The C++ core calls this when its cache lacks the call's key and kind."""
        scope = self.bind_shapes([operand and Operand(*operand) for operand in operands], integers)
        with self.callee.labelling_errors():
            call = self.call_of(scope, list(map(describe, arrays)), Arguments(args, keywords))
            return self.choose(call)[1]

    def choose(self, call: OperatorCall) -> tuple[Family, ChosenVariant]:
        """Return the family and variant of the fastest candidate that is known to be correct for a call."""
        scope, tunable = call.scope, self.tunable
        sizes = tuple(int(scope.evaluate(expression)) for expression in self._sizes.values())
        if sizes not in self._tuners:
            self._tuners.setdefault(sizes, self._new_tuner(sizes, tunable.store.read(self._key_for(sizes))))
        tuner = self._tuners[sizes]
        operands = (scope.operands[0], *scope.operands[len(self._dtypes) :])
        if not all(math.prod(operand.shape) for operand in operands):  # Empty arrays give nothing to measure.
            call.agreed, call.is_runnable = call.candidates, False
        may_measure = tunable.store.settings.may_measure and call.is_runnable
        origin = "stored" if tuner.evidence.has_times else "first"
        if origin == "first" and not tunable.rules.function and not (may_measure and call.can_be_run()):
            tuner, origin = self._new_tuner(sizes, self._nearest(sizes)), "nearest"
        decision = tuner.choose(call, may_measure)
        if origin == "nearest" and may_measure:  # A CUDA graph is being captured. Tune on a later call.
            decision = decision._replace(is_final=False)

        found = tuner.evidence.trials(call)
        if origin == "nearest" and (found[0].seconds is None or found[0].candidate is not decision.candidate.values):
            found, origin = self._new_tuner(sizes, None).evidence.trials(call), "first"
        elif origin == "first" and tuner.evidence.has_times:  # Another process has measured meanwhile.
            origin = "stored"
        key = dict(zip(self._sizes, sizes, strict=True))
        tuning = Tuning(key, self._dtypes, self._device_name, "measured" if tuner.has_timed else origin, found)
        if self.tunings.get((sizes, *call.candidates)) != tuning:
            self.tunings[sizes, *call.candidates] = tuning
            log.info(f"{self.callee.name} with {tuning!r}")
        self._final_count += decision.is_final
        family = self._families[decision.candidate]
        is_final = decision.is_final and self._final_count <= _MAX_VARIANTS
        variant = family.variant_in(scope)
        return family, ChosenVariant(variant, is_final, decision.revokes_others, decision.is_only_for_this_call)

    @threads.cached_property
    def _setup(self) -> FamilySetup:
        if self.device < 0 and not self.callee.callable._on_device:
            return FamilySetup(self, self._families, self.tunable.operators, Device(), None)
        platform = self.callee.program.platform
        index = self.device if self.device >= 0 else platform.current_index()
        device = platform.current_device(index) or Device()
        sms = self.rules.uses_sms and (self.roles.green_sms or platform.multiprocessor_count(index))
        return FamilySetup(self, self._families, self.tunable.operators, device, (device.architecture(), sms))

    @threads.cached_property
    def _device_name(self) -> str:
        name = self._setup.device.name()
        return f"{name}, {self.roles.green_sms} multiprocessors" if self.roles.green_sms else name

    @threads.cached_property
    def _key_prefix(self) -> str:
        return self.tunable.prefix(self._setup.device.index_to_build_for) + digest_of(self._dtypes)[:16]

    def _key_for(self, sizes: tuple[int, ...]) -> str:
        """Return a choice's cache key. It joins digests of the operator, of the dtypes, and of (device, sizes)."""
        return self._key_prefix + digest_of([self._device_name, sizes])[:16]

    def _new_tuner(self, sizes: tuple[int, ...], choice: Choice | None) -> Tuner:
        blank = Choice(self._key_for(sizes), self.callee.label, 0, "", (), device=self._device_name, sizes=sizes)
        tuner = Tuner(self.callee.name, self.tunable.candidates, self.tunable.rules, self.tunable.store, blank)
        tuner.adopt(choice)
        return tuner

    def _nearest(self, sizes: Sequence[int]) -> Choice | None:
        """Return the stored choice with the nearest sizes, on a log scale. Prefer choices for this device model."""

        def distance(choice: Choice) -> tuple[bool, float]:
            pairs = zip(choice.sizes, sizes, strict=False)
            return choice.device != self._device_name, sum(abs(math.asinh(a) - math.asinh(b)) for a, b in pairs)

        return min(self.tunable.store.read_all(self._key_prefix), key=distance, default=None)

    def _check_is_alike(self, candidate: Candidate) -> None:
        first, family = self._first, self._families[candidate]
        pair = f"the candidates {next(iter(self._families)).label} and {candidate.label}"
        if family.roles.passed != self.roles.passed:
            raise ArgumentError(f"{pair} leave different parameters to the caller. Set the same keys in both.")
        if family.roles.slots != self.roles.slots:
            raise ArgumentError(f"{pair} depend on different integer arguments. List all those arguments in key=.")
        if family.rules.arrays != first.rules.arrays:
            raise ArgumentError(f"{pair} give an array different shapes or strides. Only scratch= arrays may vary.")
        if _key_expressions(family, self._dtypes) != self._sizes:
            raise ArgumentError("key= cannot use a name that is being tuned.")


def _key_expressions(family: Family, dtypes: Sequence[str]) -> dict[str, Expression]:
    """Return the expressions in an operator's `key=`, by their text. The default is `bucket(n)` for each dimension."""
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
    """Wrap an expression so that it yields 0 when any condition fails, since evaluating it then might divide by 0."""
    node = expression.node
    if any(item.operation not in ("named", "slot") for item in node.walk()):
        for condition in reversed(conditions):
            node = Node("if", (condition.node, node, expressions.number(0)))
    return expression._replace(node=node)
