"""Finds which of a struct's fields have a reliable initialiser, so that a caller can omit them from a dict.

The answers come from *probes*: generated constant expressions that use the macros in kilnjit/detail/probes.h.

- A field has an initialiser if a constant expression can read the field from a default-initialised object.
- The initialiser is independent if the field keeps its value when the other fields are given different values.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Set
from typing import NamedTuple

from kilnjit._cpp.glue import GlueSymbols
from kilnjit._cpp.glue_text import optional_part
from kilnjit._cpp.initializer_scan import InitializerScan
from kilnjit._cpp.user_code import UserCode
from kilnjit._model.layout import Layout, bits_in

_SEEDS = (0, 1021, -6)  # Test values that a probe assigns to the fields it sets.
# A probe tests many fields at once, so that even a large struct needs few probes. It omits every 15th or every 16th
# field from its initialiser list, and sets all the others.
_PERIODS = (15, 16)
_MAX_INHERITED_VALUES = 32


class _Leaf(NamedTuple):
    """A number or a pointer within a field."""

    path: str  # Such as "range.step" or "items[0]".
    bits: range
    is_in_union: bool


def probes(layout: Layout, failed: Set[str]) -> str:
    """Return C++ probes of the struct aliased as `kilnjit_subject`. Omit those in `failed`, which did not compile."""
    lines = ["#include <kilnjit/detail/probes.h>", "using kilnjit_struct_0 = kilnjit_subject;"]
    for number, probe in enumerate(_probes_within(layout, "0")):
        if str(number) not in failed:
            lines += [optional_part(str(number)), probe]
    return "".join(f"{line}\n" for line in lines)


def _probes_within(layout: Layout, tag: str) -> Iterator[str]:
    if layout.shape == "struct":
        yield from _probes_of(layout, tag)
    for position, member in enumerate(layout.members):
        if member.shape in ("struct", "array"):
            access = f".{member.name}" if member.name else "[0]"
            yield f"KILNJIT_MEMBER_TYPE({tag}_{position}, {tag}, {access})"
            yield from _probes_within(member, f"{tag}_{position}")


def _probes_of(struct: Layout, tag: str) -> Iterator[str]:
    yield f"KILNJIT_DESCRIBE({tag})"
    for number, leaf in enumerate(leaf for field in struct.members for leaf in _leaves(field, str(field.name), 0)):
        yield f"KILNJIT_IS_INITIALIZED({tag}, {number}, {leaf.path})"
    own_fields = _own_fields(struct)
    for seed_number, seed in enumerate(_SEEDS):
        value = f"kilnjit_bind::KjAny<{seed}>()"
        for number, left_out in enumerate([frozenset(), *_rounds(own_fields)]):
            given = [field for field in own_fields if field.name not in left_out]
            items = [f".{field.name} = " + (f"{{{value}}}" if field.shape == "array" else value) for field in given]
            yield f"KILNJIT_MAKE({tag}, named{seed_number}_{number}, {', '.join(items)})"
        for count in _inherited_counts(struct):
            items = [f"kilnjit_bind::KjScalar<{seed}>()"] * count
            yield f"KILNJIT_MAKE({tag}, first{seed_number}_{count}, {', '.join(items)})"


def _leaves(field: Layout, path: str, start: int, is_in_union: bool = False) -> Iterator[_Leaf]:
    """Yield a field's leaves. For an array, use only the first element."""
    if field.shape == "struct":
        shared = field.union_members()
        for member in field.members:
            in_union = is_in_union or member.name in shared
            yield from _leaves(member, f"{path}.{member.name}", start + field.offset, in_union)
    elif field.shape == "array":
        if field.length:
            yield from _leaves(field.members[0], f"{path}[0]", start + field.offset, is_in_union)
    else:
        bits = range(8 * start + field.bits.start, 8 * start + field.bits.stop)
        yield _Leaf(f"{path}.data" if field.type.kind == "tensor" else path, bits, is_in_union)


def _own_fields(struct: Layout) -> list[Layout]:
    """Return the fields that a designated initialiser list can set. Skip inherited, empty and union fields."""
    shared = struct.union_members()
    return [field for field in struct.members if field.bits and not field.is_inherited and field.name not in shared]


def _rounds(fields: list[Layout]) -> list[frozenset[str | None]]:
    """Return the names of the fields that each probe leaves to their initialisers."""
    names = [field.name for field in fields]
    groups = [frozenset(names[start::period]) for period in _PERIODS for start in range(min(period, len(names)))]
    return list(dict.fromkeys(groups))


def _inherited_counts(struct: Layout) -> range:
    """Return the lengths of the positional initialiser lists to try. Inherited fields cannot be set by name."""
    has_bases = any(field.is_inherited for field in struct.members)
    return range(1, 1 + _MAX_INHERITED_VALUES * has_bases)


class ProbeResults:
    def __init__(self, symbols: GlueSymbols, user_code: UserCode) -> None:
        self._symbols = symbols  # A probe that failed to compile has no symbol here.
        self._scan = InitializerScan(user_code)

    def mark(self, layout: Layout, tag: str = "0", enclosing_body: str = "") -> Layout:
        """Return the layout with the `initializer` of each of its fields set."""
        if layout.shape not in ("struct", "array"):
            return layout
        # An unnamed struct cannot be looked up in the source, so use the text of the struct that encloses it.
        body = (layout.shape == "struct" and self._scan.body_of(layout)) or enclosing_body
        members = [self.mark(member, f"{tag}_{position}", body) for position, member in enumerate(layout.members)]
        if layout.shape == "struct" and (initial := self._object(tag, "initial")):
            found = self._initializers(layout, tag, initial, body)
            members = [member._replace(initializer=each) for member, each in zip(members, found, strict=True)]
        return layout._replace(members=tuple(members))

    def _initializers(self, struct: Layout, tag: str, initial: bytes, body: str) -> Iterator[str]:
        """Yield each field's value for `Layout.initializer`."""
        seems_dependent = self._scan.uses_other_fields(struct, body)
        is_aggregate = self._symbols.is_set(f"kilnjit_aggregate_{tag}")
        dependent = self._dependent_fields(struct, tag, initial) if is_aggregate else set()
        numbers = itertools.count()
        for position, field in enumerate(struct.members):
            leaves = list(_leaves(field, "", 0))
            # A probe cannot read a private field. But if the field is not zero, it must have an initialiser.
            was_read = [self._symbols.is_set(f"kilnjit_initialized_{tag}_{next(numbers)}") for _ in leaves]
            are_set = [read or bits_in(initial, leaf.bits) != 0 for leaf, read in zip(leaves, was_read, strict=True)]
            in_unions = [is_set for leaf, is_set in zip(leaves, are_set, strict=True) if leaf.is_in_union]
            others = [is_set for leaf, is_set in zip(leaves, are_set, strict=True) if not leaf.is_in_union]
            # Probes cannot show that a non-aggregate's initialiser is independent. Only the scan of the source can.
            is_doubtful = seems_dependent.get(str(field.name), not is_aggregate)
            if field.name in dependent or seems_dependent.get(str(field.name)):
                yield "dependent"
            elif not all(others) or (in_unions and not any(in_unions)):
                yield "none"
            elif self._keeps_members_values(field, f"{tag}_{position}", initial):
                yield "none" if is_doubtful else "empty"
            else:
                yield "dependent" if is_doubtful else "value"

    def _keeps_members_values(self, field: Layout, tag: str, initial: bytes) -> bool:
        """Say whether a struct, or each struct of an array, has the same value as when initialised with `{}`."""
        element = field
        count = 1
        while element.shape == "array":
            count *= element.length
            (element,) = element.members
            tag += "_0"
        own = self._object(tag, "initial") if element.shape == "struct" else None
        return own is not None and field.value_in(initial) == field._replace(offset=0).value_in(own * count)

    def _dependent_fields(self, struct: Layout, tag: str, initial: bytes) -> set[str | None]:
        own_fields = _own_fields(struct)
        # Use a seed only if setting every field to that seed is a constant expression.
        seeds = [number for number in range(len(_SEEDS)) if self._object(tag, f"named{number}_0")]
        dependent = set() if seeds else {field.name for field in own_fields[1:]}
        for seed, (number, left_out) in itertools.product(seeds, enumerate(_rounds(own_fields), 1)):
            made = self._object(tag, f"named{seed}_{number}")
            fields = [field for field in own_fields if field.name in left_out]
            dependent.update(_changed(fields, initial, made) if made else left_out)
        shared = struct.union_members()
        fields = [field for field in struct.members if field.name not in shared]
        for seed in range(len(_SEEDS)):
            objects = [initial, *(self._object(tag, f"first{seed}_{count}") for count in _inherited_counts(struct))]
            for before, after in itertools.pairwise(objects):
                # `after` was given one more value, which set the first changed field. The others depend on that field.
                if before and after:
                    dependent.update(_changed(fields, before, after)[1:])
        return dependent

    def _object(self, tag: str, name: str) -> bytes | None:
        """Return a probe object's bytes, or None if it is not a constant. Pointers read as 0, so make them nonzero."""
        if not self._symbols.is_set(f"kilnjit_is_made_{tag}_{name}"):
            return None
        symbol = self._symbols[f"kilnjit_made_{tag}_{name}"]
        data = bytearray(self._symbols.binary.value(symbol))
        for offset in self._symbols.binary.relocated_offsets(symbol):
            data[offset] = 0xFF
        return bytes(data)


def _changed(fields: list[Layout], before: bytes, after: bytes) -> list[str | None]:
    return [field.name for field in fields if field.value_in(before) != field.value_in(after)]
