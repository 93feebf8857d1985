"""Defines the Handle, which is a pointer that C++ has returned, and checks one that is passed back."""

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

# This matches the words before "Tree" in "const struct Tree*", and the last "*" or "&".
_AROUND_TARGET = r"^((const|volatile|struct|union) )*|( const)? ?[*&]( ?(const|restrict|__restrict(__)?))*$"


class Handle(int):
    """An address that remembers its C++ type, so that it can be passed to a parameter of that type."""

    __slots__ = ()
    _type: ClassVar[Type]
    _is_in_host_memory: ClassVar[bool]
    _resolved_target: ClassVar[Callable[[], str]]
    _layouts: ClassVar[Layouts | None]

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)  # The address means nothing in another process, so its type is dropped.

    def __deepcopy__(self, memo: object) -> Handle:
        return self


def handle_class(
    pointer: Type, entry_kind: EntryKind, resolved_target: Callable[[], str], layouts: Layouts | None = None
) -> type[Handle]:
    """Return the class for pointers of this type, as a function of this kind returns them."""
    attributes = {
        "__slots__": (),
        "_type": pointer,
        "_is_in_host_memory": entry_kind is EntryKind.PLAIN,
        "_resolved_target": staticmethod(resolved_target),
        "_layouts": layouts,
    }
    return type(pointer.text, (Handle,), attributes)


def target_of(pointer: Type) -> str:
    """Return "Tree" for "const Tree*". A C typedef of a pointer is returned as it is."""
    return re.sub(_AROUND_TARGET, "", pointer.text)


def check(handle: type[Handle], wanted: Type, entry_kind: EntryKind, resolved_target: Callable[[], str]) -> None:
    """Raise UnfitError unless C++ would pass a pointer of the handle's type as the wanted one."""
    given = handle._type
    if handle._is_in_host_memory and entry_kind is EntryKind.KERNEL:
        raise UnfitError(f"needs device memory, but got a {given.text} from host code.")
    if given.const and not wanted.const:
        raise UnfitError(f"may be written to, but got a {given.text}. To pass it anyway, use kilnjit.pointer(x).")
    has_same_numbers = given.dtype == wanted.dtype and given.dtype in DTYPE_SIZES
    if wanted.dtype == "void" or has_same_numbers or target_of(given) == target_of(wanted):
        return
    if handle._resolved_target() != resolved_target():
        raise UnfitError(
            f"needs a {wanted.text}, but got a {given.text}. kilnjit.pointer(x) passes the address unchanged. "
            "For a base class, cast it in C++, since the address may differ."
        )
