"""One entry on disk: a folder with `manifest.json`, the binary and, for kernels, `kernel.ptx`."""

import json
import os
import re
from typing import Any, NamedTuple

from kilnjit._formats import report as report_format
from kilnjit._recipe.artifact import Artifact
from kilnjit._system.hashing import digest

FORMAT = 3
MANIFEST, PTX = "manifest.json", "kernel.ptx"
NAME = r"[0-9a-f]{16}(-\d)?"
_HEAD = b'{"format": %d, "checksum": "%s", "entry":\n'
_HEAD_SIZE = len(_HEAD % (FORMAT, b"0" * 32))


class DamagedError(Exception):
    """A file of an entry is not as it was written."""


class OtherFormatError(Exception):
    """Another version of kilnjit wrote this entry. It is neither used nor touched."""


class Manifest(NamedTuple):
    label: str
    reason: str  # Why it was built.
    built: float
    seconds: float
    facts: dict[str, str]  # What its key is made from.
    files: dict[str, str]  # Each file's digest. The binary comes first.
    links: dict[str, str]  # Where it was built; for explanations only.
    report: dict[str, Any]
    inputs: dict[str, str]


def _sealed(body: bytes) -> bytes:
    return _HEAD % (FORMAT, digest(body).encode()) + body


def _read(folder: str, name: str) -> bytes:
    """Other errors than a missing file, such as ESTALE, say nothing about the entry and pass through."""
    try:
        with open(os.path.join(folder, name), "rb") as file:
            return file.read()
    except (FileNotFoundError, IsADirectoryError):
        raise DamagedError(f"{name} is missing") from None


def read_manifest(folder: str) -> Manifest:
    data = _read(folder, MANIFEST)
    if data == _sealed(data[_HEAD_SIZE:]):
        return Manifest(**json.loads(data[_HEAD_SIZE:-2]))
    version = re.match(rb'\s*\{\s*"format":\s*("[^"]*"|\d+)\s*[,}]', data)
    if version and version[1] != b"%d" % FORMAT:
        raise OtherFormatError
    raise DamagedError(f"{MANIFEST} fails its checksum")


def read_file(folder: str, manifest: Manifest, name: str) -> bytes:
    data = _read(folder, name)
    if digest(data) != manifest.files[name]:
        raise DamagedError(f"{name} fails its checksum")
    return data


def read_artifact(folder: str, manifest: Manifest, links: dict[str, str]) -> Artifact:
    name = next(iter(manifest.files))
    binary, report = read_file(folder, manifest, name), report_format.from_json(manifest.report)
    return Artifact(binary, os.path.splitext(name)[1], report, manifest.inputs, links, None, f"{folder}/{name}", True)


def binary_name(artifact: Artifact) -> str:
    return f"binary{artifact.suffix}"


def write(folder: str, artifact: Artifact, manifest: Manifest) -> tuple[int, int]:
    """Fill an empty folder and flush it to disk. Returns the bytes and files written."""
    files = {binary_name(artifact): artifact.binary, **({PTX: artifact.ptx} if artifact.ptx else {})}
    manifest = manifest._replace(files={name: digest(data) for name, data in files.items()})
    fields = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in manifest._asdict().items())
    files[MANIFEST] = _sealed(("{\n" + ",\n".join(fields) + "\n}}\n").encode())
    descriptors = []
    try:
        for name, data in files.items():
            mode = 0o777 if name.endswith(".out") else 0o666
            descriptors.append(os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
            with open(descriptors[-1], "wb", closefd=False) as file:
                file.write(data)
        # Flushed together, so that a journalling filesystem commits once.
        descriptors.append(os.open(folder, os.O_RDONLY))
        for descriptor in descriptors:
            _flush(descriptor)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)
    return sum(map(len, files.values())), len(files)


def _flush(descriptor: int) -> None:
    import errno

    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot. The checksums cover them.
            raise
