"""Describes a call's arguments for a *capture* (a call saved for replay), and lists the arrays that they point to."""

from __future__ import annotations

import ctypes
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kilnjit import _core, _devices
from kilnjit._call import callbacks
from kilnjit._call.exporters import is_array
from kilnjit._call.plan import dlpack_kind
from kilnjit._devices.device import Device
from kilnjit._model import numbers
from kilnjit._model.dtypes import contiguous_strides
from kilnjit._model.formats.capture import Argument, NoteKind, TensorMap, View
from kilnjit._model.signature import ADDRESS_SIZE, Field, Signature, Type
from kilnjit.errors import CaptureError

_BYREF_TYPE = type(ctypes.byref(ctypes.c_int()))
_STARTS_WITH_ADDRESS = ("pointer", "tensor", "span", "encoded")


class Array(NamedTuple):
    """An array as the C++ core describes it. The field names must match native/python/inspection.cpp."""

    address: int
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: str
    device: int
    map: TensorMap | None

    @property
    def is_contiguous(self) -> bool:
        pairs = zip(self.shape, self.strides, contiguous_strides(self.shape, self.itemsize), strict=True)
        return all(stride == dense for size, stride, dense in pairs if size > 1)

    def view(self, name: str = "", written: bool = False) -> View:
        """Return the array as a View that has no region yet, so its `offset` is the array's absolute address."""
        return View(name, 0, self.address, self.dtype, self.itemsize, self.shape, self.strides, written)


class UnplacedView(NamedTuple):
    """An array that has not been assigned to a memory region yet."""

    view: View  # `view.offset` is still an absolute address.
    memory: str


def describe(value: object) -> Array | None:
    """Return the address and layout of an array, or None if the value is not an array."""
    fields = _core.describe(value)
    if fields is None:
        return None
    fields["memory"] = _devices.memory_named_by(fields.pop("device_type"))
    if fields["map"]:
        fields["map"] = TensorMap(**fields["map"])
    if fields["strides"] is None:
        fields["strides"] = contiguous_strides(fields["shape"], fields["itemsize"])
    return Array(**fields)


class ArgumentReader:
    def __init__(self, device: Device, is_kernel: bool, note: Callable[[NoteKind, str], None]) -> None:
        self._device = device
        self._is_kernel = is_kernel
        self.note = note
        self.views: list[UnplacedView] = []
        self.may_hold_addresses: set[str] = set()  # Names of the arrays whose elements may be pointers.
        self._string_buffers: list[object] = []  # Copies of string arguments, kept alive until they are saved.

    def read(self, declared: Signature, planned: Signature, given: Sequence[tuple[Any, bytes]]) -> list[Argument]:
        """Describe each argument. `given` has (value, packed bytes) per parameter, then per `planned.fields` item."""
        count = len(declared.types)
        struct_sizes = dict(planned.struct_sizes)
        given_fields = list(zip(planned.fields, given[count:], strict=False))
        arguments = []
        for index, type in enumerate(declared.types):
            name = declared.label(index)
            value, packed = given[index]
            if index not in struct_sizes or not isinstance(value, dict | tuple | list | int):
                arguments.append(self._describe_argument(name, type, value, packed))
                continue
            own_fields = [(field, *pair) for field, pair in given_fields if field.owner == index]
            if type.kind == "record":
                arguments.append(self._describe_struct(name, type, packed, own_fields))
            elif self._is_kernel or any(any(field_bytes) for _, _, field_bytes in own_fields):
                raise CaptureError(f"{name} points to a struct, built by kilnjit, that holds addresses or is on a GPU")
            else:
                memory = (ctypes.c_uint8 * struct_sizes[index]).from_address(int.from_bytes(packed, "little"))
                arguments.append(self._describe_argument(name, type._replace(dtype="byte"), memory, packed))
        return arguments

    def _describe_struct(
        self, name: str, type: Type, packed: bytes, given_fields: Sequence[tuple[Field, Any, bytes]]
    ) -> Argument:
        """Describe a struct that was passed field by field. Zero its addresses, since they differ in each run."""
        stable_bytes = bytearray(packed)
        fields = []
        for field, value, field_bytes in given_fields:
            # A field with no value is null, is inside a nested struct given as bytes, or is an unset union member.
            if value is None:
                if any(field_bytes):
                    self.note(NoteKind.UNFOLLOWED, f"{field.label} may hold an address, which was not followed.")
                continue
            described = self._describe_argument(field.label, field.type, value, field_bytes)
            fields.append(described._replace(place=field.offset))
            stable_bytes[field.offset : field.offset + len(field_bytes)] = bytes(len(field_bytes))
        shown = f"{len(packed)} bytes"
        return Argument(name, type.text, "value", stable_bytes.hex(), type.align, shown=shown, fields=tuple(fields))

    def _describe_argument(self, name: str, type: Type, value: Any, packed: bytes) -> Argument:
        """Describe one argument. An address outside every known array gets the kind "raw", for Snapshot to resolve."""
        if dlpack_kind(type) and is_array(getattr(value, "value", value)):
            raise CaptureError(f"{name} is a DLTensor, whose shape and strides cannot be saved for a replay")
        align = ADDRESS_SIZE if type.kind in _STARTS_WITH_ADDRESS else type.align
        if type.kind == "encoded":
            packed = packed[:ADDRESS_SIZE]
            if _holds_addresses(type):
                self.note(NoteKind.UNFOLLOWED, f"the elements of {name} may hold addresses, which were not followed.")
        if type.kind in numbers.NUMBER_KINDS and (value is None or isinstance(value, str)):
            value = numbers.unpack(type, packed)  # A default argument, or the name of an enumerator.
        argument = Argument(name, type.text, "value", packed.hex(), align)
        if isinstance(value, _core.pointer | _core.strided):
            value = value.value
        if type.kind == "record":
            if type.align >= ADDRESS_SIZE and any(packed):
                self.note(NoteKind.UNFOLLOWED, f"{name} is a struct. If it holds addresses, they were not followed.")
            return argument._replace(shown=f"{len(packed)} bytes")
        if type.kind == "integer":
            return argument._replace(shown=reprlib.repr(value), integer=int(value))
        if type.kind not in (*_STARTS_WITH_ADDRESS, "tensor_map", "stream"):
            return argument._replace(shown=reprlib.repr(value))

        address = int.from_bytes(packed[:ADDRESS_SIZE], "little")
        if type.kind in ("pointer", "span") and not address and value is not _core.CURRENT_STREAM:
            return argument._replace(shown="null")
        if type.dtype == "function" and callbacks.is_callback(address):
            raise CaptureError(f"{name} is a Python function, which a replay could not call")
        if value is None and type.dtype == "char" and type.const:
            value = ctypes.string_at(address)  # The C++ default argument was used, so read the string from memory.
        if array := self._array_behind(type, value, address):
            self._add_array(name, type, array)
            if array.map:
                return argument._replace(kind="tensor_map", map=array.map)
            return argument._replace(kind="address")
        if _gets_stream(name, type, value):
            if value is not _core.CURRENT_STREAM:
                self._device.note_stream_argument(address)
            return argument._replace(kind="stream", packed=bytes(ADDRESS_SIZE).hex(), shown="a stream")
        return argument._replace(kind="raw", offset=address)

    def _array_behind(self, type: Type, value: Any, address: int) -> Array | None:
        """Return the array that an argument points to, or None for a stream or for memory of unknown size."""
        if type.kind == "stream" or isinstance(value, ctypes._Pointer):
            return None
        if isinstance(value, str | ctypes.c_char_p) or (
            isinstance(value, bytes) and type.dtype == "char" and type.kind != "span"
        ):
            text: Any = value.encode() if isinstance(value, str) else getattr(value, "value", value)
            buffer = ctypes.create_string_buffer(text)  # This copy includes the final NUL.
            self._string_buffers.append(buffer)
            return describe(buffer)
        array = describe(getattr(value, "_obj", None) if isinstance(value, _BYREF_TYPE) else value)
        if array is None or array.address == address or array.map:
            return array
        # C++ got an address other than the array's own. For pinned memory, that is the same array's device address.
        is_pinned = array.memory == "host" and self._is_kernel and not isinstance(value, ctypes.c_void_p)
        return array if is_pinned else None

    def _add_array(self, name: str, type: Type, array: Array) -> None:
        holds_structs = type.dtype in ("struct", "object", "library_class") and not array.map
        structs_may_hold_addresses = holds_structs and type.align >= ADDRESS_SIZE
        if structs_may_hold_addresses or "address" in (array.dtype, type.dtype):
            self.may_hold_addresses.add(name)
            self.note(NoteKind.UNFOLLOWED, f"the elements of {name} may hold addresses, which were not followed.")
        self.views.append(UnplacedView(array.view(name, written=not type.const), array.memory))


def _gets_stream(name: str, type: Type, value: object) -> bool:
    """Say whether the argument is a stream. A void* parameter of any name also accepts a stream object."""
    is_stream_object = type.dtype == "void" and not isinstance(value, int) and describe(value) is None
    return is_stream_object or type.is_stream(name)


def _holds_addresses(container: Type) -> bool:
    if container.kind == "encoded":
        return any(map(_holds_addresses, container.elements))
    return container.kind == "pointer" or (container.kind == "record" and container.align >= ADDRESS_SIZE)
