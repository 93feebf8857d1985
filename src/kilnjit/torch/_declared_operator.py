"""Wraps a `kilnjit.Op` as a torch operator. The Op's shapes and C++ signature give the schema and the fake kernel."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from kilnjit import _core
from kilnjit._api import deduction
from kilnjit._api.program import Program
from kilnjit._api.prototypes import CppText
from kilnjit._cpp import templates
from kilnjit._model.signature import Type
from kilnjit._op import call_arguments
from kilnjit._op.evaluation import Operand, Scope
from kilnjit._op.expressions import Expression
from kilnjit._op.family import BaseFamily
from kilnjit._op.op import BaseOp, dtypes_of
from kilnjit._op.roles import Roles
from kilnjit._op.spec import RETURN, python_name, value_text
from kilnjit.errors import ArgumentError
from kilnjit.torch import _compile_cache, _schemas
from kilnjit.torch._schemas import Schema, SchemaArgument

_STATUS_TYPES = ("cudaError_t", "CUresult")
_STRING_TYPE = r"(const )?std::string(_view)?&?"


class DeclaredOperator:
    def __init__(self, op: BaseOp) -> None:
        self._op = op
        self.program = op._callee.program
        with op._callee.labelling_errors():
            overloads = _overloads(op)
            alternatives = {(_schema(roles, _cpp_types(op, roles)), _returned(roles)) for roles in overloads}
            if len(alternatives) > 1:
                raise ArgumentError("has overloads that need different torch schemas. Make an op of just one overload.")
        self.schema, returned = alternatives.pop()
        self._output_count = len(op._spec.outputs)
        self._returns_number = returned == "number"
        self._has_cpp_default = _schemas.CPP_DEFAULT in self.schema.text
        # If no argument or result needs converting, torch can call kilnjit's C++ core with no Python in between.
        self.is_native = not (returned or self._has_cpp_default)
        self.run_directly = op._call_below_autograd if self.is_native else self.run
        self._output_facts = [_output_facts(roles, self.program) for roles in overloads]

    def output_facts(self) -> object:
        return self._output_facts

    def run(self, *arguments: object) -> Any:
        given = _schemas.defer_cpp_defaults(arguments) if self._has_cpp_default else arguments
        result = self._op._call_below_autograd(*given)
        if not self._returns_number:
            return result if self._output_count else None
        dtype = self._number_dtype(*self._bind(arguments))
        if not self._output_count:
            return _schemas.number_tensor(result, dtype)
        return *result[:-1], _schemas.number_tensor(result[-1], dtype)

    def run_fake(self, *arguments: Any) -> Any:
        """Return the operator's results for fake tensors, whose sizes may be symbolic.

        Only the real call checks the Op's `where=` conditions. Checking them here would restrict the sizes that a
        compiled graph accepts.
        """
        family, scope = self._bind(arguments)
        torch = sys.modules["torch"]
        operands = scope.operands[len(scope.operands) - self._output_count :]
        outputs = [
            torch.empty(operand.shape, dtype=getattr(torch, dtype), device=arguments[0].device)
            for operand, dtype in zip(operands, family.output_dtypes(scope), strict=True)
        ]
        if self._returns_number:
            outputs.append(_schemas.number_tensor(0, self._number_dtype(family, scope)))
        return _schemas.results(outputs)

    def _bind(self, arguments: tuple[Any, ...]) -> tuple[BaseFamily, Scope]:
        input_count = len(self._op._spec.inputs)
        inputs = arguments[:input_count]
        device = inputs[0].device
        dtypes, index = dtypes_of(inputs), -1 if device.index is None else device.index
        family = self._op._family(dtypes, index)
        if family.rules.uses_sms and device.type == "cuda":
            family = self._op._family(dtypes, index, _core.green_sms(index))
        integers = call_arguments.integers(family, call_arguments.match(family, arguments[input_count:], {}))
        operands = [
            None if tensor is None else Operand(tuple(tensor.shape), tuple(tensor.stride())) for tensor in inputs
        ]
        return family, family.bind_shapes([*operands, *[None] * self._output_count], integers)

    def _number_dtype(self, family: BaseFamily, scope: Scope) -> str:
        result = family.variant_in(scope).signature.result
        if result.kind not in (*deduction.NUMBER_KINDS, "status"):
            raise self._op._callee.error(f"returns {result.text}, which a torch operator cannot return.")
        return result.dtype


def _overloads(op: BaseOp) -> list[Roles]:
    """Match the Op to each C++ overload. If a typedef hides a parameter's type, compile the function to learn it."""
    overloads = op._fitting(op._scanned or op._candidates(-1))
    is_open_template = any(roles.prototype.is_template for roles in overloads) and not op._callee.given_arguments
    if is_open_template or not any(_has_unknown_type(op, roles) for roles in overloads):
        return overloads
    callable = op._callee.callable
    _, entry = callable._program.resolve(op._callee.name, callable._on_device)
    compiled = deduction.compiled_prototype(callable._program, entry)
    return op._fitting([compiled._replace(template_parameters=overloads[0].prototype.template_parameters)])


def _has_unknown_type(op: BaseOp, roles: Roles) -> bool:
    types = _cpp_types(op, roles)
    inputs = [roles.position_of(array.name) for array in roles.spec.inputs if not array.is_const]
    return any(types[position].kind == "unknown" for position in (*inputs, *roles.passed) if position is not None)


def _returned(roles: Roles) -> str:
    """Say what the Op returns besides its outputs: a "number", a "status", or "" for nothing."""
    if roles.spec.result == RETURN:
        return "number"
    is_void = re.search(r"\bvoid\b(?!\s*\*)[^>]*$", roles.prototype.result)
    if is_void or roles.spec.outputs or roles.spec.result is not None:
        return ""
    last_word = re.findall(r"\w+|\*", roles.prototype.result)[-1]
    return "status" if last_word in _STATUS_TYPES else "number"


def _schema(roles: Roles, types: Sequence[Type]) -> Schema:
    arguments = []
    for array in roles.spec.inputs:
        position = roles.position_of(array.name)
        is_written = array.is_mutable
        if position is not None and not (array.is_mutable or array.is_const):
            if types[position].kind == "unknown":
                raise ArgumentError(
                    f"torch must know whether {array.name} is written, which its type "
                    f"{roles.prototype.parameters[position].type} does not show. "
                    "Make the parameter a pointer or a kilnjit::Tensor, with const if the array is only read."
                )
            is_written = not types[position].const
        type = "Tensor?" if array.is_optional else "Tensor"
        arguments.append(SchemaArgument(python_name(array.name), type, is_written))
    for position in roles.passed:
        name = python_name(roles.parameter_names[position] or f"arg{position}")
        default = roles.prototype.defaults.get(position)
        arguments.append(_schemas.argument(name, types[position], default, bool(roles.spec.launch), "values="))
    return _schemas.build(arguments, len(roles.spec.outputs) + (_returned(roles) == "number"))


def _cpp_types(op: BaseOp, roles: Roles) -> Sequence[Type]:
    """Return the parameter types from the compiler if the function has been compiled, or else from a source scan."""
    prototype, callable = roles.prototype, op._callee.callable
    if not prototype.kinds:
        return [_scanned_type(parameter.type, roles) for parameter in prototype.parameters]
    name = deduction.variant_name(prototype, (), True) if prototype.is_one_of_several else op._callee.name
    signature = callable._program.resolve(name, callable._on_device)[1].signature
    assert signature is not None
    return signature.types


def _scanned_type(text: str, roles: Roles) -> Type:
    type = Type("unknown", text, dtype="", size=0, align=0)
    if array := templates.array_type(text):
        kind = "tensor" if text.endswith((">", ">&")) else "pointer"
        return type._replace(kind=kind, dtype=array.element, const=array.is_const)
    if re.fullmatch(_STRING_TYPE, text):
        return type._replace(kind="encoded", dtype="string")
    if templates.is_integer_type(text):
        return type._replace(kind="integer")
    if templates.is_real_type(text):
        return type._replace(kind="real")
    # Blank out a type that depends on a template parameter: its enumerators cannot be looked up outside the template.
    return type if templates.names_in(text).isdisjoint(roles.template_parameters) else type._replace(text="")


def _output_facts(roles: Roles, program: Program) -> object:
    """Return what determines the outputs' dtypes and shapes, for torch.compile's cache key."""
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
    has_fixed_dtypes = all(_has_fixed_dtype(roles, program, output.name) for output in spec.outputs)
    if _returned(roles) == "number" or uses_cpp or uses_constant or not (has_fixed_dtypes and prototype.is_certain):
        facts.append(_compile_cache.source_digest(program))  # Only in these cases can the source affect the outputs.
    return facts


def _has_fixed_dtype(roles: Roles, program: Program, output: str) -> bool:
    """Say whether an output's dtype comes from `values=`, an input or a built-in type, so no header can change it."""
    position = roles.position_of(output)
    if output in roles.values or position is None:
        return True
    type = roles.prototype.parameters[position].type
    array = templates.array_type(type)
    if array and array.element in roles.template_parameters:
        return roles.template_parameters[array.element].default is None
    return deduction.element_dtype(program, type, {}) is not None
