"""Describes the inside of a type, as the compiler reported it: its fields, its enumerators or its parameters."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from kilnjit._model.signature import Type


class Layout(NamedTuple):
    """A type, or a field of a type. The cache and bundles store these, so new fields need defaults."""

    type: Type
    # "struct", "array", "enum", "function" for a function pointer, or "" for a type with no inside.
    shape: str = ""
    # A struct has its fields here, with those of its bases first. An array has one element. A function has its result,
    # and then its parameters.
    members: tuple[Layout, ...] = ()
    length: int = 0  # The number of an array's elements.
    enumerators: tuple[tuple[str, int], ...] = ()
    # For a pointer, the name of its target's type, with every typedef resolved.
    target: str = ""
    problem: str = ""  # Why a struct's fields cannot be described, if they cannot.
    virtual_functions: tuple[str, ...] = ()  # In the order of their first declarations.

    # Only for a field:
    name: str | None = None
    offset: int = 0  # In bytes, from the start of the enclosing struct.
    bit_offset: int = 0  # A bit-field starts at this bit of the byte at `offset`.
    bit_size: int = 0
    is_inherited: bool = False
    # The field's initialiser: "none", "dependent" if it may use other fields, "empty" if it is like `{}`, so that
    # nested fields keep their own initialisers, or else "value".
    initializer: str = "none"

    # Only for the outermost struct. `initial` is the value of `T{}` in hex, if that is a constant. It has zeros
    # in place of the addresses at the offsets in `addresses`.
    initial: str = ""
    addresses: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        """Return the number of bytes that a value of this type takes."""
        return self.type.packed_size

    @property
    def bits(self) -> range:
        """Return the bits that this field takes in its struct.

        A struct's tail padding is left out, because [[no_unique_address]] can put another field there.
        """
        start = 8 * self.offset + self.bit_offset
        if self.shape == "struct":
            return range(start, start + max((bits.stop for field in self.members if (bits := field.bits)), default=0))
        return range(start, start + (self.bit_size or 8 * self.size))

    def value_in(self, data: bytes) -> int:
        """Return this field's bits in its struct's bytes, as an unsigned number."""
        return bits_in(data, self.bits)

    def overlaps(self, other: Layout) -> bool:
        """Say whether two fields of one struct share storage, as those of a union do."""
        return max(self.bits.start, other.bits.start) < min(self.bits.stop, other.bits.stop)

    def union_members(self) -> set[str | None]:
        """Return the names of a struct's fields that share storage with another."""
        fields = self.members if self.shape == "struct" else ()
        places = sorted((bits.start, bits.stop, str(field.name)) for field in fields if (bits := field.bits))
        shared: set[str | None] = set()
        furthest_stop, furthest_name = 0, ""
        for start, stop, name in places:
            if start < furthest_stop:
                shared.update((name, furthest_name))
            if stop > furthest_stop:
                furthest_stop, furthest_name = stop, name
        return shared

    def elements(self) -> list[Layout]:
        """Return a struct's fields, or a field with no name for each of an array's elements."""
        if self.shape != "array":
            return list(self.members)
        (element,) = self.members
        return [element._replace(offset=index * element.size) for index in range(self.length)]


def bits_in(data: bytes, bits: range) -> int:
    """Return these bits of some bytes, as an unsigned number."""
    covering = int.from_bytes(data[bits.start // 8 : (bits.stop + 7) // 8], "little")
    return (covering >> bits.start % 8) & ((1 << len(bits)) - 1)


class Layouts(Protocol):
    """Asks the compiler about the types of one function. The first question about a type may take a compile."""

    library: object  # Functions with the same `library` agree on the definition of each type.

    def of(self, type: Type) -> Layout:
        """Return a type's layout, or raise UnfitError. For a pointer to a struct, it is that of the struct."""

    def resolved_target(self, type: Type) -> str:
        """Return the name of a pointer's target, with every typedef resolved."""
