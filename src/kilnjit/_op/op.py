"""Defines `op` and the Op that it returns.

An Op's calls and bind() are implemented in the call core. It calls the methods here when it meets new dtypes, when it
refuses a call, and for JAX's arrays.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from kilnjit import _core
from kilnjit._api import deduction, prototypes
from kilnjit._api.callables import Function, Kernel, unpicklable
from kilnjit._api.prototypes import CppText, Prototype
from kilnjit._call.dtypes import dtype_name
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._op import call_arguments, jax_call, spec
from kilnjit._op.evaluation import Operand
from kilnjit._op.family import Callee, Family, instance
from kilnjit._op.instantiation import Instantiation
from kilnjit._op.roles import Roles
from kilnjit._op.rules import ABSENT
from kilnjit._op.spec import Spec
from kilnjit._system import log
from kilnjit.errors import ArgumentError, Error

Number = int | str
Extent = Number | Sequence[Number]


def op(
    entry: Function | Kernel,
    shapes: str,
    /,
    *,
    values: Mapping[str, object] | None = None,
    where: str | Sequence[str] | None = None,
    zeroed: str | Sequence[str] | None = None,
    tensor_maps: Mapping[str, Mapping[str, object]] | None = None,
    grid: Extent | None = None,
    block: Extent | None = None,
    smem: Number | None = None,
    cluster: Extent | None = None,
    cooperative: bool | str | None = None,
    pdl: bool | str | None = None,
) -> Op:
    """Make a function or a kernel an operator, which checks shapes, deduces types and makes its outputs.

    `shapes` is like "x[..., cols], w[cols] -> y[..., cols]", with the C++ names. Nothing is compiled until it is
    called. docs/operators.md describes the rest.
    """
    if not isinstance(entry, Function | Kernel):
        raise ArgumentError(f"op needs a kilnjit Function or Kernel, but got {entry!r}.")
    given = zip(LAUNCH_KEYWORDS, (grid, block, smem, cluster, cooperative, pdl), strict=True)
    launch = {keyword: value for keyword, value in given if value is not None}
    try:
        name = entry._name or entry._program.only_template()
        shown = " ".join(shapes.split()) if isinstance(shapes, str) else "..."
        callee = Callee(entry, name, f"{name}({shown})")
        with callee.labelling_errors():
            _check_launch(entry, launch)
            return Op(callee, spec.parse(shapes, values, where, zeroed, tensor_maps, launch))
    except Error as error:
        log.hide_frames(error)
        raise


def _check_launch(entry: Function | Kernel, launch: Mapping[str, object]) -> None:
    if isinstance(entry, Function) and launch:
        raise ArgumentError(
            f"takes no {next(iter(launch))}= as a host function. For a kernel, declare lib.kernel(name)."
        )
    if isinstance(entry, Kernel) and (missing := [name for name in ("grid", "block") if name not in launch]):
        raise ArgumentError(
            f'is a kernel, so it needs {missing[0]}=, as a number or an expression like "cdiv(n, 256)".'
        )


class Op(_core.Operator):
    """An operator. Call it with its inputs and then the remaining C++ parameters, and it returns its outputs."""

    def __init__(self, callee: Callee, declared: Spec) -> None:
        self._callee = callee
        self._spec = declared
        self._families: dict[tuple[tuple[str, ...], int], Family] = {}
        program = callee.callable._program
        self._scanned = prototypes.find(program.sources, program.options, callee.name)
        if self._scanned:
            self._fitting(self._scanned)
        self._declare([sys.intern(spec.python_name(array.name)) for array in declared.arrays], len(declared.inputs))

    def variants(self, **choices: Iterable[object]) -> list[Function | Kernel]:
        """Return the callables for every combination of these template arguments or dimensions, for `precompile`."""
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
                    variant = self._variant_without_call(roles, candidates)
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
    def __name__(self) -> str:  # JAX names a transformed function after this.
        return self._callee.name.partition("<")[0].partition("(")[0].rpartition("::")[2]

    def __reduce__(self) -> NoReturn:
        raise unpicklable(self)

    def __deepcopy__(self, memo: object) -> Op:
        return self

    def __repr__(self) -> str:
        return f"<kilnjit.Op {self._callee.label}>"

    def _candidates(self, device: int) -> list[Prototype]:
        """Return the prototypes that the entry point may have. The compiler is asked only if the scan is not enough."""
        if len(self._scanned) == 1:
            return self._scanned
        callable = self._callee.callable
        gpu = device if device >= 0 else None
        if self._callee.name.endswith((">", ")")) or self._callee.given_arguments:
            _, entry_point = callable._program.resolve(self._callee.name, callable._on_device, gpu)
            return [deduction.compiled_prototype(callable._program, entry_point)]
        return deduction.overloads(callable._program, self._callee.name, callable._on_device, gpu)

    def _fitting(self, candidates: Sequence[Prototype], declared: Spec | None = None) -> list[Roles]:
        """Return the roles for each prototype that has the declaration's names. If none has, raise an error."""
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

    def _variant_without_call(self, roles: Roles, candidates: Sequence[Prototype]) -> Function | Kernel:
        instantiation = Instantiation(self._callee.callable._program, roles, {}, -1)
        needed = [name for name, item in roles.template_parameters.items() if item.is_type and not item.default]
        needed = [*instantiation.key, *(name for name in needed if name not in instantiation.arguments)]
        if needed and not self._callee.given_arguments:
            raise ArgumentError(f"each call decides {needed[0]}, so variants() needs a list for it.")
        is_overloaded = deduction.is_overloaded(roles.prototype, candidates)
        return instance(self._callee, roles, is_overloaded, instantiation, instantiation.arguments)

    def _family(self, dtypes: tuple[str, ...], device: int) -> Family:
        if (dtypes, device) in self._families:
            return self._families[dtypes, device]
        by_name = dict(zip((array.name for array in self._spec.inputs), dtypes, strict=True))
        with self._callee.labelling_errors():
            for array in self._spec.inputs:
                if by_name[array.name] == ABSENT and not array.is_optional:
                    advice = "To allow that, write `?` after its shape."
                    raise ArgumentError(f"argument {array.name!r} needs an array, but got None. {advice}")
            candidates = self._candidates(device)

            def try_one(prototype: Prototype) -> Family:
                roles = Roles(self._spec, prototype, self._callee.given_arguments)
                return Family(self._callee, roles, deduction.is_overloaded(prototype, candidates), by_name, device)

            return self._families.setdefault((dtypes, device), deduction.pick(self._callee.name, candidates, try_one))

    def _is_traced(self, value: object) -> bool:
        return jax_call.is_traced(value)

    def _call_through_jax(self, /, *args: Any, **keywords: Any) -> Any:
        """The call core has checked that each input is given once."""
        names = [spec.python_name(array.name) for array in self._spec.inputs]
        given = [*args[: len(names)], *(keywords.pop(name) for name in names[len(args) :])]
        with self._callee.labelling_errors():
            inputs = list(map(jax_call.as_array, names, given))
            for output in self._spec.outputs:
                if keywords.pop(spec.python_name(output.name), None) is not None:
                    raise ArgumentError(f"cannot write to {output.name}=, since JAX makes every output itself.")
            device = jax_call.device_of(inputs[0], self._callee.callable._on_device)
            family = self._family(dtypes_of(inputs), device)
            passed = call_arguments.match(family, args[len(names) :], keywords)
            return jax_call.call(family, inputs, passed, call_arguments.integers(family, passed))

    def _refuse(self, reason: str, name: str | None) -> NoReturn:
        raise self._callee.error(call_arguments.about_argument(reason, name))

    def _refuse_array(self, reason: str, name: str, value: object, detail: Any) -> NoReturn:
        raise self._callee.error(call_arguments.about_array(reason, name, value, detail))

    def _refuse_call(self, family: Family, reason: str, detail: Any) -> NoReturn:
        raise self._callee.error(call_arguments.about_call(family, reason, detail))

    def _explain(self, family: Family, operands: Sequence[Any], integers: Sequence[int]) -> None:
        """Raise the error for a call whose sizes the call core has refused. Each operand is a shape and strides."""
        family.plan([operand and Operand(*operand) for operand in operands], integers, must_run=True)


def dtypes_of(inputs: Iterable[Any]) -> tuple[str, ...]:
    """Return what the call core would give to `Op._family` for these arrays of torch or JAX."""
    return tuple(ABSENT if array is None else dtype_name(array.dtype) or "other" for array in inputs)
