"""Builds one variant (template instantiation) of an operator, and derives its rules from the compiled signature."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from kilnjit._api import deduction, proposals
from kilnjit._api.callables import Function, Kernel
from kilnjit._call.plan import make_plan, with_const
from kilnjit._core import CURRENT_STREAM
from kilnjit._model.dtypes import DTYPE_SIZES, dtype_name
from kilnjit._model.signature import Signature, Type
from kilnjit._model.vectors import element_dtype
from kilnjit._op import results
from kilnjit._op.expressions import Expression
from kilnjit._op.resolver import Resolver
from kilnjit._op.roles import Roles
from kilnjit._op.rules import ABSENT, ArgumentRule, ArrayUse, Scratch, Variant
from kilnjit._op.spec import ArraySpec, MapSpec, Numbers
from kilnjit.errors import ArgumentError

# C++ element types that often carry data of another dtype (fp16 in a uint16_t*, say), and the dtype to assume for each.
_NOMINAL_DTYPES = {"byte": "uint8", "char": "int8", "uint16": "uint16"}


def build(
    callable: Function | Kernel,
    roles: Roles,
    device: int,
    known_dtypes: Mapping[str, str],
    template_arguments: Mapping[str, str],
    conditions: list[Expression],
) -> Variant:
    """Build the variant. `known_dtypes` holds the dtypes of all inputs, and of the outputs whose dtypes are known."""
    program = callable._program
    _, entry = program.resolve(callable._name, callable._on_device, device if device >= 0 else None)
    assert entry.signature is not None
    plan = make_plan(entry.signature, program.dtypes_for(entry))
    signature = with_const(plan, callable._const_names).signature
    _check_parameters(signature, roles)
    proposals.check_declaration(roles.prototype, entry)
    dtypes = dict(known_dtypes)
    for output in (*roles.spec.outputs, *roles.spec.scratch):
        if output.name not in dtypes:
            dtypes[output.name] = _output_dtype(output.name, signature, roles, known_dtypes)
    by_position = {position: dtypes[name] for position, name in enumerate(signature.names) if name and name in dtypes}
    present = {position: dtype for position, dtype in by_position.items() if dtype != ABSENT}
    deduction.check_dtypes(program, deduction.compiled_prototype(program, entry), present)

    resolver = Resolver(program, roles, device, dtypes, template_arguments)
    arguments = [_argument(position, signature, roles, resolver) for position in range(len(signature.types))]
    for position in by_position.keys() - present.keys():
        arguments[position] = ArgumentRule("constant", constant=None)
    arguments += [_numbers(value, resolver) for value in roles.spec.launch.values()]
    result = results.use_of(roles.spec, signature.result)
    if result.success is not None:
        assert isinstance(callable, Function)
        callable = results.checking_status(callable, result.success)
    return Variant(
        callable=callable,
        signature=signature,
        conditions=tuple(map(resolver.resolve, conditions)),
        arrays=tuple(_use(array.name, dtypes[array.name], signature, roles) for array in roles.spec.arrays),
        scratch=tuple(_scratch(array, dtypes[array.name], roles, resolver) for array in roles.spec.scratch),
        arguments=tuple(arguments),
        keyword_names=tuple(map(sys.intern, roles.spec.launch)) or None,
        returns_result=result.is_returned,
        success=result.success,
    )


def _type_of(name: str, signature: Signature) -> Type | None:
    return signature.types[signature.names.index(name)] if name in signature.names else None


def _check_parameters(signature: Signature, roles: Roles) -> None:
    if list(signature.names) != roles.parameter_names:
        raise ArgumentError(
            f"the compiler built {signature}, and it is not certain which declaration names its parameters. "
            "Give the function a single declaration, outside any macro."
        )
    outputs = [output.name for output in roles.spec.outputs]
    for array in roles.spec.arrays_and_scratch:
        type = _type_of(array.name, signature)
        if type and type.kind not in deduction.ARRAY_KINDS:
            raise ArgumentError(f"its shapes name {array.name!r}, but that parameter is a {type.text}, not an array.")
        if type and type.const and array.name in outputs:
            raise ArgumentError(f"its shapes have {array.name} as an output, but that parameter is const.")
    for name in roles.spec.maps:
        type = _type_of(name, signature)
        if type and type.kind != "tensor_map":
            raise ArgumentError(f"tensor_maps= names {name!r}, but that parameter is a {type.text}.")


def _output_dtype(name: str, signature: Signature, roles: Roles, input_dtypes: Mapping[str, str]) -> str:
    inputs = {array.name: input_dtypes[array.name] for array in roles.spec.inputs}
    inputs = {other: dtype for other, dtype in inputs.items() if dtype != ABSENT}
    advice = f"Give its dtype in values=, as in {{{name!r}: torch.float16}}."
    type = _type_of(name, signature)
    if type is None:
        named = [dtype_name(item.constants.get("dtype")) for item in roles.spec.maps.values() if item.array == name]
        mapped = {item.array for item in roles.spec.maps.values()}
        choices = set(filter(None, named)) or {dtype for other, dtype in inputs.items() if other in mapped}
        if len(choices) != 1:
            raise ArgumentError(f"the output {name} is not a C++ parameter, so its dtype is unknown. {advice}")
        return choices.pop()
    nominal = _NOMINAL_DTYPES.get(type.dtype)
    if nominal == "int8" and "unsigned" in type.text:
        nominal = "uint8"
    if nominal:
        # Use `nominal` only if every input of this C++ type has that dtype. Otherwise the output probably differs too.
        alike = [
            dtype for other, dtype in inputs.items() if getattr(_type_of(other, signature), "dtype", "") == type.dtype
        ]
        if all(dtype == nominal for dtype in alike):
            return nominal
    elif dtype := type.dtype if type.dtype in DTYPE_SIZES else element_dtype(type):
        return dtype
    raise ArgumentError(f"the output {name} is a {type.text}, which does not say what its elements are. {advice}")


def _use(name: str, dtype: str, signature: Signature, roles: Roles) -> ArrayUse:
    type = _type_of(name, signature)
    is_output = any(output.name == name for output in (*roles.spec.outputs, *roles.spec.scratch))
    is_mutable = any(array.name == name and array.is_mutable for array in roles.spec.inputs)
    may_be_written = is_mutable or (type is not None and not type.const)
    return ArrayUse(
        name=name,
        is_output=is_output,
        dtype=dtype,
        is_written=is_output or (may_be_written and dtype != ABSENT),
        is_zeroed=name in roles.spec.zeroed,
        takes_strides=type is None or type.kind == "tensor" or bool(roles.named_axes(name)),
    )


def _scratch(array: ArraySpec, dtype: str, roles: Roles, resolver: Resolver) -> Scratch:
    return Scratch(array.name, dtype, array.name in roles.spec.zeroed, tuple(map(resolver.resolve, array.dimensions)))


def _array(name: str, roles: Roles) -> ArgumentRule | None:
    if (position := roles.spec.position_of(name)) is not None:
        return ArgumentRule("array", position)
    if (position := roles.spec.scratch_position_of(name)) is not None:
        return ArgumentRule("scratch", position)
    return None


def _argument(position: int, signature: Signature, roles: Roles, resolver: Resolver) -> ArgumentRule:
    name = signature.names[position] or ""
    type = signature.types[position]
    if position in roles.passed:
        has_default = any(default.position == position for default in signature.defaults)
        source = "passed_or_default" if has_default and type.kind not in ("pointer", "encoded") else "passed"
        if type.kind in deduction.ARRAY_KINDS and type.dtype != "function":
            if not type.const:
                source = "written"
            elif source == "passed":
                source = "read"
        return ArgumentRule(source, roles.passed.index(position))
    if array := _array(name, roles):
        return array
    if name in roles.spec.maps:
        _check_stores_are_declared(name, type, signature, roles)
        return _tensor_map(roles.spec.maps[name], roles, resolver)
    value = roles.values.get(name)
    if isinstance(value, Expression) and value.node.operation == "constant":
        # A C++ constant must be an integer only when it is part of a larger expression.
        return ArgumentRule("constant", constant=resolver.constant(value.node.name, value))
    if isinstance(value, Expression) or name in roles.bound_names:
        return ArgumentRule("expression", expression=resolver.resolve_name(name, "the argument"))
    return ArgumentRule("constant", constant=value if name in roles.values else CURRENT_STREAM)


def _check_stores_are_declared(name: str, type: Type, signature: Signature, roles: Roles) -> None:
    array = roles.spec.maps[name].array
    if type.map_use == "stores" and not _use(array, "", signature, roles).is_written:
        raise ArgumentError(
            f"the kernel stores through {name}, but {array} is an input that is only read. "
            f"Make it an output, or write 'mutable {array}' in the shapes."
        )


def _numbers(numbers: Numbers, resolver: Resolver) -> ArgumentRule:
    if isinstance(numbers, list):
        return ArgumentRule("tuple", items=tuple(_numbers(item, resolver) for item in numbers))
    return ArgumentRule("expression", expression=resolver.resolve(numbers))


def _tensor_map(map_spec: MapSpec, roles: Roles, resolver: Resolver) -> ArgumentRule:
    array = _array(map_spec.array, roles)
    assert array is not None
    items = (
        array,
        *(_numbers(value, resolver) for value in map_spec.numbers.values()),
        *(ArgumentRule("constant", constant=value) for value in map_spec.constants.values()),
    )
    keywords = tuple(map(sys.intern, (*map_spec.numbers, *map_spec.constants)))
    return ArgumentRule("tensor_map", constant=keywords, items=items)
