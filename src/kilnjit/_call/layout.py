"""Describes the inside of a type, as the compiler reported it: its fields, its enumerators or its parameters."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from kilnjit._call.signature import Type


class Layout(NamedTuple):
    """A type, or one field of another. This is stored as the answer to a query, so new fields need defaults."""

    type: Type
    # This is "struct", "array", "enum", "function" for a function pointer, or "" for a type with no inside.
    shape: str = ""
    # A struct has its fields here, with those of its bases first. An array has one element. A function has its result,
    # and then its parameters.
    members: tuple[Layout, ...] = ()
    length: int = 0  # This is the number of an array's elements.
    enumerators: tuple[tuple[str, int], ...] = ()
    # For a pointer, this is the name of its target's type, with every typedef resolved.
    target: str = ""
    problem: str = ""  # If a struct's fields cannot be described, this says why.

    # These describe a field.
    name: str | None = None
    offset: int = 0  # This counts bytes from the start of the enclosing struct.
    bit_offset: int = 0  # A bit-field starts at this bit of the byte at `offset`.
    bit_size: int = 0
    # The source gives the field an initialiser: "none", "empty" for `{}`, "dependent" if it may use other fields,
    # or else "value".
    initializer: str = "none"

    # These describe the outermost struct. `initial` is the value of `T{}` in hex, if that is a constant. It has zeros
    # in place of the addresses at the offsets in `addresses`.
    initial: str = ""
    addresses: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """Return the number of bytes that a value of this type takes."""
        return self.type.packed_size

    @property
    def bits(self) -> range:
        """Return the bits that this field takes in its struct."""
        start = 8 * self.offset + self.bit_offset
        return range(start, start + (self.bit_size or 8 * self.size))

    def overlaps(self, other: Layout) -> bool:
        """Say whether two fields of one struct share storage, as those of a union do."""
        return max(self.bits.start, other.bits.start) < min(self.bits.stop, other.bits.stop)

    def elements(self) -> list[Layout]:
        """Return a struct's fields, or a field with no name for each of an array's elements."""
        if self.shape != "array":
            return list(self.members)
        (element,) = self.members
        return [element._replace(offset=index * element.size) for index in range(self.length)]


class Layouts(Protocol):
    """Asks the compiler about the types of one function. The first question about a type may take a compile."""

    def of(self, type: Type) -> Layout:
        """Return a type's layout, or raise UnfitError. For a pointer to a struct, it is that of the struct."""

    def resolved_target(self, type: Type) -> str:
        """Return the name of a pointer's target, with every typedef resolved."""
