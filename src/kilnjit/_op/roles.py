"""Matches `kilnjit.op`'s arguments to one C++ prototype, and classifies each name: array, dimension, value, etc."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from kilnjit._api import prototypes
from kilnjit._api.prototypes import CppText, Prototype
from kilnjit._cpp import templates, tokens
from kilnjit._cpp.templates import TemplateParameter
from kilnjit._model.dtypes import dtype_name
from kilnjit._model.signature import is_stream
from kilnjit._op import expressions
from kilnjit._op.expressions import Expression, Node
from kilnjit._op.rules import MAX_RANK, MAX_VALUES
from kilnjit._op.spec import Spec, as_expression, python_name
from kilnjit.errors import ArgumentError, suggestion

SMS = "sms"
_QUALIFIED_NAME = r"(::)?[^\W\d]\w*(::\w+)*"
_BUILT_IN_TYPE = r"(bool|char|short|int|long|signed|unsigned|float|double|u?int\d+_t|\s)+"


class Roles:
    """What each name given to `kilnjit.op` refers to in one prototype, for any dtypes. The constructor checks them."""

    def __init__(self, spec: Spec, prototype: Prototype, given_arguments: str, green_sms: int = 0) -> None:
        """`given_arguments` is text such as "<float, 4>" if the user has already supplied the template arguments.

        `green_sms` is the multiprocessor count of the CUDA green context (part of a GPU) in use, or 0 if there is none.
        """
        self.spec = spec
        self.green_sms = green_sms
        self.prototype = prototype
        self.parameter_names = [parameter.name for parameter in prototype.parameters]
        self.template_parameters = {item.name: item for item in prototype.template_parameters if item.name}
        given_texts = tokens.split(given_arguments[1:-1])
        pairs = zip(prototype.template_parameters, given_texts, strict=False)
        self.given = {item.name: text for item, text in pairs if item.name}
        self._check_arrays()

        fixed_names = {*spec.values, *self.given}
        required = [array for array in spec.inputs if not array.is_optional]
        lone_names = [size.node.name for array in required for size in array.dimensions if _is_name(size.node)]
        self.bound_names = [name for name in dict.fromkeys(lone_names) if name not in fixed_names]
        # Each entry of `values` is an Expression, a CppText (C++ for a template argument), or any other constant.
        self.values: dict[str, object] = {}
        self._add_values()

        # Positions of the C++ parameters that the caller passes explicitly, after the input arrays.
        self.passed = [position for position in range(len(prototype.parameters)) if self._is_passed(position)]
        used = self._check_expressions()
        self.integer_names = [name for name in self.passed_names() if name is not None and name in used]
        self.slots = [*self.bound_names, *self.integer_names]
        nodes = self.nodes_behind(self.all_expressions())
        asked = {spec.position_of(node.name) for node in nodes if node.operation == "alignment"}
        self.aligned_arrays = tuple(array.name for position, array in enumerate(spec.arrays) if position in asked)
        self.uses_sms = SMS in used and SMS not in (*self.slots, *self.values)
        self._check_values_are_used(used)
        if max(len(self.slots), len(self.parameter_names) + len(spec.launch), len(self.values)) > MAX_VALUES:
            raise ArgumentError(f"it may have at most {MAX_VALUES} parameters, names and values.")

    def passed_names(self) -> list[str | None]:
        return [self.parameter_names[position] for position in self.passed]

    def position_of(self, name: str) -> int | None:
        return self.parameter_names.index(name) if name in self.parameter_names else None

    def is_stream(self, position: int) -> bool:
        parameter = self.prototype.parameters[position]
        kind = self.prototype.kinds[position] if self.prototype.kinds else ""
        return is_stream(parameter.type, parameter.name, kind)

    def all_expressions(self) -> list[Expression]:
        return [*self.spec.expressions(), *(value for value in self.values.values() if isinstance(value, Expression))]

    def nodes_behind(self, expressions: Iterable[Expression]) -> Iterator[Node]:
        """Yield the nodes of these expressions, following each name into its definition in `values=`."""
        pending = list(expressions)
        seen = set()
        while pending:
            for node in pending.pop().node.walk():
                yield node
                value = self.values.get(node.name) if _is_name(node) else None
                if isinstance(value, Expression) and node.name not in seen:
                    seen.add(node.name)
                    pending.append(value)

    def stride_axes(self, array: str, expressions: Iterable[Expression]) -> tuple[int, ...]:
        """Return every axis for which the expressions contain `stride(array, axis)`."""
        position = self.spec.position_of(array)
        strides = [node for node in self.nodes_behind(expressions) if node.operation == "stride"]
        return tuple(sorted({node.number for node in strides if self.spec.position_of(node.name) == position}))

    def named_axes(self, array: str) -> tuple[int, ...]:
        """Return the axes whose strides are passed to the function. Strides used only in a condition do not count."""
        arguments = [self.values.get(name or "") for name in (*self.parameter_names, *self.template_parameters)]
        passed_on = [value for value in arguments if isinstance(value, Expression)]
        return self.stride_axes(array, [*passed_on, *self.spec.map_expressions()])

    def copies_strided(self, array: str) -> bool:
        """Say whether, judging by the prototype, a strided `array` is passed to the function as a contiguous copy."""
        position = self.position_of(array)
        is_pointer = position is not None and self.prototype.parameters[position].type.endswith("*")
        return is_pointer and not self.named_axes(array)

    def _is_array(self, name: str) -> bool:
        return self.spec.position_of(name) is not None or self.spec.scratch_position_of(name) is not None

    def _is_passed(self, position: int) -> bool:
        name = self.parameter_names[position]
        array_names = [array.name for array in self.spec.arrays_and_scratch]
        declared = (*array_names, *self.spec.maps, *self.bound_names, *self.values)
        return name not in declared and not self.is_stream(position)

    def _check_arrays(self) -> None:
        mapped = {item.array for item in self.spec.maps.values()}
        for array in self.spec.arrays_and_scratch:
            if array.name not in self.parameter_names and array.name not in mapped:
                place = "scratch= names" if array in self.spec.scratch else "its shapes name"
                raise self._no_parameter(place, array.name, self.parameter_names)
        for name in self.spec.maps:
            if name not in self.parameter_names:
                raise self._no_parameter("tensor_maps= names", name, self.parameter_names)
        for output in self.spec.outputs:
            position = self.position_of(output.name)
            array_type = None if position is None else templates.array_type(self.prototype.parameters[position].type)
            if array_type and array_type.is_const:
                raise ArgumentError(f"its shapes have {output.name} as an output, but that parameter is const.")

    def _no_parameter(self, place: str, name: str, known: Iterable[str | None]) -> ArgumentError:
        advice = suggestion(name, known)
        if not advice and None in self.parameter_names:
            advice = " The C++ declaration must name each parameter, and must not come from a macro."
        parameters = ", ".join(f"{item.type} {item.name or ''}".strip() for item in self.prototype.parameters)
        return ArgumentError(
            f"{place} {name!r}, which is not a parameter of {self.prototype.name}({parameters}).{advice}"
        )

    def _add_values(self) -> None:
        for name, text in self.given.items():
            if name in self.spec.values:
                raise ArgumentError(f"values= has {name!r}, but that template argument is already given as {text}.")
            self.values[name] = _from_cpp(self.template_parameters[name], text)
        for name, value in self.spec.values.items():
            is_array = self._is_array(name)
            if is_array and not dtype_name(value):
                raise ArgumentError(f"{name} is an array, so values= can only give its dtype, but has {value!r}.")
            if name in self.spec.maps:
                raise ArgumentError(f"{name!r} is in both values= and tensor_maps=.")
            self.values[name] = value if is_array else self._read_value(name, value)
        # Use only literal defaults. Other defaults may use names from their C++ scope, so leave them to the compiler.
        for name, parameter in self.template_parameters.items():
            is_open = name not in self.values and name not in self.bound_names
            if is_open and parameter.default and not parameter.is_type:
                literal = as_expression(prototypes.python_value(parameter.default), f"the default of {name}")
                if literal:
                    self.values[name] = literal

    def _read_value(self, name: str, value: object) -> object:
        place = f"values[{name!r}]"
        template_parameter = self.template_parameters.get(name)
        if template_parameter and template_parameter.is_type:
            return CppText(value) if isinstance(value, str) and not dtype_name(value) else value
        if _holds_tensor_with_gradient(value):
            raise ArgumentError(f"{place} needs a gradient, which a constant cannot have. Make it an input.")
        if not isinstance(value, str):
            return as_expression(value, place) or value
        position = self.position_of(name)
        type = "int" if position is None else self.prototype.parameters[position].type
        type = template_parameter.kind if template_parameter else type
        if re.search(r"\bchar\s*\*|\bstring", type):
            return value
        is_number = templates.is_integer_type(type) or templates.is_real_type(type)
        may_be_enumerator = not is_number or (template_parameter is not None and "::" in value)
        if may_be_enumerator and re.fullmatch(_QUALIFIED_NAME, value) and value not in self._known_names():
            return CppText(value) if template_parameter else value
        return expressions.parse(value, place)

    def _known_names(self) -> list[str]:
        parameters = [name for name in self.parameter_names if name and not self._is_array(name)]
        return [*self.bound_names, *self.spec.values, *self.values, *parameters, SMS]

    def _check_expressions(self) -> set[str]:
        """Check every name in every expression, and return the set of names used."""
        used = set()
        for expression in self.all_expressions():
            for node in expression.node.walk():
                if node.operation != "constant" and self.spec.scratch_position_of(node.name) is not None:
                    raise expression.error(f"{node.name} is a scratch array. Use the sizes that it is declared with.")
                if _is_name(node):
                    self._check_name(node.name, expression)
                    used.add(node.name)
                elif node.operation in expressions.OF_ARRAY:
                    self._check_array_name(node, expression)
        return used

    def _check_name(self, name: str, expression: Expression) -> None:
        if self.spec.position_of(name) is not None:
            raise expression.error(f"{name} is an array. Use the name of one of its dimensions, or numel({name}).")
        if name in self.values and not isinstance(self.values[name], Expression | CppText):
            raise expression.error(f"{name} is {self.values[name]!r}, but expressions have only integers.")
        position = self.position_of(name)
        if position is not None and position in self.passed:
            type = self.prototype.parameters[position].type
            if templates.array_type(type) or templates.is_real_type(type):
                raise expression.error(f"{name} is a {type}, but expressions have only integers.")
        elif name not in (*self.bound_names, *self.values, SMS):
            advice = suggestion(name, self._known_names()) or " Make it a dimension of an input, or give it in values=."
            raise expression.error(f"nothing binds the name {name!r}.{advice}")

    def _check_array_name(self, node: Node, expression: Expression) -> None:
        position = self.spec.position_of(node.name)
        if position is None:
            names = [python_name(array.name) for array in self.spec.arrays]
            raise expression.error(f"its shapes have no array {node.name!r}.{suggestion(node.name, names)}")
        array = self.spec.arrays[position]
        has_fixed_rank = not (array.has_batch or array.has_any_shape)
        rank = len(array.dimensions) if has_fixed_rank else MAX_RANK
        if node.operation == "stride" and not -rank <= node.number < rank:
            raise expression.error(f"{node.name} has no axis {node.number}.")

    def _check_values_are_used(self, used: set[str]) -> None:
        known = [*self.parameter_names, *self.template_parameters]
        for name in self.spec.values:
            if name not in known and name not in used and not self._is_array(name):
                raise self._no_parameter("values= or tune= has", name, known)


def usable_default(parameter: TemplateParameter, earlier: Iterable[str]) -> str | None:
    """Return a type parameter's default if it is usable in any scope: a built-in type or an `earlier` parameter."""
    default = parameter.default
    return default if default and (default in earlier or re.fullmatch(_BUILT_IN_TYPE, default)) else None


def _holds_tensor_with_gradient(value: object) -> bool:
    if isinstance(value, dict | tuple | list):
        return any(map(_holds_tensor_with_gradient, value.values() if isinstance(value, dict) else value))
    return getattr(value, "requires_grad", False) is True


def _is_name(node: Node) -> bool:
    return node.operation == "name"


def _from_cpp(parameter: TemplateParameter, text: str) -> object:
    if parameter.is_type:
        return CppText(text)
    return as_expression(prototypes.python_value(text), f"the template argument {parameter.name}") or CppText(text)
