"""Describes a C++ type's structure, as reported by the compiler: its fields, enumerators or function parameters."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from kilnjit._model.signature import Type


class Layout(NamedTuple):
    """A type, or a field of a type. Layouts are stored on disk, so any attribute added here needs a default."""

    type: Type
    # "struct", "array", "enum", "function" (a function pointer), or "" for any other type.
    shape: str = ""
    # For a struct: the fields, inherited ones first. For an array: a single item, the element type. For a function: the
    # result, followed by the parameters.
    members: tuple[Layout, ...] = ()
    length: int = 0  # The number of an array's elements.
    enumerators: tuple[tuple[str, int], ...] = ()
    # For a pointer: the name of the pointee type, with every typedef resolved.
    target: str = ""
    problem: str = ""  # If not empty, why the struct's fields are unknown.
    virtual_functions: tuple[str, ...] = ()  # In the order of their first declarations.

    # Only for a field:
    name: str | None = None
    offset: int = 0  # In bytes, from the start of the enclosing struct.
    bit_offset: int = 0  # A bit-field starts at this bit of the byte at `offset`.
    bit_size: int = 0
    is_inherited: bool = False
    # The field's default initialiser: "none", "dependent" (it may use other fields), "empty" (like `{}`, so nested
    # fields keep their own initialisers), or "value" (anything else).
    initializer: str = "none"

    # Only for the outermost struct, T. `initial` is the bytes of `T{}` in hex, if `T{}` is a constant. Pointer values
    # in `T{}` are not known until load time, so they are zeroed in `initial`, and `addresses` lists their offsets.
    initial: str = ""
    addresses: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.type.packed_size

    @property
    def bits(self) -> range:
        """Return the range of bits that this field occupies in the enclosing struct.

        If the field is itself a struct, exclude its tail padding, which [[no_unique_address]] lets another field reuse.
        """
        start = 8 * self.offset + self.bit_offset
        if self.shape == "struct":
            return range(start, start + max((bits.stop for field in self.members if (bits := field.bits)), default=0))
        return range(start, start + (self.bit_size or 8 * self.size))

    def value_in(self, data: bytes) -> int:
        """Extract this field as an unsigned integer from `data`, the bytes of the enclosing struct."""
        return bits_in(data, self.bits)

    def overlaps(self, other: Layout) -> bool:
        """Say whether two fields of one struct share storage, as union members do."""
        return max(self.bits.start, other.bits.start) < min(self.bits.stop, other.bits.stop)

    def union_members(self) -> set[str | None]:
        """Return the names of the struct's fields that overlap another field."""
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
        """Return a struct's fields. For an array, return one unnamed field per element."""
        if self.shape != "array":
            return list(self.members)
        (element,) = self.members
        return [element._replace(offset=index * element.size) for index in range(self.length)]


def bits_in(data: bytes, bits: range) -> int:
    """Extract a range of bits from little-endian `data`, as an unsigned integer."""
    covering = int.from_bytes(data[bits.start // 8 : (bits.stop + 7) // 8], "little")
    return (covering >> bits.start % 8) & ((1 << len(bits)) - 1)


class Layouts(Protocol):
    """Asks the compiler about the types that one function uses. The first request for a type may trigger a compile."""

    library: object  # Identifies the function's library. Within one library, each type has one definition.

    def of(self, type: Type) -> Layout:
        """Return a type's layout, or raise UnfitError. For a pointer to a struct, return the struct's layout."""

    def resolved_target(self, type: Type) -> str:
        """Return the name of a pointer's pointee type, with every typedef resolved."""
