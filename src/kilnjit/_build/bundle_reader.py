"""Serves binaries from a bundle. This needs no compiler, starts no process and writes nothing."""

from __future__ import annotations

import functools
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kilnjit import _backends
from kilnjit._backends.host import toolchain as host
from kilnjit._build import bundle_inputs
from kilnjit._cache import explain
from kilnjit._formats import report as report_format
from kilnjit._formats.bundle import FORMAT, HEAD, READABLE_FORMATS, BundleEntry, entry_from_json, facts_of, folder_of
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state
from kilnjit._system.paths import is_inside
from kilnjit._system.run_paths import with_run_paths
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError

MAX_BYTES, MAX_MEMBER_BYTES, MAX_MEMBERS = 64 << 30, 2 << 30, 1_000_000
_MAX_RELATIVES = 16


class Bundle:
    def __init__(self, path: str) -> None:
        self.path = path
        self._folders: dict[str, list[str]] = {}
        self._seen: dict[object, bytes] = {}
        try:
            self._file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")  # noqa: SIM115  It stays open.
            with zipfile.ZipFile(self._file) as archive:
                members = archive.infolist()
        except OSError as error:
            raise LoadError(f"the bundle {path} cannot be read: {error.strerror}.") from None
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise self._refusal("it is cut short, or is no bundle") from None
        sizes = [member.file_size for member in members]
        if len(members) > MAX_MEMBERS or sum(sizes) > MAX_BYTES or max(sizes, default=0) > MAX_MEMBER_BYTES:
            raise self._refusal(
                f"it is past the limits of {MAX_BYTES >> 30} GiB, {MAX_MEMBERS:,} files and 2 GiB a file"
            )
        for member in members:
            if not is_inside(member.filename):
                raise self._refusal(f"the path {member.filename!r} leads out of it")
            if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
                raise self._refusal("it has been compressed anew")
            self._folders.setdefault(member.filename.rpartition("/")[0], []).append(member.filename)
        self._members = {member.filename: member for member in members}
        head = self._json(HEAD)
        version = head.get("format") if isinstance(head, dict) else None
        if not isinstance(version, int) or version not in READABLE_FORMATS:
            raise self._refusal(f"it has bundle format {version!r}, but this kilnjit reads {FORMAT}. Upgrade it")
        self._version = version
        self.blob = functools.lru_cache(8)(self._blob)
        self._headers = functools.lru_cache(64)(lambda name: dict(self._json(f"blobs/{name}")))

    def _refusal(self, why: str) -> LoadError:
        return LoadError(f"the bundle {self.path} cannot be used: {why}.")

    def _read(self, name: str) -> bytes:
        """With pread, since threads and forked processes share the file's position."""
        if not (member := self._members.get(name)):
            raise self._refusal(f"it has no {name}")
        try:
            lengths = struct.unpack("<HH", os.pread(self._file.fileno(), 4, member.header_offset + 26))
            data = os.pread(self._file.fileno(), member.file_size, member.header_offset + 30 + sum(lengths))
        except (OSError, OverflowError, struct.error):
            data = None
        if data is None or zlib.crc32(data) != member.CRC:
            raise self._refusal(f"{name} is damaged")
        return data

    def _json(self, name: str) -> Any:
        try:
            return json.loads(self._read(name))
        except (ValueError, RecursionError):
            raise self._refusal(f"{name} is damaged") from None

    def _blob(self, name: str) -> bytes:
        return self._read(f"blobs/{name}")

    def _entries(self, folder: str) -> Iterator[BundleEntry]:
        return (entry_from_json(self._json(name), self._version) for name in self._folders.get(folder, ()))

    def choices(self, key: str) -> Iterator[object]:
        return map(self._json, self._folders.get(f"choices/{key}", ()))

    def find(self, recipe: Recipe, settings: Settings) -> Artifact | str:
        """The artifact, or why there is none."""
        try:
            return self._find(recipe, settings)
        except (TypeError, ValueError, AttributeError, LookupError, struct.error):
            raise self._refusal(f"its entry for {recipe.label} is damaged") from None

    def _find(self, recipe: Recipe, settings: Settings) -> Artifact | str:
        links = bundle_inputs.links_of(recipe, settings)
        stored = sorted(self._entries(folder_of(recipe)), key=lambda entry: len(entry.target))
        if not stored:
            return self._why_absent(recipe)
        targets = sorted({name for entry in stored for name in entry.target})
        why = f"has it only for {', '.join(targets)}"
        backend = _backends.get(recipe.backend)
        for entry in stored:
            if not all(backend.covers_target(entry.target, target) for target in recipe.target):
                continue
            if entry.machine != os.uname().machine or (entry.processor and entry.processor != host.processor()):
                why = "has it for another processor"
            elif change := self._change(entry.headers, links) or self._other_environment(entry, recipe, settings):
                why = f"was made before {change}"
            else:
                binary = with_run_paths(self.blob(entry.binary), entry.run_paths, recipe.run_paths)
                report = report_format.from_json(entry.report)
                return Artifact(binary, entry.suffix, report, self._headers(entry.headers), dict(links), cached=True)
        return why

    def _change(self, blob: str, links: Mapping[str, str]) -> str | None:
        state = self._headers(blob)
        compared = bundle_inputs.shipped(state, links)
        mark = (blob, *links.items(), len(compared))
        changed, self._seen[mark] = file_state.first_change(compared, links, self._seen.get(mark, b""))
        if changed:
            return explain.describe_change(changed, state[changed], links)
        stand_in = bundle_inputs.stand_in_for_unshipped(state, compared, links)
        return stand_in and f"{stand_in} took the place of a header whose folder is gone"

    def _other_environment(self, entry: BundleEntry, recipe: Recipe, settings: Settings) -> str:
        if not bundle_inputs.has_anything_to_check(settings):
            return ""
        return bundle_inputs.other_environment(
            recipe, self._headers(entry.headers), self._headers(entry.system), settings
        )

    def _why_absent(self, recipe: Recipe) -> str:
        asked, facts = folder_of(recipe).rpartition("/")[0], facts_of(recipe)
        relatives = [folder for folder in self._folders if folder.startswith(asked)][:_MAX_RELATIVES]
        found = (
            explain.differences(entry.facts, facts, recipe.links)
            for folder in relatives
            for entry in self._entries(folder)
        )
        nearest = min(found, key=len, default=None)
        return f"was made before this: {nearest}" if nearest else "does not have it"


@functools.lru_cache(64)
def _opened(path: str, stamp: bytes) -> Bundle:
    return Bundle(path)


def open_all(paths: Sequence[str]) -> Iterator[Bundle]:
    return (_opened(path, file_state.stamps([path])) for path in paths)


def find(paths: Sequence[str], recipe: Recipe, settings: Settings) -> tuple[Artifact | None, list[str]]:
    misses = []
    for bundle in open_all(paths):
        if isinstance(found := bundle.find(recipe, settings), Artifact):
            return found, []
        misses.append(f"{bundle.path} {found}")
    return None, misses
