"""Turns an operator's `tune=` into candidates. This is the tuner's front end for operators."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._op.family import BaseFamily, Callee, Family
from kilnjit._op.op import BaseOp
from kilnjit._op.spec import Spec, value_text
from kilnjit._sandbox.replay.replay import check_numbers
from kilnjit._system.hashing import digest_of
from kilnjit._tune.call import DEFAULT_TIMEOUT_SECONDS, Candidate, TuningRules, parse_as_given
from kilnjit._tune.store import ChoiceStore, options_outside_recipe, recipe_of
from kilnjit._tune.trials import Tuning
from kilnjit._tune.tuned_family import Tunable, TunedFamily
from kilnjit.errors import ArgumentError, CompileError, Error

_MAX_CANDIDATES = 2000
_EXAMPLES = "a dict of lists, such as {'BLOCK': [128, 256]}, or a list of dicts"
_DEFINES = "defines"
_TIMEOUT_IN_KEYS = 30.0  # Stands in for a missing timeout in cache keys. Changing it would orphan stored choices.


class OpCandidates:
    """The candidates of a tuned operator. Each candidate is held as an untuned operator with its own values."""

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
        self._listed = list(dict.fromkeys(_candidate(values, by_name, declared) for values in _expanded(tune)))
        if isinstance(reference, Mapping):
            reference = _candidate(reference, by_name, declared)
        kept = parse_as_given(as_given, [array.name for array in declared.inputs])
        self._rules = TuningRules(reference, kept, rtol, atol, timeout or DEFAULT_TIMEOUT_SECONDS)
        self._untuned = (callee, declared, timeout or _TIMEOUT_IN_KEYS)

        self._operators: dict[Candidate, BaseOp] = {}
        scanned: dict[object, Any] = {}
        for candidate in sorted(by_name.values(), key=lambda item: item is not reference):
            values = dict(candidate.values)
            function = callee.callable
            if isinstance(values.get(_DEFINES), Mapping):
                function = function.with_options(defines=values.pop(_DEFINES))
            spec = declared._replace(values={**declared.values, **values})
            self._operators[candidate] = BaseOp(callee._replace(callable=function), spec, scanned.get(function))
            scanned[function] = self._operators[candidate]._scanned
        self.first = next(iter(self._operators.values()))

    def variants(self, choices: Mapping[str, Iterable[object]]) -> list[Function | Kernel]:
        lists = {name: list(items) if isinstance(items, Iterator) else items for name, items in choices.items()}
        found = {(item._program, item._name): item for op in self._operators.values() for item in op.variants(**lists)}
        store = self._new_store()
        for choice in store.read_all(self._key_prefix(None)):
            store.note_use(choice)
        return list(found.values())

    def tunings(self, families: Iterable[BaseFamily]) -> list[Tuning]:
        tuned = [family for family in families if isinstance(family, TunedFamily)]
        return [tuning for family in tuned for tuning in family.tunings.values()]

    def _new_store(self) -> ChoiceStore:
        return ChoiceStore(operator._callee.program for operator in self._operators.values())

    def _key_prefix(self, device: int | None) -> str:
        """Digest the code and the op's definition, for cache keys. Omit `where=`, which only rules out candidates."""
        callee, declared, timeout = self._untuned
        shapes = [(array.name, array.has_batch, array.is_const) for array in declared.arrays_and_scratch]
        texts = [item.text for item in declared._replace(conditions=()).expressions()]
        maps = {name: (item.array, *item.numbers, value_text(item.constants)) for name, item in declared.maps.items()}
        declaration = [shapes, texts, list(declared.launch), maps, _text_of(declared.values), declared.zeroed]
        # Add each item below only if the operator uses that feature, so that earlier releases' cache keys stay valid.
        declaration += [f"mutable {array.name}" for array in declared.inputs if array.is_mutable]
        declaration += [] if declared.result is None else [f"result={declared.result}"]
        declaration += [f"as given {name}" for name in self._rules.as_given]
        if reference := self._rules.reference:
            declaration.append(reference.name if isinstance(reference, Candidate) else "a function")
        function = type(callee.callable)(callee.program, callee.name)
        recipe = recipe_of(function, device)._replace(target=())
        code = [callee.name, recipe.portable_facts(), options_outside_recipe(function._program)]
        return digest_of([code, declaration, declared.key is None, self._rules.rtol, self._rules.atol, timeout])

    def bind_each(self, bind: Callable[[BaseOp], _core.Step]) -> dict[str, _core.Step | None]:
        """Map each candidate's label to its bound call (None if compiling fails). Omit any that rejects the call."""
        steps: dict[str, _core.Step | None] = {}
        errors = []
        for candidate, operator in self._operators.items():
            try:
                steps[candidate.label] = bind(operator)
            except (ArgumentError, CompileError) as error:  # Tuning would drop this candidate too.
                errors.append(error)
                if isinstance(error, CompileError):
                    steps[candidate.label] = None
        if len(errors) == len(self._operators):
            raise errors[0]
        return steps

    def make_family(self, dtypes: tuple[str, ...], device: int, green_sms: int) -> TunedFamily:
        families = {}
        refusals: dict[Candidate, Error] = {}
        for candidate, operator in self._operators.items():
            try:
                family = operator._family(dtypes, device, green_sms)
            except ArgumentError as error:
                refusals[candidate] = error
            else:
                assert isinstance(family, Family)
                families[candidate] = family
        if not families:
            raise next(iter(refusals.values()))
        tunable = Tunable(self._listed, self._operators, self._rules, self._new_store(), self._key_prefix)
        with self.first._callee.labelling_errors():
            return TunedFamily(tunable, families, refusals, dtypes)


def _expanded(tune: object) -> list[Any]:
    """List the candidates of `tune=`. A dict of lists, even one nested in `defines`, expands to all combinations."""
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
    """Return the candidate with these values. A new candidate is also added to `by_name`."""
    if not isinstance(values, Mapping) or not all(isinstance(name, str) for name in values):
        raise ArgumentError(f"tune= needs {_EXAMPLES}, but one candidate is {values!r}.")
    for node in (node for expression in declared.key or () for node in expression.node.walk()):
        if node.operation == "name" and node.name in values:
            raise ArgumentError(f"key= cannot use {node.name}, which is being tuned. Use the arguments' sizes.")
    text = _text_of(values)
    candidate = by_name.setdefault(text, Candidate(text, text, dict(values)))
    try:
        is_same = candidate.values == dict(values)
    except (ValueError, RuntimeError):  # == on two arrays has no single truth value.
        is_same = False
    if not is_same:
        raise ArgumentError(f"tune= has two different candidates that both print as {text}. Tune an index instead.")
    return candidate


def _text_of(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value_text(values[name])}" for name in sorted(values)) or "as it is"
