"""Defines the operator that has `tune=`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._op import jax_arrays
from kilnjit._op.evaluation import Operand
from kilnjit._op.family import Callee, Family
from kilnjit._op.jax_call import JaxCall
from kilnjit._op.measurement import Candidate
from kilnjit._op.op import Op, StepsForSandbox
from kilnjit._op.spec import Spec
from kilnjit._op.staged_call import Arguments
from kilnjit._op.stored_outcomes import Storage, candidate_text
from kilnjit._op.tune_spec import TuneSpec
from kilnjit._op.tuned_family import ChosenVariant, TunedFamily
from kilnjit._op.tunings import Tuning, Tunings
from kilnjit.errors import ArgumentError, CompileError, Error


class TunedOp(Op):
    """An operator with `tune=`. Each candidate is an operator of its own, which a sandbox can measure."""

    def __init__(self, callee: Callee, declared: Spec, tuning: TuneSpec) -> None:
        self._untuned_spec = declared
        self._tuning = tuning
        by_text: dict[str, Mapping[str, object]] = {}
        for values in tuning.candidates:
            text = candidate_text(values)
            if not _are_equal(by_text.setdefault(text, values), values):
                raise ArgumentError(f"tune= has two different candidates that both read {text}. Tune an index instead.")
        _check_key_is_not_tuned(declared, tuning)
        specs = {text: declared._replace(values={**declared.values, **values}) for text, values in by_text.items()}
        super().__init__(callee, next(iter(specs.values())))
        self._operators = {text: Op(callee, item, self._scanned) for text, item in specs.items()}

    def variants(self, **choices: Iterable[object]) -> list[Function | Kernel]:
        lists = {name: list(items) if isinstance(items, Iterator) else items for name, items in choices.items()}
        found = {item._name: item for operator in self._operators.values() for item in operator.variants(**lists)}
        Storage(self._callee, self._untuned_spec, self._tuning, None).use_all()
        return list(found.values())

    @property
    def tunings(self) -> list[Tuning]:
        families = [family for family in self._families.values() if isinstance(family, TunedFamily)]
        return Tunings(tuning for family in families for tuning in family.tunings.values())

    def _steps_for_sandbox(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> StepsForSandbox:
        steps = {}
        refusals: dict[str, Error] = {}
        for text, operator in self._operators.items():
            try:
                steps[text] = operator._step_for_sandbox(args, keywords)
            except (ArgumentError, CompileError) as error:  # Tuning would drop this candidate too.
                refusals[text] = error
        if not steps:
            raise next(iter(refusals.values()))
        return StepsForSandbox(steps, [text for text, error in refusals.items() if isinstance(error, CompileError)])

    def _prepare_jax_call(self, call: JaxCall) -> None:
        assert isinstance(call.family, TunedFamily)
        call.family.choose(call.scope(), lambda: jax_arrays.concrete_arguments(call), call.is_traced)

    def _make_family(self, dtypes: tuple[str, ...], device: int, green_sms: int) -> TunedFamily:
        candidates = []
        refusals = {}
        for text, operator in self._operators.items():
            try:
                family = operator._family(dtypes, device, green_sms)
            except ArgumentError as error:
                refusals[text] = error
            else:
                assert isinstance(family, Family)
                candidates.append(Candidate(text, operator, family))
        if not candidates:
            raise next(iter(refusals.values()))
        with self._callee.labelling_errors():
            return TunedFamily(candidates, refusals, self._untuned_spec, self._tuning, dtypes)

    def _choose(
        self,
        family: TunedFamily,
        operands: Sequence[Any],
        integers: Sequence[int],
        args: list[Any],
        keywords: dict[str, Any],
    ) -> ChosenVariant:
        scope = family.bind_shapes([operand and Operand(*operand) for operand in operands], integers)
        with self._callee.labelling_errors():
            return family.choose(scope, lambda: Arguments(args, keywords))


def _check_key_is_not_tuned(declared: Spec, tuning: TuneSpec) -> None:
    tuned_names = {name for values in tuning.candidates for name in values}
    for expression in declared.key or ():
        for node in expression.node.walk():
            if node.operation == "name" and node.name in tuned_names:
                raise ArgumentError(f"key= cannot use {node.name}, which is being tuned. Give sizes of the call.")


def _are_equal(first: Mapping[str, object], second: Mapping[str, object]) -> bool:
    try:
        return first == second
    except (ValueError, RuntimeError):  # NumPy and torch give no single answer for two arrays.
        return False
