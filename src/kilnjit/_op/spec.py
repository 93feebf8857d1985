"""Parses the arguments of `kilnjit.op`. Nothing here depends on the C++ function."""

from __future__ import annotations

import keyword
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._cpp import tokens
from kilnjit._model.dtypes import dtype_name
from kilnjit._op import expressions
from kilnjit._op.expressions import INT64, Expression
from kilnjit._op.rules import MAX_ARRAYS, MAX_RANK
from kilnjit.errors import ArgumentError, suggestion

_EXAMPLE = '"x[rows, cols], w[cols] -> y[rows, cols]"'
_ARRAY = (
    r"(?:(?P<qualifier>const|mutable)\s+)?(?P<name>[^\W\d]\w*)\s*(?:\[(?P<dimensions>[^\[\]]*)\])?\s*(?P<optional>\?)?"
)
_MAP_EXPRESSIONS = ("box", "shape", "strides", "swizzle", "l2_promotion")
_MAP_CONSTANTS = ("oob_fill", "dtype")
_EXTENTS = ("grid", "block", "cluster")
RETURN = "return"
IGNORE = "ignore"

Numbers = Expression | list[Expression]


class ArraySpec(NamedTuple):
    name: str
    dimensions: tuple[Expression, ...]  # Excludes a leading `...`, which sets `has_batch`.
    has_batch: bool
    has_any_shape: bool  # Declared by name alone, without brackets.
    is_const: bool  # Declared `const`: the function only reads the array, whatever the C++ parameter type says.
    is_optional: bool
    is_mutable: bool  # Declared `mutable`: the function writes the array, for example through a tensor map.


class MapSpec(NamedTuple):
    array: str
    numbers: Mapping[str, Numbers]
    constants: Mapping[str, object]


class Spec(NamedTuple):
    inputs: tuple[ArraySpec, ...]
    outputs: tuple[ArraySpec, ...]
    values: Mapping[str, object]  # Not parsed yet: only the C++ parameter shows if a str is an Expression or C++ text.
    conditions: tuple[Expression, ...]
    zeroed: tuple[str, ...]
    maps: Mapping[str, MapSpec]
    launch: Mapping[str, Numbers]  # For a kernel, the grid comes first.
    key: tuple[Expression, ...] | None = None  # The operator is tuned again when these expressions change value.
    result: str | int | None = None  # RETURN, IGNORE, or the status that means success.
    scratch: tuple[ArraySpec, ...] = ()

    @property
    def arrays(self) -> tuple[ArraySpec, ...]:
        return (*self.inputs, *self.outputs)

    @property
    def arrays_and_scratch(self) -> tuple[ArraySpec, ...]:
        return (*self.arrays, *self.scratch)

    def scratch_position_of(self, name: str) -> int | None:
        return next((position for position, array in enumerate(self.scratch) if array.name == name), None)

    def position_of(self, array: str) -> int | None:
        """Return an array's position. An array named like a Python keyword, such as `in`, also matches `in_`."""
        spellings = [(item.name, python_name(item.name)) for item in self.arrays]
        return next((position for position, names in enumerate(spellings) if array in names), None)

    def expressions(self) -> Iterator[Expression]:
        """Yield every expression that is not in `values`."""
        for array in self.arrays_and_scratch:
            yield from array.dimensions
        yield from self.conditions
        yield from self.key or ()
        yield from _flattened(self.launch)
        yield from self.map_expressions()

    def map_expressions(self) -> Iterator[Expression]:
        for item in self.maps.values():
            yield from _flattened(item.numbers)


def _flattened(numbers: Mapping[str, Numbers]) -> Iterator[Expression]:
    for value in numbers.values():
        yield from value if isinstance(value, list) else [value]


def python_name(name: str) -> str:
    return f"{name}_" if keyword.iskeyword(name) else name


def value_text(value: object) -> str:
    """Return an entry of `values` as text that is the same in every process."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {value_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(value_text, value)) + ")"
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return str(value)
    if array := _core.describe(value):
        return f"{array['dtype']}{list(array['shape'])}" if array["shape"] else str(value)
    if hasattr(value, "__index__") and not isinstance(value, type):
        return str(operator.index(value))
    has_own_text = type(value).__repr__ is not object.__repr__ and not callable(value)
    return dtype_name(value) or (str(value) if has_own_text else type(value).__name__)


def parse(
    shapes: object,
    values: object,
    where: object,
    zeroed: object,
    tensor_maps: object,
    launch: Mapping[str, object],
    key: object,
    result: object,
    scratch: object,
) -> Spec:
    if not isinstance(shapes, str):
        raise ArgumentError(f"its shapes must be a str such as {_EXAMPLE}, but are {shapes!r}.")
    inputs, outputs = _parse_shapes(shapes)
    scratch_arrays = _parse_scratch(scratch, [array.name for array in (*inputs, *outputs)])
    names = [array.name for array in (*inputs, *outputs, *scratch_arrays) if not array.is_optional]
    return Spec(
        inputs=inputs,
        outputs=outputs,
        values=_by_name(values, "values="),
        conditions=tuple(expressions.parse(text, "where=") for text in _strings(where, "where=")),
        zeroed=_parse_zeroed(zeroed, [array.name for array in (*outputs, *scratch_arrays)]),
        maps={name: _parse_map(name, item, names) for name, item in _by_name(tensor_maps, "tensor_maps=").items()},
        launch={name: _parse_numbers(value, f"{name}=", name in _EXTENTS) for name, value in launch.items()},
        key=None if key is None else tuple(expressions.parse(text, "key=") for text in _strings(key, "key=")),
        result=_parse_result(result),
        scratch=scratch_arrays,
    )


def _parse_result(given: Any) -> str | int | None:
    if given is None or (isinstance(given, str) and given in (RETURN, IGNORE)):
        return given
    if not as_expression(given, "result="):
        raise ArgumentError(f'result= needs "return", "ignore" or the integer that means success, but got {given!r}.')
    return operator.index(given)


def as_expression(value: Any, place: str) -> Expression | None:
    """Return the expression for an integer that fits in 64 bits, or None for any other value."""
    if not hasattr(type(value), "__index__") or hasattr(value, "__len__") or operator.index(value) not in INT64:
        return None
    return Expression(expressions.number(int(operator.index(value))), str(value), place)


def _parse_shapes(shapes: str) -> tuple[tuple[ArraySpec, ...], tuple[ArraySpec, ...]]:
    input_text, _, output_text = shapes.partition("->")
    if "->" in output_text:
        raise ArgumentError(f"its shapes have a second '->'. They should look like {_EXAMPLE}.")
    inputs = tuple(map(_parse_array, _items(input_text)))
    outputs = tuple(map(_parse_array, _items(output_text)))
    names = [array.name for array in (*inputs, *outputs)]
    if not inputs:
        raise ArgumentError("its shapes have no input, but one is needed to decide the outputs' framework and device.")
    if len(names) > MAX_ARRAYS:
        raise ArgumentError(f"its shapes may have {MAX_ARRAYS} arrays, but have {len(names)}.")
    if repeated := [name for name in names if names.count(name) > 1]:
        advice = " An input that is not const is written in place, and need not be an output too."
        raise ArgumentError(f"its shapes name {repeated[0]!r} twice.{advice}")
    if inputs[0].is_optional:
        raise ArgumentError(f"{inputs[0].name} cannot be optional, since the first input decides the framework.")
    for output in outputs:
        if output.is_const or output.is_optional:
            raise ArgumentError(f"the output {output.name} cannot be const or optional.")
        if output.has_any_shape:
            raise ArgumentError(f"the output {output.name} needs a shape, as in {output.name}[n].")
        if output.has_batch and not any(array.has_batch and not array.is_optional for array in inputs):
            raise ArgumentError(f"the shape of {output.name} has '...', but no input's shape does.")
    return inputs, outputs


def _parse_scratch(given: object, other_names: Sequence[str]) -> tuple[ArraySpec, ...]:
    arrays = tuple(_parse_array(item) for text in _strings(given, "scratch=") for item in _items(text))
    names = [*other_names, *(array.name for array in arrays)]
    if len(names) > MAX_ARRAYS:
        raise ArgumentError(f"it may have {MAX_ARRAYS} arrays, but has {len(names)} including those in scratch=.")
    for array in arrays:
        if names.count(array.name) > 1:
            raise ArgumentError(f"scratch= names {array.name!r}, which is declared twice.")
        if array.has_any_shape or array.has_batch or array.is_const or array.is_mutable or array.is_optional:
            raise ArgumentError(f"the scratch array {array.name} needs only its sizes, as in {array.name}[4, n].")
    return arrays


def _items(text: str) -> list[str]:
    """Split a list at its top-level commas, allowing a trailing comma. `<` and `>` are comparisons, not brackets."""
    items = tokens.split(text, counts_angles=False)
    return items[:-1] if len(items) > 1 and not items[-1] else items


def _parse_array(text: str) -> ArraySpec:
    match = re.fullmatch(_ARRAY, text, re.S)
    if not match:
        raise ArgumentError(f"{text!r} in its shapes is not a name with dimensions. They should look like {_EXAMPLE}.")
    name, dimensions = match["name"], _items(match["dimensions"] or "")
    has_batch = dimensions[:1] == ["..."]
    if has_batch:
        del dimensions[0]
    if "..." in dimensions:
        raise ArgumentError(f"in the shape of {name}, '...' can only come first.")
    if len(dimensions) > MAX_RANK:
        raise ArgumentError(f"{name} may have {MAX_RANK} dimensions, but has {len(dimensions)}.")
    parsed = tuple(expressions.parse(dimension, f"{name}'s dimension") for dimension in dimensions)
    return ArraySpec(
        name,
        parsed,
        has_batch,
        has_any_shape=match["dimensions"] is None,
        is_const=match["qualifier"] == "const",
        is_optional=bool(match["optional"]),
        is_mutable=match["qualifier"] == "mutable",
    )


def _by_name(given: object, place: str) -> dict[str, object]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise ArgumentError(f"{place} needs a dict with str keys, but got {given!r}.")
    return dict(given)


def _strings(given: object, place: str) -> list[str]:
    items = [given] if isinstance(given, str) else given or []
    if not isinstance(items, list | tuple | set) or not all(isinstance(item, str) for item in items):
        raise ArgumentError(f"{place} needs a list of str, but got {given!r}.")
    return list(items)


def _parse_zeroed(given: object, outputs: Sequence[str]) -> tuple[str, ...]:
    names = _strings(given, "zeroed=")
    for name in names:
        if name not in outputs:
            raise ArgumentError(
                f"zeroed= names {name!r}, which is not an output or a scratch array.{suggestion(name, outputs)}"
            )
    return tuple(names)


def _parse_map(name: str, given: object, arrays: Sequence[str]) -> MapSpec:
    place = f"tensor_maps[{name!r}]"
    keywords = {key: value for key, value in _by_name(given, place).items() if value is not None}
    known = ("of", *_MAP_EXPRESSIONS, *_MAP_CONSTANTS)
    for key in keywords:
        if key not in known:
            raise ArgumentError(f"{place} has no key {key!r}.{suggestion(key, known) or ' Valid keys: ' + str(known)}")
    for key in ("of", "box"):
        if key not in keywords:
            raise ArgumentError(f"{place} needs {key!r}, as in {{'of': 'a', 'box': (128, 64)}}.")
    array = keywords["of"]
    if not isinstance(array, str) or array not in arrays:
        raise ArgumentError(
            f"{place} is of {array!r}, which its shapes do not name as a required array.{suggestion(array, arrays)}"
        )
    numbers = {
        key: _parse_numbers(keywords[key], f"{place}[{key!r}]", may_be_tuple=key in ("box", "shape", "strides"))
        for key in _MAP_EXPRESSIONS
        if key in keywords
    }
    return MapSpec(array, numbers, {key: keywords[key] for key in _MAP_CONSTANTS if key in keywords})


def _parse_numbers(given: object, place: str, may_be_tuple: bool) -> Numbers:
    if may_be_tuple and isinstance(given, tuple | list):
        return [_parse_number(item, place) for item in given]
    if may_be_tuple and isinstance(given, str):
        return expressions.parse_each(given, place)
    return _parse_number(given, place)


def _parse_number(given: object, place: str) -> Expression:
    parsed = expressions.parse(given, place) if isinstance(given, str) else as_expression(given, place)
    if not parsed:
        raise ArgumentError(f'{place} needs an int or an expression, such as "cdiv(n, 256)", but got {given!r}.')
    return parsed
