"""Adds to a sandboxed call the memory that it uses indirectly: global variables, and what stored pointers point to."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit import _devices
from kilnjit._cpp.host_image import Definition, HostImage
from kilnjit._devices.device import MemoryRange
from kilnjit._model import template_args
from kilnjit._model.formats.capture import ALIGNMENT, NoteKind, Region, View
from kilnjit._model.signature import ADDRESS_SIZE
from kilnjit._sandbox.capture import phantoms
from kilnjit._sandbox.capture.base_snapshot import BaseSnapshot
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX, VARIABLE_PREFIX
from kilnjit._sandbox.host_variables import LiveVariable
from kilnjit._sandbox.manifests import arguments_and_fields
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._system import elf
from kilnjit._variables.images import image_of
from kilnjit._variables.instance import Instance, has_variables
from kilnjit.errors import CaptureError

_MAX_TABLE_BYTES = 1 << 20  # A larger array is not searched for addresses.
_PLAUSIBLE_ADDRESSES = range(1 << 32, 1 << 56)
_MAX_MISSES = 64  # After this many address-like words prove to be unmapped, stop searching the array.
_HOST_REACH_BYTES = 64 << 20  # A host mapping can be a whole heap, so save at most this much past the last pointer.


class Pointer(NamedTuple):
    """An address that is stored in one region and points into a region of the same call."""

    region: int
    offset: int
    to_region: int
    to_offset: int


class _StoredAddress(NamedTuple):
    table: View
    offset: int  # Byte offset of the stored address in the table's region.
    address: int
    allocation: MemoryRange


def stored_addresses(staged: BaseSnapshot) -> list[_StoredAddress]:
    """Scan the call's arrays and variables for 64-bit words that are valid addresses in this process."""
    views = [view for view in staged.manifest.views if view.region not in staged.filled_regions]
    return staged.device.within(lambda: [stored for view in views for stored in _addresses_in(view, staged)])


def note_stored_addresses(staged: BaseSnapshot) -> None:
    """Note the arrays that hold addresses, for a call whose addresses are not followed."""
    tables = {stored.table.name for stored in stored_addresses(staged)}
    for name in sorted(tables - staged.may_hold_addresses):
        staged.note(NoteKind.UNFOLLOWED, f"{name} holds addresses, which were not followed.")


def follow_addresses(staged: StagedCall) -> tuple[Pointer, ...]:
    """Add a region for each allocation that a stored address points into, unless the address has a region already."""
    found = stored_addresses(staged)
    by_allocation: dict[MemoryRange, list[_StoredAddress]] = {}
    for stored in found:
        if not staged.place_of(stored.address):
            by_allocation.setdefault(stored.allocation, []).append(stored)
    for number, ((memory, base, size), group) in enumerate(by_allocation.items()):
        start = min(stored.address for stored in group)
        end = base + size
        if memory == "host":
            end = min(end, max(stored.address for stored in group) + _HOST_REACH_BYTES)
        dtypes = {_pointee(stored.table, staged) for stored in group}
        dtype = dtypes.pop() if len(dtypes) == 1 else "other"
        name = f"{RAW_PREFIX}{group[0].table.name}.{number}"
        staged.add_region(name, Region(memory, end - start, start % ALIGNMENT), start, dtype)
    places = [(stored, staged.place_of(stored.address)) for stored in found]
    return tuple(Pointer(stored.table.region, stored.offset, *place) for stored, place in places if place)


def add_host_variables(staged: StagedCall) -> None:
    """Add a region for each global that a host function may use."""
    for variable in reached_variables(staged):
        # A function's own static may be an "is configured" flag, which must start as false in the sandbox.
        if variable.is_local:
            continue
        if not variable.region.symbol:
            raise CaptureError(f"it uses the thread-local variable {variable.name}, which another process lacks")
        staged.add_region(VARIABLE_PREFIX + variable.name, variable.region, variable.address)


def reached_variables(staged: StagedCall) -> Iterator[LiveVariable]:
    """Yield each variable that a host function may use. `Region.symbol` is the variable's offset in the .so."""
    recipe, artifact, entry = staged.origin
    if staged.manifest.launch or not has_variables(artifact):
        return
    state = staged.callable._program.state
    instances = [item for item in state.with_variables if item.is_host_code]
    own = next(item for item in instances if item.artifact.binary == artifact.binary)
    image = image_of(recipe, artifact)
    reached = image.reached_by(entry)
    users = {variable.symbol for variable in artifact.report.variables if variable.is_state}
    functions = [node for node, symbol in image.symbol_at.items() if symbol.type == elf.FUNCTION]
    reached_by_others = image.reached_from(node for node in functions if node not in reached)

    for variable in image.variables:
        symbol = image.name_of(variable.node).replace("_ZGV", "_Z", 1)  # Treat a static's init flag as the static.
        if variable.node not in reached or symbol not in users:
            continue
        is_local = symbol.startswith("_ZZ") and variable.node not in reached_by_others
        if variable.is_thread_local:
            yield LiveVariable(variable.name, Region("host", variable.size), 0, bytes(variable.size), is_local)
            continue
        address = _address_of(variable, [item for item in instances if item.meaning == own.meaning])
        region = Region("host", variable.size, symbol=str(variable.node))
        yield LiveVariable(
            variable.name, region, address, image.elf.value(image.symbol_at[int(variable.node)]), is_local
        )

    if image.device_variables:
        with staged.callable._mirror.around(is_direct=False):  # Syncs the binaries' copies of device variables.
            names = {use.variable for use in state.sharing.uses_of_function(own, entry)}
        for variable in image.device_variables:
            look_up = functools.partial(own.library.device_variable, int(variable.node))
            if variable.name in names and (place := staged.device.within(look_up)):
                region = Region(_devices.for_recipe(recipe).memory, variable.size, symbol=str(variable.node))
                yield LiveVariable(variable.name, region, place[0], initial=None, is_local=False)


def _address_of(variable: Definition, instances: list[Instance]) -> int:
    """Return a variable's address. If several of a library's binaries define it, all use the first one's definition."""

    def alike(image: HostImage) -> Iterator[Definition]:
        return (item for item in image.variables if (item.name, item.unit) == (variable.name, variable.unit))

    images = ((instance, image_of(instance.recipe, instance.artifact)) for instance in instances)
    return next(instance.library.base + int(item.node) for instance, image in images for item in alike(image))


def _addresses_in(view: View, staged: BaseSnapshot) -> Iterator[_StoredAddress]:
    start, size = view.span
    span = staged.span(view.region).part(start, size - size % ADDRESS_SIZE)
    is_of_words = view.dtype in ("int64", "uint64", "address", "record") or view.name.startswith(VARIABLE_PREFIX)
    may_be_table = is_of_words or view.name in staged.may_hold_addresses
    if not (may_be_table and 0 < span.size <= _MAX_TABLE_BYTES and phantoms.has_memory(span.address)):
        return
    staged.device.synchronize()
    allocation = None
    misses = 0
    for index, word in enumerate(memoryview(span.read().raw).cast("Q")):
        if word not in _PLAUSIBLE_ADDRESSES or misses == _MAX_MISSES:
            continue
        if not (allocation and 0 <= word - allocation.start < allocation.size):
            allocation = staged.device.allocation_around(word)
        if allocation:
            yield _StoredAddress(view, start + index * ADDRESS_SIZE, word, allocation)
        else:
            misses += 1


def _pointee(table: View, staged: StagedCall) -> str:
    """Return the dtype that a pointer table points to, such as float32 for `float**`, or "other" if unknown."""
    arguments = arguments_and_fields(staged.manifest)
    type = next((argument.type for argument in arguments if argument.name == table.name), "")
    match = re.fullmatch(r"([^*]+)\*\s*\*", re.sub(r"\bconst\b", "", type))
    dtype_names = staged.callable._program.backend.dtype_names
    return (match and template_args.dtype_of(match[1].strip(), dtype_names)) or "other"
