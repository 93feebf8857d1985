"""Decides which of a host library's variables go to the sandbox with a checked call.

Plain values travel. An address would mean nothing in another process. A flag or a function's own static often says
"this process is set up already", which must start as false there. Those are left *unsaved*.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._model.formats.capture import NoteKind, Region
from kilnjit._model.signature import ADDRESS_SIZE
from kilnjit._sandbox.capture.base_snapshot import BaseSnapshot
from kilnjit._sandbox.capture.snapshot import VARIABLE_PREFIX, fresh_state_note
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._variables.instance import may_be_address

_DL_INFO_BYTES = 4 * ADDRESS_SIZE

_libc = ctypes.CDLL(None)


class LiveVariable(NamedTuple):
    name: str
    region: Region  # Its `symbol` lets another process find the variable. It is "" for a thread-local variable.
    address: int
    initial: bytes | None  # The value in the binary. None for a variable on a device.
    is_local: bool  # It is a function's own static variable.


def holds_address(value: bytes) -> bool:
    return any(_addresses_in(value))


def holds_heap_address(value: bytes) -> bool:
    """Ignore addresses within libraries, which a short string, an undefined tensor or a virtual class holds."""
    description = ctypes.create_string_buffer(_DL_INFO_BYTES)
    return any(not _libc.dladdr(ctypes.c_void_p(address), description) for address in _addresses_in(value))


def _addresses_in(value: bytes) -> Iterator[int]:
    size = len(value)
    words = memoryview(value)[: size - size % ADDRESS_SIZE].cast("Q")
    return filter(may_be_address, set(words))


def carry(snapshot: BaseSnapshot, variables: Sequence[LiveVariable]) -> None:
    """Add a region for each changed variable that can travel, and note the others. Call this within the device."""
    if any(variable.initial is None for variable in variables):
        snapshot.device.finish()
    values = {variable: _value_of(variable, snapshot) for variable in variables}
    changed = [variable for variable, value in values.items() if value != variable.initial]
    with_addresses = [item for item in changed if not item.region.symbol or holds_address(values[item])]
    # A plain value may describe what a pointer leads to, as a buffer's capacity does. So it cannot travel alone.
    has_global_pointer = any(holds_heap_address(values[item]) for item in with_addresses if not item.is_local)

    unsaved = []
    for variable in changed:
        may_mislead = variable.is_local or variable.region.size == 1 or has_global_pointer
        if variable in with_addresses or (may_mislead and variable.initial is not None):
            unsaved.append(variable)
        else:
            snapshot.add_region(VARIABLE_PREFIX + variable.name, variable.region, variable.address)
    if unsaved:
        snapshot.manifest = snapshot.manifest._replace(unsaved=tuple(variable.region for variable in unsaved))
        names = dict.fromkeys(variable.name.removeprefix("guard variable for ") for variable in unsaved)
        snapshot.note(NoteKind.FRESH_STATE, fresh_state_note(list(names)))


def _value_of(variable: LiveVariable, snapshot: BaseSnapshot) -> bytes:
    size = variable.region.size if variable.address else 0
    return Span(snapshot.device, variable.region.memory, variable.address, size).read().raw
