"""Reads a folder that Triton-Ascend captured. Its JSON lacks the arguments' layout, which launcher.cpp has."""

from __future__ import annotations

import math
import os
import re
import struct
from typing import Any

from kilnjit._bindings.scan import NOISE
from kilnjit._call.dtypes import DTYPE_SIZES
from kilnjit._formats.capture import TRITON_MANIFEST_NAME, Argument, Blob, Launch, Manifest, Region, StoredType, View
from kilnjit._formats.text_files import read_json, read_text
from kilnjit._system import paths
from kilnjit.errors import CaptureError

_FORMATS = {
    **{f"int{8 * size}_t": code for size, code in ((1, "b"), (2, "h"), (4, "i"), (8, "q"))},
    **{f"uint{8 * size}_t": code for size, code in ((1, "B"), (2, "H"), (4, "I"), (8, "Q"))},
    "float": "f",
    "double": "d",
    "void*": "Q",
    "int": "i",
    "bool": "?",
}
_OTHER_NAMES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
}
_MEMBER = r"\s*(\w+)\s*(\*?)\s*(\w+)\s+__attribute__\s*\(\(\s*aligned\s*\(\s*(1|2|4|8|16)\s*\)\s*\)\)\s*"


def read(folder: str) -> Manifest | None:
    """Return None if the folder has no capture of Triton-Ascend's."""
    if not os.path.exists(f"{folder}/{TRITON_MANIFEST_NAME}"):
        return None
    info = read_json(f"{folder}/{TRITON_MANIFEST_NAME}")
    code = NOISE.sub(lambda match: " " if match[0][0] in '/"' else match[0], read_text(f"{folder}/launcher.cpp"))
    try:
        return _Reader(folder, info, code).manifest()
    except KeyError as error:
        raise CaptureError(f"{folder}/{TRITON_MANIFEST_NAME} has no {error}.") from None
    except (TypeError, ValueError, OverflowError, struct.error, OSError) as error:
        raise CaptureError(f"{folder} cannot be replayed: {error}.") from None


class _Reader:
    def __init__(self, folder: str, info: dict[str, Any], code: str) -> None:
        self.folder, self.info, self.code = folder, info, code
        self.grid = (info["gridX"], info["gridY"], info["gridZ"])
        if not all(type(count) is int and 0 < count < 2**31 for count in self.grid) or math.prod(self.grid) >= 2**32:
            raise ValueError(f"its grid is {self.grid}")
        self.regions: list[Region] = []
        self.views: list[View] = []

    def manifest(self) -> Manifest:
        head = re.search(r"\b_launch\s*\(([^{;]*)\)\s*\{", self.code)
        body = (
            re.compile(r"struct\s+__attribute__\s*\(\(\s*packed\s*\)\)\s*\{([^}]*)\}").search(self.code, head.end())
            if head
            else None
        )
        if not (head and body):
            raise ValueError("launcher.cpp has no _launch with a packed struct of arguments")
        if "rtKernelLaunchWithFlagV2" in self.code:
            raise ValueError("it is a SIMT kernel, which needs another launch call")
        parameters = re.findall(r"\barg\d+\b", head[1])  # N counts compile-time parameters too, and the JSON does not.
        if len(parameters) != self.info["num_arg"]:
            raise ValueError(
                f"launcher.cpp has {len(parameters)} arguments, but {TRITON_MANIFEST_NAME} has {self.info['num_arg']}"
            )
        arguments, size = list[Argument](), 0
        for text in [*filter(str.strip, body[1].split(";")), None]:
            member = re.fullmatch(_MEMBER, text or "")
            if text and not (member and member[1] + member[2] in _FORMATS):
                raise ValueError(f"launcher.cpp has the member {text.strip()[:80]!r}, which is not understood")
            if padding := -size % (int(member[4]) if member else 8):
                arguments.append(Argument("", "", "value", "00" * padding))
            if member:
                arguments.append(self.argument(member[3], member[1] + member[2], parameters))
            size = sum(len(item.packed) for item in arguments) // 2

        name = str(self.info["packed_metadata"]["kernel_name"])
        file = next((item for item in ("kernel.o", "kernel_reloc.o") if os.path.isfile(f"{self.folder}/{item}")), None)
        binary = Blob(file or "kernel.o", os.path.getsize(f"{self.folder}/{file}") if file else 0, None)
        limit = re.search(r"blockNum\s*=\s*std::min\(blockNum,\s*\(uint32_t\)\s*(\d+)\)", self.code)
        blocks = min(math.prod(self.grid), int(limit[1]) if limit else 2**32)
        signature = f"{name}({', '.join(f'{item.type} {item.name}' for item in arguments if item.name)})"
        memory = tuple(arguments), tuple(self.regions), tuple(self.views)
        nothing = StoredType("none", "void", "void", 0, 1)
        return Manifest(
            name,
            signature,
            "triton",
            str(self.info["mix_mode"]),
            binary,
            name,
            nothing,
            *memory,
            Launch((blocks, 1, 1)),
        )

    def argument(self, member: str, type: str, parameters: list[str]) -> Argument:
        def value(number: Any, name: str = member) -> Argument:
            if type == "float" and abs(number) > 3.4028235677973362e38:  # C++ makes it infinite, and struct refuses.
                number = math.copysign(math.inf, number)
            shown = "null" if type == "void*" and not number else repr(number)
            return Argument(name, type, "value", struct.pack(f"<{_FORMATS[type]}", number).hex(), shown=shown)

        def address(region: Region, name: str = member) -> Argument:
            self.regions.append(region)
            return Argument(name, type, "address", "00" * 8, region=len(self.regions) - 1, shown=f"{region.size} bytes")

        if member in parameters:
            key = f"arg_{parameters.index(member)}"
            given = self.info[key]
            if isinstance(given, dict) != (type == "void*") and given is not None:
                raise ValueError(f"{key} is not the {type} that launcher.cpp has")
            return address(self.tensor(key, given), key) if isinstance(given, dict) else value(given or 0, key)
        if member in ("gridX", "gridY", "gridZ"):
            return value(self.info[member])
        if member == "ffts_addr":
            return Argument(member, type, "ffts", "00" * 8, shown="the device's")
        if member == "syncBlockLock":
            count = re.search(r"\bsyncBlockLockSize\s*=\s*(\d+)\s*\*", self.code)
            first = re.search(r"\blockInitData\s*\(\s*\d+\s*,\s*(-?\d+)", self.code)
            fill = struct.pack("<q", int(first[1]) if first else 0).hex()
            return address(Region("npu", 8 * int(count[1]), fill=fill)) if count else value(0)
        if member == "workspace_addr":
            each = re.search(r"\btotalWorkSpaceSize\s*=\s*(\d+)\s*\*", self.code)
            return address(Region("npu", int(each[1]) * math.prod(self.grid))) if each else value(0)
        raise ValueError(f"launcher.cpp passes {member}, which kilnjit cannot supply")

    def tensor(self, key: str, given: dict[str, Any]) -> Region:
        dtype = str(given["dtype"]).strip("\"'").removeprefix("torch.")
        dtype, shape, file = _OTHER_NAMES.get(dtype, dtype), tuple(given["shape"]), str(given["filename"])
        if dtype not in DTYPE_SIZES or not all(type(count) is int and count >= 0 for count in shape):
            raise ValueError(f"{key} has the dtype {dtype!r} and the shape {list(shape)}")
        if not paths.is_inside(file):
            raise ValueError(f"the path {file!r} leads out of the capture")
        itemsize, size = DTYPE_SIZES[dtype], os.path.getsize(f"{self.folder}/{file}")
        if size != itemsize * math.prod(shape):
            raise ValueError(
                f"{file} has {size} bytes, but {dtype} {list(shape)} has {itemsize * math.prod(shape)}. "
                "The tensor was a view, and its offset and strides were not saved"
            )
        strides = tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        self.views.append(View(key, len(self.regions), 0, dtype, itemsize, shape, strides, True))
        return Region("npu", size, input=Blob(file, size, None))
