"""Works out the template arguments with which a `kilnjit.op` instantiates its C++ function."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from kilnjit._api import deduction
from kilnjit._api.program import Program
from kilnjit._api.prototypes import CppText
from kilnjit._cpp import templates
from kilnjit._cpp.templates import TemplateParameter
from kilnjit._model import template_args
from kilnjit._model.dtypes import dtype_name
from kilnjit._op.evaluation import Scope
from kilnjit._op.expressions import Expression
from kilnjit._op.resolver import Resolver
from kilnjit._op.roles import Roles, usable_default
from kilnjit._op.rules import ABSENT
from kilnjit.errors import ArgumentError


class Instantiation:
    """`arguments` holds the template arguments that the dtypes and device fix. `key` holds those that vary by call."""

    def __init__(self, program: Program, roles: Roles, input_dtypes: Mapping[str, str], device: int) -> None:
        self._program = program
        self._roles = roles
        self.arguments: dict[str, str] = {}  # By template parameter name, as C++ text.
        self.key: dict[str, Expression] = {}
        arrays = roles.spec.arrays_and_scratch
        declared = {array.name: dtype for array in arrays if (dtype := dtype_name(roles.values.get(array.name)))}
        present = {name: dtype for name, dtype in input_dtypes.items() if dtype != ABSENT}
        for name, dtype in present.items():
            if declared.get(name, dtype) != dtype:
                raise ArgumentError(f"argument {name!r} needs {declared[name]} elements, but got {dtype} elements.")
        self._add_types({**present, **declared})
        # The dtypes of the inputs, and of every output whose dtype is known without compiling.
        self.dtypes = {**self._evident_dtypes(), **input_dtypes}
        self.resolver = Resolver(program, roles, device, self.dtypes, self.arguments)
        for name, parameter in roles.template_parameters.items():
            if not parameter.is_type:
                self._add_value(name, parameter)

    def arguments_for(self, key: Sequence[int]) -> dict[str, str]:
        parameters = self._roles.template_parameters
        from_key = {name: _spell_integer(parameters[name], value) for name, value in zip(self.key, key, strict=True)}
        return {**self.arguments, **from_key}

    def in_order(self, arguments: Mapping[str, str]) -> list[str]:
        """Return the template arguments in the template's own order. Omit trailing ones that use their defaults."""
        parameters = list(self._roles.prototype.template_parameters)
        if self._roles.prototype.is_template and not parameters:
            raise ArgumentError(
                "its template parameters cannot be read from the source. Give the template arguments, as in f[...]."
            )
        while parameters and parameters[-1].name not in arguments and parameters[-1].default is not None:
            parameters.pop()
        for parameter in parameters:
            if parameter.name not in arguments:
                name = parameter.name or f"of the type {parameter.kind}"
                source = "no input's dtype" if parameter.is_type else "no dimension"
                raise ArgumentError(f"{source} decides the template argument {name}. Give it in values=.")
        return [arguments[parameter.name or ""] for parameter in parameters]

    def _add_types(self, dtypes: Mapping[str, str]) -> None:
        roles = self._roles
        type_names = self._program.backend.dtype_names
        positions = {roles.position_of(name): dtype for name, dtype in dtypes.items()}
        by_position = {position: dtype for position, dtype in positions.items() if position is not None}
        deduction.check_dtypes(self._program, roles.prototype, by_position)
        deduced = deduction.deduce(roles.prototype, by_position, roles.values)
        for name, parameter in roles.template_parameters.items():
            if not parameter.is_type:
                continue
            value = roles.values.get(name, deduced.get(name))
            if isinstance(value, CppText):
                self.arguments[name] = template_args.tidy(templates.substitute(value, self.arguments))
            elif dtype := dtype_name(value):
                self.arguments[name] = template_args.spell_dtype(dtype, type_names)
            elif value is not None:
                raise ArgumentError(f"values[{name!r}] needs a dtype or a C++ type's name, but got {value!r}.")
            elif default := usable_default(parameter, self.arguments):
                self.arguments[name] = self.arguments.get(default, default)

    def _evident_dtypes(self) -> dict[str, str]:
        dtypes = {}
        for array in self._roles.spec.arrays_and_scratch:
            position = self._roles.position_of(array.name)
            dtype = dtype_name(self._roles.values.get(array.name))
            if not dtype and position is not None and array.name not in dict(self._program.options.dtypes):
                type = self._roles.prototype.parameters[position].type
                dtype = deduction.element_dtype(self._program, type, self.arguments)
            if dtype:
                dtypes[array.name] = dtype
        return dtypes

    def _add_value(self, name: str, parameter: TemplateParameter) -> None:
        value = self._roles.values.get(name)
        if isinstance(value, Expression) or name in self._roles.bound_names:
            expression = self.resolver.resolve_name(name, "the template argument")
            if expression.depends_on_call:
                self.key[name] = expression
            else:
                self.arguments[name] = _spell_integer(parameter, Scope([]).evaluate(expression))
        elif name in self._roles.values:
            try:
                self.arguments[name] = template_args.spell_argument(value, self._program.backend.dtype_names)
            except ArgumentError as error:
                raise ArgumentError(f"for {name}, {error}") from None


def _spell_integer(parameter: TemplateParameter, value: int) -> str:
    is_truth_value = parameter.kind == "bool" and value in (0, 1)
    return template_args.spell_argument(bool(value) if is_truth_value else value, {})
