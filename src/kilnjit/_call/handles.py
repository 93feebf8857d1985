"""Defines Handle, a typed pointer returned by C++, and checks its type when it is passed back to C++."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from kilnjit._call.plan import EntryKind
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import Type
from kilnjit.errors import UnfitError

if TYPE_CHECKING:
    from kilnjit._model.layout import Layouts

# Matches everything but "Tree" in "const struct Tree*": leading keywords, and the last "*" or "&" with its qualifiers.
_AROUND_POINTEE = r"^((const|volatile|struct|union) )*|( const)? ?[*&]( ?(const|restrict|__restrict(__)?))*$"


class Handle(int):
    """An address that remembers its C++ type, so that it can be passed to a parameter of that type."""

    __slots__ = ()
    _type: ClassVar[Type]
    _is_in_host_memory: ClassVar[bool]
    _resolved_pointee: ClassVar[Callable[[], str]]
    _layouts: ClassVar[Layouts | None]

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # Pickle as a plain int: the address means nothing in another process.

    def __deepcopy__(self, memo: object) -> Handle:
        return self


def handle_class(
    pointer: Type, entry_kind: EntryKind, resolved_pointee: Callable[[], str], layouts: Layouts | None = None
) -> type[Handle]:
    """Return a Handle subclass for a pointer type. `resolved_pointee()` names the pointee, with typedefs resolved."""
    attributes = {
        "__slots__": (),
        "_type": pointer,
        "_is_in_host_memory": entry_kind is EntryKind.PLAIN,
        "_resolved_pointee": staticmethod(resolved_pointee),
        "_layouts": layouts,
    }
    return type(pointer.text, (Handle,), attributes)


def pointee_of(pointer: Type) -> str:
    """Return "Tree" for "const Tree*". A C typedef of a pointer is returned unchanged."""
    return re.sub(_AROUND_POINTEE, "", pointer.text)


def check(handle: type[Handle], wanted: Type, entry_kind: EntryKind, resolved_pointee: Callable[[], str]) -> None:
    """Raise UnfitError unless C++ would convert the handle's pointer type to the wanted one without a cast."""
    given = handle._type
    if handle._is_in_host_memory and entry_kind is EntryKind.KERNEL:
        raise UnfitError(f"needs device memory, but got a {given.text} from host code.")
    if given.const and not wanted.const:
        raise UnfitError(f"may be written to, but got a {given.text}. To pass it anyway, use kilnjit.pointer(x).")
    has_same_numbers = given.dtype == wanted.dtype and given.dtype in DTYPE_SIZES
    if wanted.dtype == "void" or has_same_numbers or pointee_of(given) == pointee_of(wanted):
        return
    if handle._resolved_pointee() != resolved_pointee():
        raise UnfitError(
            f"needs a {wanted.text}, but got a {given.text}. kilnjit.pointer(x) passes the address unchanged. "
            "For a base class, cast it in C++, since the address may differ."
        )
