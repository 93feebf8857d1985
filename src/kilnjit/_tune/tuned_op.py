"""Defines the operator that has `tune=`, which is the tuner's front end for operators."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._jax import jax_arrays
from kilnjit._jax.jax_call import JaxCall
from kilnjit._op.evaluation import Operand
from kilnjit._op.family import Callee, Family
from kilnjit._op.op import Op, StepsForSandbox
from kilnjit._op.spec import Spec, value_text
from kilnjit._sandbox.capture import phantoms
from kilnjit._sandbox.capture.arguments import describe
from kilnjit._sandbox.replay.replay import check_numbers
from kilnjit._sandbox.staged_call import Arguments
from kilnjit._system.hashing import digest_of
from kilnjit._tune import python_reference
from kilnjit._tune.call import DEFAULT_TIMEOUT_SECONDS, Candidate, Rules, parse_as_given
from kilnjit._tune.store import Store, options_outside_recipe, recipe_of
from kilnjit._tune.trials import Tuning, Tunings
from kilnjit._tune.tuned_call import Contender, OperatorCall
from kilnjit._tune.tuned_family import ChosenVariant, Tunable, TunedFamily
from kilnjit._tune.tuner import NO_LASTING_USE
from kilnjit.errors import ArgumentError, CompileError, Error

_MAX_CANDIDATES = 2000
_MAX_JAX_SHAPES = 4096
_EXAMPLES = "a dict of lists, such as {'BLOCK': [128, 256]}, or a list of dicts"
_DEFINES = "defines"
_TIMEOUT_IN_KEYS = 30.0  # Stored keys have this number where no timeout was given.


class TunedOp(Op):
    """An operator with `tune=`. Each candidate is an operator of its own, which a sandbox can measure."""

    def __init__(
        self,
        callee: Callee,
        declared: Spec,
        tune: object,
        reference: Any,
        as_given: object,
        rtol: float | None,
        atol: float | None,
        timeout: float | None,
    ) -> None:
        check_numbers(rtol=rtol, atol=atol, timeout=timeout)
        if timeout == 0:
            raise ArgumentError(f"timeout needs a positive number of seconds, but got {timeout!r}.")
        if not (reference is None or callable(reference) or isinstance(reference, Mapping)):
            raise ArgumentError(f"reference= needs a candidate or a function, but got {reference!r}.")
        by_name: dict[str, Candidate] = {}
        self._candidates_listed = list(
            dict.fromkeys(_candidate(values, by_name, declared) for values in _expanded(tune))
        )
        if isinstance(reference, Mapping):
            reference = _candidate(reference, by_name, declared)
        kept = parse_as_given(as_given, [array.name for array in declared.inputs])
        self._rules = Rules(reference, kept, rtol, atol, timeout or DEFAULT_TIMEOUT_SECONDS)
        self._untuned = (callee, declared, timeout or _TIMEOUT_IN_KEYS)

        self._operators: dict[Candidate, Op] = {}
        scanned: dict[object, Any] = {}
        for candidate in sorted(by_name.values(), key=lambda item: item is not reference):
            values = dict(candidate.values)
            function = callee.callable
            if isinstance(values.get(_DEFINES), Mapping):
                function = function.with_options(defines=values.pop(_DEFINES))
            spec = declared._replace(values={**declared.values, **values})
            self._operators[candidate] = Op(callee._replace(callable=function), spec, scanned.get(function))
            scanned[function] = self._operators[candidate]._scanned
        first = next(iter(self._operators.values()))
        super().__init__(first._callee, first._spec, first._scanned)

    def variants(self, **choices: Iterable[object]) -> list[Function | Kernel]:
        lists = {name: list(items) if isinstance(items, Iterator) else items for name, items in choices.items()}
        found = {(item._program, item._name): item for op in self._operators.values() for item in op.variants(**lists)}
        store = self._new_store()
        for choice in store.read_all(self._key_prefix(None)):
            store.note_use(choice)
        return list(found.values())

    @property
    def tunings(self) -> list[Tuning]:
        families = [family for family in self._families.values() if isinstance(family, TunedFamily)]
        return Tunings(tuning for family in families for tuning in family.tunings.values())

    def _new_store(self) -> Store:
        return Store(operator._callee.callable._program for operator in self._operators.values())

    def _key_prefix(self, device: int | None) -> str:
        """The conditions only say which candidates to try, so they are left out."""
        callee, declared, timeout = self._untuned
        shapes = [(array.name, array.has_batch, array.is_const) for array in declared.arrays_and_scratch]
        texts = [item.text for item in declared._replace(conditions=()).expressions()]
        maps = {name: (item.array, *item.numbers, value_text(item.constants)) for name, item in declared.maps.items()}
        declaration = [shapes, texts, list(declared.launch), maps, _text_of(declared.values), declared.zeroed]
        # These come last, and only if they are used, so that choices which were stored without them keep their keys.
        declaration += [f"mutable {array.name}" for array in declared.inputs if array.is_mutable]
        declaration += [] if declared.result is None else [f"result={declared.result}"]
        declaration += [f"as given {name}" for name in self._rules.as_given]
        if reference := self._rules.reference:
            declaration.append(reference.name if isinstance(reference, Candidate) else "a function")
        function = type(callee.callable)(callee.callable._program, callee.name)
        recipe = recipe_of(function, device)._replace(target=())
        code = [callee.name, recipe.portable_facts(), options_outside_recipe(function._program)]
        return digest_of([code, declaration, declared.key is None, self._rules.rtol, self._rules.atol, timeout])

    def _steps_for_sandbox(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> StepsForSandbox:
        steps = {}
        refusals: dict[str, Error] = {}
        for candidate, operator in self._operators.items():
            try:
                steps[candidate.label] = operator._step_for_sandbox(args, keywords)
            except (ArgumentError, CompileError) as error:  # Tuning would drop this candidate too.
                refusals[candidate.label] = error
        if not steps:
            raise next(iter(refusals.values()))
        return StepsForSandbox(steps, [text for text, error in refusals.items() if isinstance(error, CompileError)])

    def _make_family(self, dtypes: tuple[str, ...], device: int, green_sms: int) -> TunedFamily:
        contenders = {}
        refusals: dict[Candidate, Error] = {}
        for candidate, operator in self._operators.items():
            try:
                family = operator._family(dtypes, device, green_sms)
            except ArgumentError as error:
                refusals[candidate] = error
            else:
                assert isinstance(family, Family)
                contenders[candidate] = Contender(operator, family)
        if not contenders:
            raise next(iter(refusals.values()))
        tunable = Tunable(self._candidates_listed, self._rules, self._new_store(), self._key_prefix)
        with self._callee.labelling_errors():
            return TunedFamily(tunable, contenders, refusals, dtypes)

    def _choose(
        self,
        family: TunedFamily,
        arrays: Sequence[Any],
        operands: Sequence[Any],
        integers: Sequence[int],
        args: list[Any],
        keywords: dict[str, Any],
    ) -> ChosenVariant:
        scope = family.bind_shapes([operand and Operand(*operand) for operand in operands], integers)
        with self._callee.labelling_errors():
            return family.choose(family.call_of(scope, list(map(describe, arrays)), Arguments(args, keywords)))[1]

    def _refuse_lasting_use(self) -> NoReturn:
        """A step or a compiled program would run its candidate on other elements too."""
        raise self._callee.error(NO_LASTING_USE)

    def _prepare_jax_call(self, call: JaxCall) -> JaxCall:
        family = call.family
        assert isinstance(family, TunedFamily)
        # XLA's buffers are all alike, so the sizes and the other arguments decide the kind.
        shapes = tuple(array if array is None else array.shape for array in call.inputs)
        key = (shapes, *call.integers, _core.kind_of(call.passed, family.rules.are_exact, True))
        if key in family.for_jax:
            return call._replace(family=family.for_jax[key])
        with sys.modules["jax"].ensure_compile_time_eval():
            chosen, decision = family.choose(self._call_from_jax(call, family))
        if decision.is_only_for_this_call and call.is_traced and all(0 not in shape for shape in shapes if shape):
            self._refuse_lasting_use()
        if decision.revokes_others or len(family.for_jax) > _MAX_JAX_SHAPES:
            family.for_jax.clear()
        if decision.is_final:
            family.for_jax[key] = chosen
        return call._replace(family=chosen)

    def _call_from_jax(self, call: JaxCall, family: TunedFamily) -> OperatorCall:
        jnp = sys.modules["jax"].numpy
        is_runnable = True
        if call.is_traced and self._rules.function:  # A function needs real arrays, and integers cannot be guessed.
            zeros = [array if array is None else jnp.zeros(array.shape, array.dtype) for array in call.inputs]
            are_floats = all(array is None or jnp.issubdtype(array.dtype, jnp.inexact) for array in zeros)
            is_runnable = are_floats and not self._rules.as_given
            made: dict[int, Any] = {}
            call = call._replace(inputs=[python_reference.random_like(array, made) for array in zeros])
        arguments = jax_arrays.for_sandbox(call)
        inputs = arguments.positional[: len(call.inputs)]
        arrays = [phantom and phantom.array._replace(address=phantoms.new_address()) for phantom in inputs]
        tuned_call = family.call_of(call.scope(), [*arrays, *(None for _ in self._spec.outputs)], arguments)
        tuned_call.has_data, tuned_call.is_runnable = not call.is_traced, is_runnable
        return tuned_call


def _expanded(tune: object) -> list[Any]:
    """Return the candidates of `tune=`. A dict of lists stands for every combination, also for `defines`."""
    if not isinstance(tune, Mapping):
        return _as_list(tune, f"tune= needs {_EXAMPLES}")
    lists = [
        _expanded(values) if name == _DEFINES else _as_list(values, f"tune[{name!r}] needs a list")
        for name, values in tune.items()
    ]
    combinations = itertools.product(*lists) if lists else ()
    return _as_list((dict(zip(tune, values, strict=True)) for values in combinations), "")


def _as_list(given: object, need: str) -> list[Any]:
    if isinstance(given, str | Mapping | set) or not isinstance(given, Iterable):
        raise ArgumentError(f"{need}, but got {given!r}.")
    items = list(itertools.islice(given, _MAX_CANDIDATES + 1))
    if not 1 <= len(items) <= _MAX_CANDIDATES:
        raise ArgumentError(f"tune= needs 1 to {_MAX_CANDIDATES:,} candidates, but has {'more' if items else 'none'}.")
    return items


def _candidate(values: object, by_name: dict[str, Candidate], declared: Spec) -> Candidate:
    """Return the candidate with these values, which is added to `by_name` if it is new."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ArgumentError(f"tune= needs {_EXAMPLES}, but one candidate is {values!r}.")
    for node in (node for expression in declared.key or () for node in expression.node.walk()):
        if node.operation == "name" and node.name in values:
            raise ArgumentError(f"key= cannot use {node.name}, which is being tuned. Give sizes of the call.")
    text = _text_of(values)
    candidate = by_name.setdefault(text, Candidate(text, text, dict(values)))
    try:
        is_same = candidate.values == dict(values)
    except (ValueError, RuntimeError):  # NumPy and torch give no single answer for two arrays.
        is_same = False
    if not is_same:
        raise ArgumentError(f"tune= has two different candidates that both read {text}. Tune an index instead.")
    return candidate


def _text_of(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value_text(values[name])}" for name in sorted(values)) or "as it is"
