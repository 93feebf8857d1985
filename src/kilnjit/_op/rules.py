"""Defines the rules by which the C++ core runs an operator. native/python/op_rules.cpp reads their fields by name.

A *family* is the set of rules for one combination of input dtypes and device. A family's *variants* are the template
instantiations that its calls select by size. A *slot* holds the value of one dimension or integer during a call.
"""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._api.callables import Function, Kernel
from kilnjit._model.signature import Signature
from kilnjit._op.expressions import Expression

# These limits must match native/python/op_call.h and native/core/expression.h.
MAX_ARRAYS = 64
MAX_VALUES = 256  # Limits a variant's arguments, the number of slots, and the length of `FamilyRules.key`.
MAX_RANK = 64

NEW_DEVICE_ALIGNMENT = 256  # The assumed alignment of a newly allocated device array, in bytes.

ABSENT = "none"  # The dtype that the C++ core reports for an input that is None.


class Dimension(NamedTuple):
    size: Expression
    binds: bool  # True where a name such as `n` first appears. The name then takes its value from this dimension.


class ArrayRule(NamedTuple):
    name: str
    dimensions: tuple[Dimension, ...] = ()
    has_batch: bool = False  # The shape starts with `...`, which stands for any leading dimensions.
    has_any_shape: bool = False
    has_stride_expression: bool = False
    named_axes: tuple[int, ...] = ()  # The axes whose strides are passed to the function.


class IntegerParameter(NamedTuple):
    """An integer parameter that the caller passes, and whose value is also used in an expression."""

    position: int  # Its index in `parameter_names`.
    slot: int
    default: int | None


class FamilyRules(NamedTuple):
    arrays: tuple[ArrayRule, ...]  # The inputs come first, and then the outputs.
    parameter_names: tuple[str | None, ...]  # The parameters that the caller passes after the input arrays.
    integers: tuple[IntegerParameter, ...]
    conditions: tuple[Expression, ...]
    key: tuple[Expression, ...]  # The values of these expressions select the variant.
    is_tuned: bool = False  # If true, the C++ core calls `Op._choose` to select the variant.
    # For each of `parameter_names`: true if each value of the parameter is tuned separately, as an enum's values are.
    are_exact: tuple[bool, ...] = ()
    aligned_arrays: tuple[str, ...] = ()  # The arrays whose alignment is used in an expression.
    # True if an expression uses the GPU's multiprocessor count. Each CUDA green context then needs its own family.
    uses_sms: bool = False


class ArgumentRule(NamedTuple):
    """Says where one argument of a variant comes from. `source` is one of:

    - "array": the input or output at `position`. "scratch": the scratch array at `position`.
    - "passed": the caller's argument for `parameter_names[position]`. "passed_or_default": the same, but None selects
      the C++ default. "read" and "written": the same, but the argument may be an array that is read or written.
    - "constant" or "expression": this rule's `constant` or `expression` field.
    - "tuple": a tuple of `items`.
    - "tensor_map": the result of kilnjit.tensor_map. `items` holds the array and then the keyword values, and
      `constant` holds the keyword names.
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
    conditions: tuple[Expression, ...]  # The `where=` conditions that could be resolved only after compiling.
    arrays: tuple[ArrayUse, ...]
    scratch: tuple[Scratch, ...]
    arguments: tuple[ArgumentRule, ...]  # The C++ parameters come first, and then the launch keywords.
    keyword_names: tuple[str, ...] | None
    returns_result: bool  # The C++ return value is returned too, after any outputs.
    success: int | None  # If set, the return value is a status code, and `callable` raises for any other code.

    def array_parameters(self) -> dict[str, ArrayUse]:
        """Map each parameter's label to the array that the parameter receives, directly or as a tensor map."""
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
