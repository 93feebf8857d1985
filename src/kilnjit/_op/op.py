"""Defines BaseOp, an operator: a C++ function plus declared array shapes. `kilnjit.Op` adds tuning, JAX and checks.

`__call__` and `bind` are implemented in kilnjit's C++ core. The core calls back into this class to get the rules (a
"family") for a new combination of dtypes and device, and to raise the error for an invalid call.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn, Self

from kilnjit import _core
from kilnjit._api import deduction, prototypes
from kilnjit._api.callables import Function, Kernel, unpicklable
from kilnjit._api.prototypes import CppText, Prototype
from kilnjit._devices.platform import Platform
from kilnjit._model.dtypes import dtype_name
from kilnjit._op import call_arguments, results, spec
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.family import BaseFamily, Callee, Family, instance
from kilnjit._op.instantiation import Instantiation
from kilnjit._op.roles import Roles
from kilnjit._op.rules import ABSENT
from kilnjit._op.spec import Spec
from kilnjit.errors import ArgumentError


class BaseOp(_core.Operator):
    def __init__(self, callee: Callee, declared: Spec, scanned: list[Prototype] | None = None) -> None:
        self._callee = callee
        self._spec = declared
        self._families: dict[tuple[tuple[str, ...], int, int], BaseFamily] = {}
        program = callee.program
        self._scanned = prototypes.find(program.sources, program.options, callee.name) if scanned is None else scanned
        if self._scanned:
            self._fitting(self._scanned)
        self._declare([sys.intern(spec.python_name(array.name)) for array in declared.arrays], len(declared.inputs))

    def variants(self, **choices: Iterable[object]) -> list[Function | Kernel]:
        found: dict[str | None, Function | Kernel] = {}
        with self._callee.labelling_errors():
            candidates = self._candidates(-1)
            known = [name for roles in self._fitting(candidates) for name in (*roles.template_parameters, *roles.slots)]
            for name, listed in choices.items():
                if name not in (*known, *self._spec.values):
                    raise ArgumentError(f"variants() takes no {name}=. It can take {', '.join(known) or 'nothing'}.")
                if isinstance(listed, str) or not isinstance(listed, Iterable):
                    raise ArgumentError(f"variants() needs a list for {name}, but got {listed!r}.")
            for combination in itertools.product(*choices.values()):
                values = {**self._spec.values, **dict(zip(choices, combination, strict=True))}
                for roles in self._fitting(candidates, self._spec._replace(values=values)):
                    if variant := self._variant_without_call(roles, candidates):
                        found.setdefault(variant._name, variant)
        return list(found.values())

    @property
    def __signature__(self) -> inspect.Signature:
        parameter = inspect.Parameter
        if len(self._scanned) != 1:
            return inspect.signature(lambda *args, **kwargs: None)
        (roles,) = self._fitting(self._scanned)
        parameters = [
            parameter(spec.python_name(item.name), parameter.POSITIONAL_OR_KEYWORD) for item in self._spec.inputs
        ]
        for position in roles.passed:
            declared = roles.prototype.parameters[position]
            text = roles.prototype.defaults.get(position)
            default = parameter.empty if text is None else prototypes.python_value(text)
            name = spec.python_name(declared.name or f"arg{position}")
            parameters.append(
                parameter(name, parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=CppText(declared.type))
            )
        for output in self._spec.outputs:
            parameters.append(parameter(spec.python_name(output.name), parameter.KEYWORD_ONLY, default=None))
        return inspect.Signature(parameters)

    @property
    def __name__(self) -> str:  # JAX uses this name for a transformed function.
        return self._callee.name.partition("<")[0].partition("(")[0].rpartition("::")[2]

    def __reduce__(self) -> NoReturn:
        raise unpicklable(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<kilnjit.Op {self._callee.label}>"

    def _candidates(self, device: int) -> list[Prototype]:
        """Return the function's possible prototypes. Ask the compiler unless the source text shows just one."""
        if len(self._scanned) == 1:
            return self._scanned
        callable = self._callee.callable
        gpu = device if device >= 0 else None
        if self._callee.name.endswith((">", ")")) or self._callee.given_arguments:
            _, entry_point = callable._program.resolve(self._callee.name, callable._on_device, gpu)
            return [deduction.compiled_prototype(callable._program, entry_point)]
        return deduction.overloads(callable._program, self._callee.name, callable._on_device, gpu)

    def _fitting(self, candidates: Sequence[Prototype], declared: Spec | None = None) -> list[Roles]:
        """Return a Roles for each prototype that fits `kilnjit.op`'s arguments. Raise ArgumentError if none does."""
        fitting = []
        errors = []
        for prototype in candidates:
            try:
                fitting.append(Roles(declared or self._spec, prototype, self._callee.given_arguments))
            except ArgumentError as error:
                errors.append(error)
        if not fitting:
            raise errors[0] if errors else ArgumentError("has no overload that can be called from Python.")
        return fitting

    def _variant_without_call(self, roles: Roles, candidates: Sequence[Prototype]) -> Function | Kernel | None:
        """Return the template instance that `values=` selects, or None if the values violate a `where=` condition."""
        instantiation = Instantiation(self._callee.program, roles, {}, -1)
        for condition in roles.spec.conditions:
            if not instantiation.resolver.needs_compiler(condition):
                resolved = instantiation.resolver.resolve(condition)
                if not resolved.depends_on_call and not Scope([]).evaluate(resolved):
                    return None
        needed = [name for name, item in roles.template_parameters.items() if item.is_type and not item.default]
        needed = [*instantiation.key, *(name for name in needed if name not in instantiation.arguments)]
        if needed and not self._callee.given_arguments:
            raise ArgumentError(f"each call decides {needed[0]}, so variants() needs a list for it.")
        is_overloaded = deduction.is_overloaded(roles.prototype, candidates)
        return instance(self._callee, roles, is_overloaded, instantiation, instantiation.arguments)

    @property
    def _platform(self) -> Platform:
        return self._callee.program.platform

    _following = staticmethod(results.following)

    def _family(self, dtypes: tuple[str, ...], device: int, green_sms: int = 0) -> BaseFamily:
        """`green_sms` is the multiprocessor count of a CUDA green context (part of a GPU), or 0 for the whole GPU."""
        key = (dtypes, device, green_sms)
        if key not in self._families:
            self._families.setdefault(key, self._make_family(*key))
        return self._families[key]

    def _make_family(self, dtypes: tuple[str, ...], device: int, green_sms: int) -> BaseFamily:
        by_name = dict(zip((array.name for array in self._spec.inputs), dtypes, strict=True))
        with self._callee.labelling_errors():
            for array in self._spec.inputs:
                if by_name[array.name] == ABSENT and not array.is_optional:
                    advice = "To allow that, write `?` after its shape."
                    raise ArgumentError(f"argument {array.name!r} needs an array, but got None. {advice}")
            candidates = self._candidates(device)

            def try_one(prototype: Prototype) -> Family:
                roles = Roles(self._spec, prototype, self._callee.given_arguments, green_sms)
                return Family(self._callee, roles, deduction.is_overloaded(prototype, candidates), by_name, device)

            return deduction.pick(self._callee.name, candidates, try_one)

    def _refuse(self, reason: str, name: str | None) -> NoReturn:
        raise self._callee.error(call_arguments.about_argument(reason, name))

    def _refuse_array(self, reason: str, name: str, value: object, detail: Any) -> NoReturn:
        raise self._callee.error(call_arguments.about_array(reason, name, value, detail))

    def _refuse_call(self, family: BaseFamily, reason: str, detail: Any) -> NoReturn:
        raise self._callee.error(call_arguments.about_call(family, reason, detail))

    def _explain(self, family: BaseFamily, operands: Sequence[Any], integers: Sequence[int]) -> None:
        """Repeat in Python a size check that failed in the C++ core, to raise an error with a full message."""
        planned = family.plan([operand and Operand(*operand) for operand in operands], integers, must_run=True)
        with self._callee.labelling_errors():
            for expression in family.rules.key:
                planned.scope.evaluate(expression)


def dtypes_of(inputs: Iterable[Any]) -> tuple[str, ...]:
    """Return the `dtypes` argument that the C++ core would pass to `BaseOp._family` for these torch or JAX arrays."""
    return tuple(ABSENT if array is None else dtype_name(array.dtype) or "other" for array in inputs)
