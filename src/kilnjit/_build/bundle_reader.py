"""Looks up prebuilt binaries in a bundle, which is a zip file. Needs no compiler, subprocess or write access."""

from __future__ import annotations

import functools
import json
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kilnjit import _devices, _toolchains
from kilnjit._build import bundle_inputs, bundle_wrappers
from kilnjit._cache import explain
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import bundle as bundle_format
from kilnjit._model.formats import report as report_format
from kilnjit._model.formats.bundle import BundleEntry, facts_of, folder_of
from kilnjit._model.recipe import FROM_DEVICE_TEXT, Recipe
from kilnjit._system import environment, file_state, trust
from kilnjit._system.paths import StrPath, absolute_path, is_inside
from kilnjit._system.run_paths import with_run_paths
from kilnjit._system.settings import ADDED_BUNDLES_VARIABLE, Settings, added_bundles
from kilnjit._toolchains.host import toolchain as host
from kilnjit.errors import LoadError

MAX_BYTES = 64 << 30
MAX_MEMBER_BYTES = 2 << 30
MAX_MEMBERS = 1_000_000
_MAX_RELATED_FOLDERS = 16

# In a zip file, a member's data follows a fixed-size header, a name and an extra field. The header ends with the
# lengths of the name and the extra field.
_ZIP_HEADER_SIZE = 30
_ZIP_LENGTHS_OFFSET = 26


class Bundle:
    """An open bundle. The structure is validated on opening, and each member's CRC when that member is read."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._file = open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb")  # noqa: SIM115  It stays open.
            with zipfile.ZipFile(self._file) as archive:
                members = archive.infolist()
        except OSError as error:
            raise LoadError(f"the bundle {path} cannot be read: {error.strerror}.") from None
        except (zipfile.BadZipFile, ValueError, NotImplementedError):
            raise self._refusal("it is cut short, or is no bundle") from None
        if problem := trust.why_public(path):
            raise self._refusal(f"{problem}. If you trust it, make your own copy or run chmod o-w on it")
        self._check_members(members)
        self._members = {member.filename: member for member in members}
        self._names_by_folder: dict[str, list[str]] = {}
        for member in members:
            folder = member.filename.rpartition("/")[0]
            self._names_by_folder.setdefault(folder, []).append(member.filename)
        self._version = self._read_version()
        self._stamps: dict[object, bytes] = {}
        # A blob is a binary or a list of input files. Template variants often share blobs, so cache the latest few.
        self._blob = functools.lru_cache(8)(lambda name: self._read(f"blobs/{name}"))
        self._json_blob = functools.lru_cache(64)(lambda name: dict(self._json(f"blobs/{name}")))

    def choices(self, key: str) -> Iterator[object]:
        return map(self._json, self._names_by_folder.get(f"choices/{key}", ()))

    def choice_keys(self, prefix: str) -> set[str]:
        return {name.removeprefix("choices/") for name in self._names_by_folder if name.startswith(f"choices/{prefix}")}

    def contents(self) -> list[list[BundleEntry]]:
        """Return one list of entries per recipe. The entries within a list differ in their targets or headers."""
        try:
            return [list(self._entries(name)) for name in self._names_by_folder if name.startswith("entries/")]
        except (TypeError, ValueError, LookupError):
            raise self._refusal("an entry is damaged") from None

    def find(self, recipe: Recipe, settings: Settings) -> Artifact | str:
        """Return the recipe's artifact, or else a phrase that explains the miss, such as "does not have it"."""
        try:
            return self._find(recipe, settings)
        except (TypeError, ValueError, AttributeError, LookupError, struct.error):
            raise self._refusal(f"its entry for {recipe.label} is damaged") from None

    def _check_members(self, members: Sequence[zipfile.ZipInfo]) -> None:
        sizes = [member.file_size for member in members]
        if len(members) > MAX_MEMBERS or sum(sizes) > MAX_BYTES or max(sizes, default=0) > MAX_MEMBER_BYTES:
            raise self._refusal(
                f"it is past the limits of {MAX_BYTES >> 30} GiB, {MAX_MEMBERS:,} files and 2 GiB per file"
            )
        for member in members:
            if not is_inside(member.filename):
                raise self._refusal(f"the path {member.filename!r} leads out of it")
            if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
                raise self._refusal("it has been compressed anew, and kilnjit reads only uncompressed bundles")

    def _read_version(self) -> int:
        head = self._json(bundle_format.HEAD)
        version = head.get("format") if isinstance(head, dict) else None
        if not isinstance(version, int) or version not in bundle_format.READABLE_FORMATS:
            newest = bundle_format.FORMAT
            raise self._refusal(f"it has bundle format {version!r}, but this kilnjit reads {newest}. Upgrade kilnjit")
        return version

    def _refusal(self, why: str) -> LoadError:
        return LoadError(f"the bundle {self.path} cannot be used: {why}.")

    def _read(self, name: str) -> bytes:
        """Read a member and verify its CRC. Uses pread, since threads and forked processes share the file position."""
        if not (member := self._members.get(name)):
            raise self._refusal(f"it has no {name}")
        try:
            lengths = os.pread(self._file.fileno(), 4, member.header_offset + _ZIP_LENGTHS_OFFSET)
            name_length, extra_length = struct.unpack("<HH", lengths)
            data_offset = member.header_offset + _ZIP_HEADER_SIZE + name_length + extra_length
            data = os.pread(self._file.fileno(), member.file_size, data_offset)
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

    def _entries(self, folder: str) -> Iterator[BundleEntry]:
        for name in self._names_by_folder.get(folder, ()):
            yield bundle_format.entry_from_json(self._json(name), self._version)

    def _folder_of(self, recipe: Recipe) -> str:
        """Return the zip folder of a recipe's entries. The folder's name is a hash of the recipe."""
        folder = folder_of(recipe)
        if folder in self._names_by_folder:
            return folder
        # torch ignores linker flags that are given as compile flags. Older bundles hashed them as link flags: try that.
        rest, ignored = recipe.split_ignored_flags()
        return folder_of(rest._replace(link_flags=(*ignored, *rest.link_flags)))

    def _find(self, recipe: Recipe, settings: Settings) -> Artifact | str:
        entries = list(self._entries(self._folder_of(recipe)))
        found = self._first_usable(entries, recipe, settings) if entries else ""
        if isinstance(found, Artifact):
            return found
        from_other_torch = self._find_from_other_torch(recipe, settings) if _is_loaded_extension(recipe) else ""
        if isinstance(from_other_torch, Artifact):
            return from_other_torch
        return found or from_other_torch or self._why_absent(recipe)

    def _find_from_other_torch(self, recipe: Recipe, settings: Settings) -> Artifact | str:
        """Look for the extension as an earlier torch built it. Return "" if no other torch has built it."""
        related = [entry for folder in self._related_folders(recipe) for entry in self._entries(folder)]
        if not related:
            return ""
        from kilnjit._build import bundle_stable_abi

        facts = facts_of(recipe)
        entries = [entry for entry in related if bundle_stable_abi.differ_only_in_torch(entry.facts, facts)]
        why = ""
        for built_with in bundle_stable_abi.torches_newest_first(entries):
            why = bundle_stable_abi.why_incompatible(built_with, recipe)
            if why:
                continue
            its_entries = [entry for entry in entries if entry.facts["framework"] == built_with]
            found = self._first_usable(its_entries, recipe, settings)
            if isinstance(found, str):
                why = found
                continue
            why = bundle_stable_abi.why_unstable(built_with, found.binary, recipe)
            if not why:
                return found
        return why

    def _first_usable(self, entries: Sequence[BundleEntry], recipe: Recipe, settings: Settings) -> Artifact | str:
        """Return the artifact of the best entry that suits this machine and its headers, or else say why none does."""
        links = bundle_inputs.links_of(recipe, settings)
        entries = sorted(entries, key=lambda entry: len(entry.target))
        targets = sorted({name for entry in entries for name in entry.target})
        why = f"has it only for {', '.join(targets)}"
        for entry in _with_usable_target(entries, recipe, settings):
            if entry.machine != os.uname().machine or (entry.processor and entry.processor != host.processor()):
                why = "has it for another processor"
                continue
            change = self._header_change(entry, links) or self._environment_change(entry, recipe, settings)
            if change:
                why = f"was made before {change}"
                continue
            report = report_format.from_json(entry.report)
            if report.has_pruned_code and settings.why_full_build:
                why = f"has it only from pruned source, and {settings.why_full_build}"
                continue
            binary = with_run_paths(self._blob(entry.binary), entry.run_paths, recipe.run_paths)
            return Artifact(binary, entry.suffix, report, self._json_blob(entry.headers), dict(links), cached=True)
        return why

    def _header_change(self, entry: BundleEntry, links: Mapping[str, str]) -> str:
        """Describe how the user's headers have changed since the bundle was built, or return "" if they have not."""
        headers = self._json_blob(entry.headers)
        shipped = bundle_inputs.shipped(headers, links)
        stamps_key = (entry.headers, *links.items(), len(shipped))
        changed, stamps = file_state.first_change(shipped, links, self._stamps.get(stamps_key, b""))
        self._stamps[stamps_key] = stamps
        if changed:
            return explain.describe_change(changed, headers[changed], links)
        if replacement := bundle_inputs.replacement_for_unshipped(headers, shipped, links):
            return f"{replacement} took the place of a header whose folder is gone"
        return ""

    def _environment_change(self, entry: BundleEntry, recipe: Recipe, settings: Settings) -> str:
        if FROM_DEVICE_TEXT in recipe.modes:  # The text is already preprocessed, and the flags are part of it.
            return ""
        wrapped = bundle_wrappers.present(recipe, settings)
        if not wrapped and not bundle_inputs.environment_affects_builds(settings):
            return ""
        system = self._json_blob(entry.system)
        recorded = system.get("wrappers")  # Older bundles do not record compiler wrappers.
        if recorded is not None and (change := bundle_wrappers.change(recorded, wrapped)):
            return change
        return bundle_inputs.environment_change(recipe, self._json_blob(entry.headers), system, settings)

    def _related_folders(self, recipe: Recipe) -> list[str]:
        """Return the zip folders of all recipes that have this recipe's file names and entry points."""
        request_folder = folder_of(recipe).rpartition("/")[0]
        return [folder for folder in self._names_by_folder if folder.startswith(request_folder)]

    def _why_absent(self, recipe: Recipe) -> str:
        """Explain a miss by comparing the recipe with the closest entry for the same file names and entry points."""
        facts = facts_of(recipe)
        related = self._related_folders(recipe)
        differences = (
            explain.differences(entry.facts, facts, recipe.links)
            for folder in related[:_MAX_RELATED_FOLDERS]
            for entry in self._entries(folder)
        )
        smallest = min(differences, key=len, default=None)
        return f"was made before a change ({smallest})" if smallest else "does not have it"


def _with_usable_target(entries: Sequence[BundleEntry], recipe: Recipe, settings: Settings) -> Iterator[BundleEntry]:
    """Yield the entries built for the recipe's target, then other entries that suit the devices here.

    Among those that a device can merely run, the newest architecture comes first.
    """
    backend = _toolchains.get(recipe.backend)
    others = []
    incomplete = []
    for entry in entries:
        if all(backend.covers_target(entry.target, target) for target in recipe.target):
            if not _gives_a_device_other_code(entry, recipe):
                yield entry
        elif not settings.names_target and recipe.entries is not None and len(recipe.target) == 1:
            distance = backend.distance_to_device(entry.target, recipe.target[0])
            if distance is not None:
                others.append((distance, entry))
        else:
            incomplete.append(entry)
    yield from (entry for _, entry in sorted(others, key=lambda pair: pair[0]))
    if _is_loaded_extension(recipe):
        yield from (entry for entry in incomplete if _has_code_for_visible_devices(entry, recipe))


def _is_loaded_extension(recipe: Recipe) -> bool:
    """Say whether the binary is a torch extension for this process, and so need only suit its torch and its devices."""
    return recipe.is_extension and recipe.kind == "shared"


def _gives_a_device_other_code(entry: BundleEntry, recipe: Recipe) -> bool:
    """Say whether a device here is served by a target that the entry only covers, and would get other code, or none.

    A target that covers another may run on fewer devices. An extension would still load on the rest.
    """
    covered = set(recipe.target) - set(entry.target)
    if not (covered and _is_loaded_extension(recipe)):
        return False
    devices = _devices.for_recipe(recipe).visible_targets()
    affected = [device for device in devices if covered.intersection(_code_for(device, recipe.target, recipe))]
    return not all(_has_same_code(entry, recipe, device) for device in affected)


def _has_code_for_visible_devices(entry: BundleEntry, recipe: Recipe) -> bool:
    """Say whether each device here would run the same code from the entry as from a build for the recipe's targets."""
    backend = _toolchains.get(recipe.backend)
    # Listing the devices starts their driver, which is slow. So first rule out an entry with no listed architecture.
    if all(backend.distance_to_device(entry.target, target) != 0 for target in recipe.target):
        return False
    devices = _devices.for_recipe(recipe).visible_targets()
    serves_a_device = any(_code_for(device, recipe.target, recipe) for device in devices)
    return serves_a_device and all(_has_same_code(entry, recipe, device) for device in devices)


def _has_same_code(entry: BundleEntry, recipe: Recipe, device: str) -> bool:
    backend = _toolchains.get(recipe.backend)
    wanted = _code_for(device, recipe.target, recipe)
    bundled = _code_for(device, entry.target, recipe)
    return len(bundled) == len(wanted) and all(backend.covers_target(bundled, image) for image in wanted)


def _code_for(device: str, built_for: Sequence[str], recipe: Recipe) -> list[str]:
    backend = _toolchains.get(recipe.backend)
    return backend.code_for_device(backend.images_of(built_for), device)


def open_all(paths: Sequence[str]) -> Iterator[Bundle]:
    return (_open_cached(path, file_state.stamps([path])) for path in paths)


def add_bundle(path: StrPath) -> None:
    """Add a bundle, as if KILNJIT_BUNDLE listed it. A package calls this to register the bundle in its wheel."""
    path = absolute_path("the bundle", path)
    if path not in added_bundles:
        next(open_all([path]))  # Report a bad bundle here, and not at some later call.
        added_bundles.append(path)
        environment.change(ADDED_BUNDLES_VARIABLE, "\n".join(added_bundles))


@functools.lru_cache(64)
def _open_cached(path: str, stamp: bytes) -> Bundle:
    """Open a bundle once. `stamp` is only part of the cache key, so that a replaced file is opened again."""
    return Bundle(path)
