"""Reads and writes one cache entry: a folder with `manifest.json`, the binary and, for kernels, `kernel.ptx`."""

import errno
import json
import os
import re
from typing import Any, NamedTuple

from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import report as report_format
from kilnjit._system.hashing import digest

FORMAT = 5
MANIFEST = "manifest.json"
PTX = "kernel.ptx"
ATTACHMENT = "attachment"  # An optional large file, such as a precompiled header. It is never fsynced.
# An entry's folder name is a digest of its inputs, plus a suffix such as "-1" if an unusable entry is in the way.
FOLDER_NAME = r"[0-9a-f]{16}(-\d)?"

# A manifest is one JSON object. Its first line has a fixed length, and holds the checksum of the remaining lines.
_HEAD = b'{"format": %d, "checksum": "%s", "entry":\n'
_HEAD_SIZE = len(_HEAD % (FORMAT, b"0" * 32))
_TAIL = b"}\n"
# Matches the start of a manifest of any format, such as `{"format": 2,` or `{"format": "2.1"}`.
_ANY_FORMAT = rb'\s*\{\s*"format":\s*("[^"]*"|\d+)\s*[,}]'


class DamagedError(Exception):
    """One of an entry's files is missing or corrupt."""


class OtherFormatError(Exception):
    """Another version of kilnjit wrote this entry. It is neither used nor touched."""


class EntryInfo(NamedTuple):
    label: str
    reason: str  # Why the entry was built.
    built: float
    seconds: float
    facts: dict[str, str]  # Named strings, such as the flags and the compiler, from which the cache key is hashed.
    files: dict[str, str]  # Maps each file's name to its digest. The binary comes first.
    links: dict[str, str]  # The user's folders at build time. Used only in messages.
    report: dict[str, Any]
    inputs: dict[str, str]


def read_manifest(folder: str) -> EntryInfo:
    data = _read(folder, MANIFEST)
    body = data[_HEAD_SIZE:]
    if data == _with_checksum(body):
        return EntryInfo(**json.loads(body[: -len(_TAIL)]))
    version = re.match(_ANY_FORMAT, data)
    if version and version[1] != b"%d" % FORMAT:
        raise OtherFormatError
    raise DamagedError(f"{MANIFEST} fails its checksum")


def read_file(folder: str, info: EntryInfo, name: str) -> bytes:
    data = _read(folder, name)
    if _checksum(name, data) != info.files[name]:
        raise DamagedError(f"{name} fails its checksum")
    return data


def read_artifact(folder: str, info: EntryInfo, links: dict[str, str]) -> Artifact:
    name = next(iter(info.files))
    return Artifact(
        binary=read_file(folder, info, name),
        suffix=os.path.splitext(name)[1],
        report=report_format.from_json(info.report),
        inputs=info.inputs,
        links=links,
        path=f"{folder}/{name}",
        cached=True,
    )


def binary_name(artifact: Artifact) -> str:
    return f"binary{artifact.suffix}"


def copy_attachment(folder: str, path: str) -> None:
    """Hard-link or copy an entry's attachment to `path`, and verify its checksum. The caller must not modify `path`."""
    expected = read_manifest(folder).files.get(ATTACHMENT)
    try:
        found = _link_with_checksum(f"{folder}/{ATTACHMENT}", path)
    except FileNotFoundError:
        raise DamagedError(f"{ATTACHMENT} is missing") from None
    if found != expected:
        os.unlink(path)
        raise DamagedError(f"{ATTACHMENT} fails its checksum")


def _link_with_checksum(source: str, destination: str) -> str:
    import mmap
    import shutil

    try:
        os.link(source, destination)
    except OSError:  # Probably the paths are on different filesystems.
        shutil.copyfile(source, destination)
    with open(destination, "rb") as file:
        is_empty = os.fstat(file.fileno()).st_size == 0  # An empty file cannot be mapped.
        return _checksum(ATTACHMENT, b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def _checksum(name: str, data: Any) -> str:
    """Return a file's checksum. An attachment gets a CRC, since hashing it would take a fifth of the build time."""
    if name != ATTACHMENT:
        return digest(data)
    import zlib

    return f"{zlib.crc32(data):08x}+{len(data)}"


def write(folder: str, artifact: Artifact, info: EntryInfo, attachment: str = "") -> tuple[int, int]:
    """Write an entry into an empty folder and flush it to disk. Return the numbers of bytes and of files written."""
    files = {binary_name(artifact): artifact.binary}
    if artifact.ptx:
        files[PTX] = artifact.ptx
    digests = {name: digest(data) for name, data in files.items()}
    if attachment:
        digests[ATTACHMENT] = _link_with_checksum(attachment, f"{folder}/{ATTACHMENT}")
    files[MANIFEST] = _encode_manifest(info._replace(files=digests))
    descriptors = []
    try:
        for name, data in files.items():
            mode = 0o777 if name.endswith(".out") else 0o666
            descriptor = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            descriptors.append(descriptor)
            with open(descriptor, "wb", closefd=False) as file:
                file.write(data)
        # The files and the folder are flushed together, so that a journalling filesystem commits only once.
        descriptors.append(os.open(folder, os.O_RDONLY))
        for descriptor in descriptors:
            _flush(descriptor)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    attached_bytes = os.path.getsize(attachment) if attachment else 0
    return sum(map(len, files.values())) + attached_bytes, len(digests) + 1


def _encode_manifest(info: EntryInfo) -> bytes:
    fields = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in info._asdict().items())
    text = "{\n" + ",\n".join(fields) + "\n}"
    return _with_checksum(text.encode() + _TAIL)


def _with_checksum(body: bytes) -> bytes:
    return _HEAD % (FORMAT, digest(body).encode()) + body


def _read(folder: str, name: str) -> bytes:
    """Read a file of an entry. Only a missing file counts as damage: other errors, such as ESTALE, propagate."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read()
    except (FileNotFoundError, IsADirectoryError):
        raise DamagedError(f"{name} is missing") from None


def _flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some filesystems do not support fsync. The checksums will still detect a partly written file.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
