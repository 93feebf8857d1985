"""Makes a torch operator of an Op. The schema and the fake kernel come from its declaration."""

from __future__ import annotations

import re
import sys
from typing import Any

from kilnjit import _core
from kilnjit._api import deduction
from kilnjit._api.program import Program
from kilnjit._api.prototypes import CppText
from kilnjit._cpp import templates
from kilnjit._op import call_arguments
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.expressions import Expression
from kilnjit._op.family import BaseFamily
from kilnjit._op.op import Op, dtypes_of
from kilnjit._op.roles import Roles
from kilnjit._op.spec import RETURN, python_name, value_text
from kilnjit.errors import ArgumentError
from kilnjit.torch import _compile_cache, _schemas
from kilnjit.torch._schemas import Argument

_STATUS_TYPES = ("cudaError_t", "CUresult")


class DeclaredOperator:
    def __init__(self, op: Op) -> None:
        self.op = op
        with op._callee.labelling_errors():
            all_roles = _roles_with_evident_types(op)
            schemas = {(_arguments(roles), _result_kind(roles)) for roles in all_roles}
            if len(schemas) > 1:
                raise ArgumentError("has overloads that would need different schemas. Declare an op for one of them.")
            self.arguments, result_kind = schemas.pop()
            self.mutated = [argument.name for argument in self.arguments if argument.is_written]
            self._output_count = len(op._spec.outputs)
            returns_unasked = op._spec.result is None and not self._output_count
            self._returns_number = op._spec.result == RETURN or (returns_unasked and result_kind == "number")
            if not (self.mutated or self._output_count or self._returns_number):
                raise ArgumentError("writes no array and returns no number, so torch.compile would drop its call.")
        self._has_marker = _schemas.has_marker(self.arguments)
        returns_status = returns_unasked and result_kind == "status"
        self.is_the_op_itself = not (self._returns_number or returns_status or self._has_marker)
        self._facts = [_facts(roles, op._callee.callable._program, self._returns_number) for roles in all_roles]

    def schema(self) -> str:
        return _schemas.text(self.arguments, self._output_count + self._returns_number)

    def fingerprint(self) -> object:
        return [self.schema(), self._facts]

    def run(self, *arguments: object) -> Any:
        result = self.op._call_below_autograd(*(_schemas.without_markers(arguments) if self._has_marker else arguments))
        if not self._returns_number:
            return result if self._output_count else None
        if not self._output_count:
            return self._as_tensor(result, *self._bind(arguments))
        *outputs, number = result
        return *outputs, self._as_tensor(number, *self._bind(arguments))

    run_directly = run

    def describe(self, *arguments: Any) -> Any:
        """Return the operator's results for fake tensors, whose sizes may be symbolic.

        The conditions of `where` are left to the real call. Checking them here would only narrow what torch compiles.
        """
        family, scope = self._bind(arguments)
        torch = sys.modules["torch"]
        operands = scope.operands[len(scope.operands) - self._output_count :]
        outputs = [
            torch.empty(operand.shape, dtype=getattr(torch, dtype), device=arguments[0].device)
            for operand, dtype in zip(operands, family.output_dtypes(scope), strict=True)
        ]
        if self._returns_number:
            outputs.append(self._as_tensor(0, family, scope))
        return outputs[0] if len(outputs) == 1 else tuple(outputs) or None

    def _bind(self, arguments: tuple[Any, ...]) -> tuple[BaseFamily, Scope]:
        input_count = len(self.op._spec.inputs)
        inputs = arguments[:input_count]
        device = inputs[0].device
        dtypes, index = dtypes_of(inputs), -1 if device.index is None else device.index
        family = self.op._family(dtypes, index)
        if family.rules.uses_sms and device.type == "cuda":
            family = self.op._family(dtypes, index, _core.green_sms(index))
        integers = call_arguments.integers(family, call_arguments.match(family, arguments[input_count:], {}))
        operands = [
            None if tensor is None else Operand(tuple(tensor.shape), tuple(tensor.stride())) for tensor in inputs
        ]
        return family, family.bind_shapes([*operands, *[None] * self._output_count], integers)

    def _as_tensor(self, number: object, family: BaseFamily, scope: Scope) -> Any:
        torch = sys.modules["torch"]
        result = family.variant_in(scope).signature.result
        if result.kind not in (*deduction.NUMBER_KINDS, "status"):
            raise self.op._callee.error(f"returns {result.text}, which an operator cannot.")
        return torch.full((), number, dtype=getattr(torch, result.dtype), device="cpu")


def _roles_with_evident_types(op: Op) -> list[Roles]:
    """Return the roles for each overload. A plain function is compiled if its source does not say what it writes."""
    all_roles = op._fitting(op._scanned or op._candidates(-1))
    if all(map(_has_evident_types, all_roles)):
        return all_roles
    callable = op._callee.callable
    if any(roles.prototype.is_template for roles in all_roles) and not op._callee.given_arguments:
        return all_roles
    _, entry = callable._program.resolve(op._callee.name, callable._on_device)
    compiled = deduction.compiled_prototype(callable._program, entry)
    return op._fitting([compiled._replace(template_parameters=all_roles[0].prototype.template_parameters)])


def _has_evident_types(roles: Roles) -> bool:
    inputs = [roles.position_of(array.name) for array in roles.spec.inputs if not array.is_const]
    positions = [position for position in (*inputs, *roles.passed) if position is not None]
    return all(_schema_type(roles, position) for position in positions)


def _result_kind(roles: Roles) -> str:
    last_word = re.findall(r"\w+|\*", roles.prototype.result)[-1]
    if re.search(r"\bvoid\b(?!\s*\*)[^>]*$", roles.prototype.result):
        return "none"
    return "status" if last_word in _STATUS_TYPES else "number"


def _arguments(roles: Roles) -> tuple[Argument, ...]:
    arguments = []
    for array in roles.spec.inputs:
        position = roles.position_of(array.name)
        is_written = array.is_mutable or (position is not None and not array.is_const and _is_written(roles, position))
        arguments.append(Argument(python_name(array.name), "Tensor?" if array.is_optional else "Tensor", is_written))
    for position in roles.passed:
        name = python_name(roles.parameter_names[position] or f"arg{position}")
        cpp_type = roles.prototype.parameters[position].type
        type = _schema_type(roles, position) or "Scalar"
        is_written = type == "Tensor?" and _is_written(roles, position)
        depends_on_template = not templates.names_in(cpp_type).isdisjoint(roles.template_parameters)
        enum = "" if depends_on_template else _schemas.possible_enum(type, cpp_type)
        argument = Argument(name, type, is_written, enum=enum)
        arguments.append(_schemas.with_default(argument, cpp_type, roles.prototype.defaults.get(position)))
    return _schemas.with_trailing_defaults(arguments)


def _is_written(roles: Roles, position: int) -> bool:
    parameter = roles.prototype.parameters[position]
    array = templates.array_type(parameter.type)
    if array:
        return not array.is_const
    if roles.prototype.kinds:
        return not parameter.type.startswith("const ")
    raise ArgumentError(
        f"torch must know whether {parameter.name} is written, which its type {parameter.type} does not show. "
        "Declare it as a pointer or a kilnjit::Tensor, with const if it is only read."
    )


def _schema_type(roles: Roles, position: int) -> str | None:
    """Return a parameter's type in the schema, or None for what may be a number of any type."""
    type = roles.prototype.parameters[position].type
    kind = roles.prototype.kinds[position] if roles.prototype.kinds else ""
    is_text = re.fullmatch(r"const char\*|(const )?std::string(_view)?&?", type)
    if is_text and position in roles.passed and not roles.spec.launch:
        return "str?" if type.endswith("*") else "str"
    if templates.array_type(type) or kind in deduction.ARRAY_KINDS:
        return "Tensor?"
    if templates.is_integer_type(type) or kind == "integer":
        return _schemas.integer_type(type)
    if templates.is_real_type(type) or kind == "real":
        return "float"
    if kind and kind not in deduction.NUMBER_KINDS:
        name = roles.parameter_names[position]
        raise ArgumentError(f"an operator of torch cannot take {type}. Give {name!r} in values=.")
    return None


def _facts(roles: Roles, program: Program, returns_number: bool) -> object:
    """Return what decides the outputs' dtypes and shapes. An edit to the function's body need not change it."""
    spec, prototype = roles.spec, roles.prototype
    nodes = list(roles.nodes_behind(size for array in spec.arrays for size in array.dimensions))
    type_parameters = [name for name, item in roles.template_parameters.items() if item.is_type]
    used = {*(node.name for node in nodes), *(array.name for array in spec.outputs), *type_parameters}
    values = {name: value for name, value in roles.values.items() if name in used}
    facts: list[object] = [
        [(array.name, array.has_batch, [size.text for size in array.dimensions]) for array in spec.arrays],
        {name: value.text if isinstance(value, Expression) else value_text(value) for name, value in values.items()},
        [(item.array, value_text(item.constants)) for item in spec.maps.values()],
        [prototype.types, prototype.template_parameters, list(prototype.defaults.items()), program.options.dtypes],
    ]
    uses_cpp = any(isinstance(value, CppText) for value in values.values())
    uses_constant = any(node.operation == "constant" for node in nodes)
    has_evident_dtypes = all(_has_evident_dtype(roles, program, output.name) for output in spec.outputs)
    if returns_number or uses_cpp or uses_constant or not has_evident_dtypes or not prototype.is_certain:
        facts.append(_compile_cache.source_digest(program))
    return facts


def _has_evident_dtype(roles: Roles, program: Program, output: str) -> bool:
    """Say whether the declaration, a built-in type or an input gives an output's dtype, so that no header can."""
    position = roles.position_of(output)
    if output in roles.values or position is None:
        return True
    type = roles.prototype.parameters[position].type
    array = templates.array_type(type)
    if array and array.element in roles.template_parameters:
        return roles.template_parameters[array.element].default is None
    return deduction.element_dtype(program, type, {}) is not None
