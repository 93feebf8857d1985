"""Reads a kernel launch that Triton-Ascend has dumped to a folder, and converts it to a kilnjit capture Manifest.

The folder's JSON file contains the argument values. The argument layout has to be parsed from its launcher.cpp.
"""

from __future__ import annotations

import math
import os
import re
import struct
from typing import Any

from kilnjit._cpp.tokens import COMMENT_OR_LITERAL
from kilnjit._model.dtypes import DTYPE_SIZES, contiguous_strides
from kilnjit._model.formats.capture import (
    TRITON_MANIFEST_NAME,
    Argument,
    Blob,
    Launch,
    Manifest,
    Region,
    StoredType,
    View,
)
from kilnjit._model.formats.text_files import read_json, read_text
from kilnjit._system import paths
from kilnjit.errors import CaptureError

# The struct module's format for each C++ type of an argument.
_STRUCT_FORMATS = {
    "int8_t": "b",
    "int16_t": "h",
    "int32_t": "i",
    "int64_t": "q",
    "uint8_t": "B",
    "uint16_t": "H",
    "uint32_t": "I",
    "uint64_t": "Q",
    "float": "f",
    "double": "d",
    "void*": "Q",
    "int": "i",
    "bool": "?",
}
_DTYPE_ALIASES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
}
# Matches `_launch(void* arg0, int32_t arg2) {`, and captures the parameters.
_LAUNCH_FUNCTION = r"\b_launch\s*\(([^{;]*)\)\s*\{"
# Matches `struct __attribute__((packed)) { ... }`, and captures the members.
_PACKED_STRUCT = r"struct\s+__attribute__\s*\(\(\s*packed\s*\)\)\s*\{([^}]*)\}"
# Matches a member such as `void* arg0 __attribute__((aligned(8)))`.
_MEMBER = (
    r"\s*(?P<type>\w+)\s*(?P<star>\*?)\s*(?P<name>\w+)\s+"
    r"__attribute__\s*\(\(\s*aligned\s*\(\s*(?P<alignment>1|2|4|8|16)\s*\)\s*\)\)\s*"
)
# Matches `blockNum = std::min(blockNum, (uint32_t)40)`, and captures the limit.
_BLOCK_LIMIT = r"blockNum\s*=\s*std::min\(blockNum,\s*\(uint32_t\)\s*(\d+)\)"
_STRUCT_ALIGNMENT = 8
_FLOAT32_OVERFLOW = 3.4028235677973362e38  # Anything larger rounds to infinity.
_NULL_POINTER_HEX = "00" * 8


def read(folder: str) -> Manifest | None:
    if not os.path.exists(f"{folder}/{TRITON_MANIFEST_NAME}"):
        return None
    info = read_json(f"{folder}/{TRITON_MANIFEST_NAME}")
    code = _without_comments_and_strings(read_text(f"{folder}/launcher.cpp"))
    try:
        return _Reader(folder, info, code).manifest()
    except KeyError as error:
        raise CaptureError(f"{folder}/{TRITON_MANIFEST_NAME} has no {error}.") from None
    except (TypeError, ValueError, OverflowError, struct.error, OSError) as error:
        raise CaptureError(f"{folder} cannot be replayed: {error}.") from None


def _without_comments_and_strings(code: str) -> str:
    return COMMENT_OR_LITERAL.sub(lambda match: " " if match[0].startswith(("/", '"')) else match[0], code)


def _value_argument(name: str, type: str, number: Any) -> Argument:
    if type == "float" and abs(number) > _FLOAT32_OVERFLOW:  # C++ rounds to infinity; struct.pack would raise.
        number = math.copysign(math.inf, number)
    shown = "null" if type == "void*" and not number else repr(number)
    packed = struct.pack(f"<{_STRUCT_FORMATS[type]}", number)
    return Argument(name, type, "value", packed.hex(), shown=shown)


def _padding(arguments: list[Argument], alignment: int) -> list[Argument]:
    size = sum(len(argument.packed) for argument in arguments) // 2  # `packed` is in hex.
    missing = -size % alignment
    return [Argument("", "", "value", "00" * missing)] if missing else []


class _Reader:
    """Builds a Manifest from the capture's JSON (`info`) and its launcher.cpp (`code`)."""

    def __init__(self, folder: str, info: dict[str, Any], code: str) -> None:
        self.folder = folder
        self.info = info
        self.code = code
        self.grid = (info["gridX"], info["gridY"], info["gridZ"])
        if not all(type(count) is int and 0 < count < 2**31 for count in self.grid) or math.prod(self.grid) >= 2**32:
            raise ValueError(f"its grid {self.grid} is not valid")
        self.regions: list[Region] = []
        self.views: list[View] = []

    def manifest(self) -> Manifest:
        arguments = self._arguments()
        name = str(self.info["packed_metadata"]["kernel_name"])
        binary = self._binary()
        blocks = math.prod(self.grid)
        if limit := re.search(_BLOCK_LIMIT, self.code):
            blocks = min(blocks, int(limit[1]))
        parameters = ", ".join(f"{argument.type} {argument.name}" for argument in arguments if argument.name)
        return Manifest(
            name=name,
            signature=f"{name}({parameters})",
            target="triton",
            device=str(self.info["mix_mode"]),
            binary=binary,
            symbol=name,
            result=StoredType("none", "void", "void", 0, 1),
            arguments=tuple(arguments),
            regions=tuple(self.regions),
            views=tuple(self.views),
            launch=Launch((blocks, 1, 1)),
        )

    def _binary(self) -> Blob:
        for file in ("kernel.o", "kernel_reloc.o"):
            if os.path.isfile(f"{self.folder}/{file}"):
                return Blob(file, os.path.getsize(f"{self.folder}/{file}"), None)
        return Blob("kernel.o", 0, None)

    def _arguments(self) -> list[Argument]:
        """Return the members of the struct that launcher.cpp passes to the kernel, with the padding between them."""
        function = re.search(_LAUNCH_FUNCTION, self.code)
        packed_struct = re.search(_PACKED_STRUCT, self.code[function.end() :]) if function else None
        if not (function and packed_struct):
            raise ValueError("launcher.cpp has no _launch with a packed struct of arguments")
        if "rtKernelLaunchWithFlagV2" in self.code:
            raise ValueError("it is a SIMT kernel, whose launch function, rtKernelLaunchWithFlagV2, is not supported")
        # launcher.cpp's names (arg0, arg2) skip numbers for compile-time parameters. The JSON's keys are consecutive.
        parameters = re.findall(r"\barg\d+\b", function[1])
        if len(parameters) != self.info["num_arg"]:
            raise ValueError(
                f"launcher.cpp has {len(parameters)} arguments, but {TRITON_MANIFEST_NAME} has {self.info['num_arg']}"
            )
        arguments: list[Argument] = []
        for text in packed_struct[1].split(";"):
            if not text.strip():
                continue
            member = re.fullmatch(_MEMBER, text)
            type = member["type"] + member["star"] if member else ""
            if not member or type not in _STRUCT_FORMATS:
                raise ValueError(f"launcher.cpp has the member {text.strip()[:80]!r}, which is not understood")
            arguments += _padding(arguments, int(member["alignment"]))
            if member["name"] in parameters:
                key = f"arg_{parameters.index(member['name'])}"
                arguments.append(self._user_argument(key, type))
            else:
                arguments.append(self._launcher_argument(member["name"], type))
        return arguments + _padding(arguments, _STRUCT_ALIGNMENT)

    def _user_argument(self, key: str, type: str) -> Argument:
        """Return an argument that the kernel's caller passed. Its value is in the JSON under `key`."""
        given = self.info[key]
        is_tensor = isinstance(given, dict)
        is_pointer = type == "void*"
        if given is not None and is_tensor != is_pointer:
            raise ValueError(f"the value of {key} does not match its type in launcher.cpp, {type}")
        if is_tensor:
            return self._address_argument(key, type, self._tensor(key, given))
        return _value_argument(key, type, given or 0)

    def _launcher_argument(self, name: str, type: str) -> Argument:
        """Return an argument that Triton's launcher adds by itself."""
        if name in ("gridX", "gridY", "gridZ"):
            return _value_argument(name, type, self.info[name])
        if name == "ffts_addr":
            return Argument(name, type, "ffts", _NULL_POINTER_HEX, shown="the device's")
        if name == "syncBlockLock":
            region = self._lock_region()
        elif name == "workspace_addr":
            region = self._workspace_region()
        else:
            raise ValueError(f"launcher.cpp passes {name}, which kilnjit cannot supply")
        if region is None:
            return _value_argument(name, type, 0)
        return self._address_argument(name, type, region)

    def _address_argument(self, name: str, type: str, region: Region) -> Argument:
        index = len(self.regions)
        self.regions.append(region)
        return Argument(name, type, "address", _NULL_POINTER_HEX, region=index, shown=f"{region.size} bytes")

    def _lock_region(self) -> Region | None:
        """Return the memory for the kernel's 64-bit locks, or None if the launcher allocates none."""
        count = re.search(r"\bsyncBlockLockSize\s*=\s*(\d+)\s*\*", self.code)
        initial = re.search(r"\blockInitData\s*\(\s*\d+\s*,\s*(-?\d+)", self.code)
        fill = struct.pack("<q", int(initial[1]) if initial else 0)
        if not count:
            return None
        return Region("npu", len(fill) * int(count[1]), fill=fill.hex())

    def _workspace_region(self) -> Region | None:
        """Return the kernel's scratch memory, or None if the launcher allocates none."""
        bytes_per_block = re.search(r"\btotalWorkSpaceSize\s*=\s*(\d+)\s*\*", self.code)
        if not bytes_per_block:
            return None
        return Region("npu", int(bytes_per_block[1]) * math.prod(self.grid))

    def _tensor(self, key: str, given: dict[str, Any]) -> Region:
        """Add a saved tensor to `self.views`, and return its region. The caller must append it to `self.regions`."""
        dtype = str(given["dtype"]).strip("\"'").removeprefix("torch.")
        dtype = _DTYPE_ALIASES.get(dtype, dtype)
        shape = tuple(given["shape"])
        file = str(given["filename"])
        if dtype not in DTYPE_SIZES or not all(type(count) is int and count >= 0 for count in shape):
            raise ValueError(f"{key} has an unknown dtype or an invalid shape: {dtype!r}, {list(shape)}")
        if not paths.is_inside(file):
            raise ValueError(f"the path {file!r} leads out of the capture")
        itemsize = DTYPE_SIZES[dtype]
        size = os.path.getsize(f"{self.folder}/{file}")
        if size != itemsize * math.prod(shape):
            raise ValueError(
                f"{file} has {size} bytes, but {dtype} {list(shape)} has {itemsize * math.prod(shape)}. "
                "The tensor was a view, and its offset and strides were not saved"
            )
        strides = contiguous_strides(shape, itemsize)
        self.views.append(View(key, len(self.regions), 0, dtype, itemsize, shape, strides, written=True))
        return Region("npu", size, input=Blob(file, size, None))
