"""Temporary files that this process shares with its sandbox process. They are unlinked, so they vanish at exit."""

from __future__ import annotations

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, Self

from kilnjit._model.formats.capture import Blob
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._system import settings
from kilnjit.errors import CaptureError


class Spool:
    def __init__(self) -> None:
        self.folder = f"/proc/{os.readlink('/proc/self')}/fd"  # Each file here is named by its descriptor.
        self._parent = next(path for path in (*settings.read().temp_folders, ".") if os.access(path, os.W_OK))
        self._files: dict[str, BinaryIO] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for name in list(self._files):
            self.delete(name)

    @contextlib.contextmanager
    def new_file(self) -> Iterator[tuple[str, BinaryIO]]:
        """Yield a new file's name in `folder`, and the file to write."""
        try:
            file = tempfile.TemporaryFile(dir=self._parent, buffering=0)  # noqa: SIM115
            name = str(file.fileno())
            self._files[name] = file
            with open(file.fileno(), "wb", closefd=False) as buffered:
                yield name, buffered
        except OSError as error:
            problem = f"the call's arrays cannot be copied to {self._parent}: {error.strerror}"
            raise CaptureError(f"{problem}. Set TMPDIR to use another folder.") from None

    def new_path(self) -> str:
        """Return the path of a new, empty file. Other processes can open it too."""
        with self.new_file() as (name, _):
            return f"{self.folder}/{name}"

    def write(self, data: bytes) -> Blob:
        with self.new_file() as (name, file):
            file.write(data)
        return Blob(name, len(data), zlib.crc32(data))

    def save(self, span: Span, offset: int = 0) -> Blob:
        """Write memory to a new file, starting at byte `offset` of the file."""
        with self.new_file() as (name, file):
            file.seek(offset)
            span.device.within(lambda: transfer.write(span, file))
        return Blob(name, offset + span.size, crc32=None)

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        with open(os.path.join(self.folder, name), "rb") as file:
            file.seek(offset)
            return file.read(size)

    def delete(self, name: str) -> None:
        with self._files.pop(name) as file:
            file.truncate(0)  # Closing alone would not free the space if a forked child has the file open too.
