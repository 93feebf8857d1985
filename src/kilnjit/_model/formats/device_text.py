"""The format of *device text*: what a binary carries in place of a source's kernels, to compile them at first use.

Installed packages hold this format, so every later kilnjit must read it. One source's device text is:

- MAGIC, and the size of the whole in eight little-endian bytes;
- a line of JSON, the `Summary`, which is all that a cache look-up needs;
- a line of JSON: the path of the compiler that made the text, which is one place to look for that compiler;
- the body, compressed with zlib: a line of JSON, the `DeviceStages`, followed by the pieces of the preprocessed source.
"""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kilnjit._model.recipe import DEVICE_CODE, FROM_DEVICE_TEXT, TEXT_FOLDER, Recipe, Source
from kilnjit._system.hashing import digest
from kilnjit.errors import LoadError

FORMAT = 1
MAGIC = b"kjtext\0\0"
SECTION = ".kilnjit_text"
_SIZE_BYTES = 8
_HEAD_BYTES = len(MAGIC) + _SIZE_BYTES
_ALIGNMENT = 8
# A source's text is nearly the same for every target. Cut it where it enters a header, and store each piece once.
_HEADER_START = re.compile(rb'\n(?=# 1 ")')


class Summary(NamedTuple):
    format: int
    name: str  # The source's file name.
    lang: str
    backend: str
    version: list[int]  # The compiler's version.
    targets: list[str]  # The keys of `DeviceStages.images`.
    digest: str  # The body's digest.


class Image(NamedTuple):
    """How to make the code for one target."""

    ptx: str  # A key of `DeviceStages.cicc`.
    ptxas: list[str]  # ptxas's arguments, or an empty list if the target is PTX.
    fatbinary: str  # fatbinary's argument for this code, up to the file's name.


class DeviceStages(NamedTuple):
    """The device half of nvcc's work for one source. The commands lack their programs."""

    cicc: dict[str, list[str]]  # By the name of the PTX file that the command writes.
    images: dict[str, Image]  # By target. Here `90+PTX` means only the PTX.
    fatbinary: list[str]  # The flags that apply to all targets.
    files: dict[str, str]  # Small files that the commands and the pruner read.
    # The key that selects each kernel, by its symbol. The key is None if the kernel cannot be compiled alone.
    kernels: dict[str, int | None]
    may_prune: bool


class DeviceText(NamedTuple):
    summary: Summary
    compiler: str
    body: bytes

    def recipe(self, symbol: str, target: tuple[str, ...]) -> Recipe:
        """Return the recipe for one kernel, or for all the kernels and variables if `symbol` is empty."""
        summary = self.summary
        source = Source(f"{TEXT_FOLDER}/{summary.name}", summary.lang, _json_line(summary._asdict()))
        return Recipe(
            summary.backend,
            DEVICE_CODE,
            (source,),
            entries=(symbol,) if symbol else (),
            target=target,
            compiler=self.compiler,
            modes=(FROM_DEVICE_TEXT,),
            attachment=self.body,
        )

    def to_bytes(self) -> bytes:
        content = _json_line(self.summary._asdict()) + _json_line(self.compiler) + self.body
        return MAGIC + (_HEAD_BYTES + len(content)).to_bytes(_SIZE_BYTES, "little") + content


def from_bytes(data: bytes) -> DeviceText:
    try:
        summary, compiler, body = data[_HEAD_BYTES:].split(b"\n", 2)
        return DeviceText(read_summary(summary), json.loads(compiler), body)
    except (ValueError, TypeError, KeyError):
        raise LoadError("the device text in this binary is damaged. Install its package again.") from None


def all_in(section: bytes) -> Iterator[DeviceText]:
    """Yield the device texts in the content of a binary's SECTION, where the linker has joined them."""
    start = 0
    while section.startswith(MAGIC, start):
        size = int.from_bytes(section[start + len(MAGIC) : start + _HEAD_BYTES], "little")
        yield from_bytes(section[start : start + size])
        start += size + -size % _ALIGNMENT


def read_summary(line: bytes) -> Summary:
    fields = json.loads(line)
    if fields["format"] != FORMAT:
        raise LoadError(f"the device text has format {fields['format']}, but this kilnjit reads {FORMAT}. Upgrade it.")
    return Summary(**fields)


def pack_body(stages: DeviceStages, texts: Mapping[str, bytes]) -> bytes:
    """Return the body. `texts` holds the preprocessed source for each key of `stages.cicc`."""
    indices: dict[bytes, int] = {}
    pieces = {
        name: [indices.setdefault(piece, len(indices)) for piece in _HEADER_START.split(text)]
        for name, text in texts.items()
    }
    head = {"stages": stages._asdict(), "pieces": pieces, "sizes": list(map(len, indices))}
    return zlib.compress(_json_line(head) + b"".join(indices), level=2)


def unpack_body(recipe: Recipe) -> tuple[DeviceStages, dict[str, bytes]]:
    """Return what `pack_body` was given, for a recipe that `DeviceText.recipe` made."""
    summary = read_summary(recipe.sources[0].text)
    if digest(recipe.attachment) != summary.digest:
        raise LoadError(f"the device text of {summary.name} is damaged. Install its package again.")
    line, _, data = zlib.decompress(recipe.attachment).partition(b"\n")
    head = json.loads(line)
    pieces = []
    start = 0
    for size in head["sizes"]:
        pieces.append(data[start : start + size])
        start += size
    texts = {name: b"\n".join(pieces[index] for index in indices) for name, indices in head["pieces"].items()}
    stages = DeviceStages(**head["stages"])
    return stages._replace(images={target: Image(*image) for target, image in stages.images.items()}), texts


def _json_line(value: Any) -> bytes:
    return json.dumps(value).encode() + b"\n"
