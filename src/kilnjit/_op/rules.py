"""Defines the rules by which the call core runs an operator. native/python/op_rules.cpp reads their fields by name.

A *family* has the rules for inputs of certain dtypes on one device. Its *variants* differ in the template arguments
that depend on the call's sizes.
"""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._api.callables import Function, Kernel
from kilnjit._model.signature import Signature
from kilnjit._op.expressions import Expression

# The limits of native/python/op_call.h and native/core/expression.h.
MAX_ARRAYS = 64
MAX_VALUES = 256  # For the arguments of a variant, the slots and the length of a key.
MAX_RANK = 64

NEW_DEVICE_ALIGNMENT = 256  # A new array on a device counts as aligned to this many bytes.

ABSENT = "none"  # The call core gives this as the dtype of an input that is None.


class Dimension(NamedTuple):
    size: Expression
    binds: bool  # It is the first use of a name, so it sets that name to the array's size.


class ArrayRule(NamedTuple):
    name: str
    dimensions: tuple[Dimension, ...] = ()
    has_batch: bool = False
    has_any_shape: bool = False
    has_stride_expression: bool = False
    named_axes: tuple[int, ...] = ()  # The function is told the strides of these axes.


class IntegerParameter(NamedTuple):
    """A parameter that the caller passes, and that an expression uses."""

    position: int  # Its index in `parameter_names`.
    slot: int
    default: int | None


class FamilyRules(NamedTuple):
    arrays: tuple[ArrayRule, ...]  # The inputs come first, and then the outputs.
    parameter_names: tuple[str | None, ...]  # The caller passes these after the inputs.
    integers: tuple[IntegerParameter, ...]
    conditions: tuple[Expression, ...]
    key: tuple[Expression, ...]  # Their values select the variant.
    is_tuned: bool = False  # If true, the call core asks `Op._choose` for each variant.
    # For each of `parameter_names`, whether every value is a separate kind of call, as with an enum. Only if tuned.
    are_exact: tuple[bool, ...] = ()
    aligned_arrays: tuple[str, ...] = ()  # An expression asks for the alignment of these.
    uses_sms: bool = False  # If true, each green context has a family of its own.


class ArgumentRule(NamedTuple):
    """The source of one argument of a variant.

    - "array" is the input or output at `position`, and "scratch" is the scratch array there.
    - "passed" is the caller's argument at `position` of `parameter_names`. With "passed_or_default", None stands for
      the C++ default. With "read" and "written", the argument may be an array that the function reads or writes.
    - "constant" and "expression" use the fields of those names.
    - "tuple" is a tuple of `items`.
    - "tensor_map" is a call of kilnjit.tensor_map. `items` are the array and the keywords' values, and `constant` has
      the keywords' names.
    """

    source: str
    position: int = 0
    constant: object = None
    expression: Expression | None = None
    items: tuple[ArgumentRule, ...] = ()


class ArrayUse(NamedTuple):
    name: str
    is_output: bool
    dtype: str
    is_written: bool
    is_zeroed: bool
    takes_strides: bool  # If false, a strided array is passed as a contiguous copy.
    is_scratch: bool = False


class Scratch(NamedTuple):
    name: str
    dtype: str
    is_zeroed: bool
    sizes: tuple[Expression, ...]


class Variant(NamedTuple):
    callable: Function | Kernel
    signature: Signature
    conditions: tuple[Expression, ...]  # Those that cannot be resolved until this variant is known.
    arrays: tuple[ArrayUse, ...]
    scratch: tuple[Scratch, ...]
    arguments: tuple[ArgumentRule, ...]  # The C++ parameters come first, and then the launch keywords.
    keyword_names: tuple[str, ...] | None
    returns_result: bool  # If there are outputs, it follows them.
    success: int | None  # The result is a status, and `callable` raises an error for any other value.

    def array_parameters(self) -> dict[str, ArrayUse]:
        """Return the array that each parameter gets, directly or as a tensor map, by the parameter's label."""
        uses = {}
        for index, rule in enumerate(self.arguments[: len(self.signature.types)]):
            array = rule.items[0] if rule.source == "tensor_map" else rule
            label = self.signature.label(index)
            if array.source == "array":
                uses[label] = self.arrays[array.position]
            elif array.source == "scratch":
                name, dtype, is_zeroed, _ = self.scratch[array.position]
                uses[label] = ArrayUse(name, True, dtype, True, is_zeroed, takes_strides=False, is_scratch=True)
        return uses
