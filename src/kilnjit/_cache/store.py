"""Finds, locks and writes cache entries, which are at `<root>/entries/<source name>/<key>/<digest of inputs>/`.

A *root* is a cache folder. A *hint* is a small cache file that only saves time. A *stamp* is a file's stat result, kept
to avoid rehashing. *Links* map the symlink names in stored paths, such as `_kj0`, to the user's folders.
"""

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit._cache import entries, hints
from kilnjit._cache.folders import ENTRIES, KEY_NAME, LOCKS, STAGING, last_used, list_folder, stamps_prefix
from kilnjit._cache.roots import Roots
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import report as report_format
from kilnjit._model.recipe import Recipe, request_digest
from kilnjit._system import file_state, log
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings

_UNSAFE_IN_FOLDER_NAME = r"[^A-Za-z0-9_.+-]|^\."  # Matches an unusual character, or a leading dot.
_MAX_SOURCE_FOLDER_LENGTH = 64
_MAX_FOLDER_SUFFIX = 9  # entries.FOLDER_NAME allows one digit.

# What was wrong with each damaged entry that this process discarded, by key. A key is removed when it is rebuilt.
_damage_by_key: dict[str, str] = {}


class Key(NamedTuple):
    label: str
    source_folder: str  # Named after the source file, so that people and `kilnjit cache why` can find its keys.
    name: str  # "<digest of build kind, entry points and file names>-<digest of `facts`>".
    facts: dict[str, str]  # Named strings for everything that affects the build, such as the flags and the compiler.
    links: dict[str, str]


def make_key(recipe: Recipe, identity: Mapping[str, str], links: Mapping[str, str]) -> Key:
    facts = {**recipe.facts(), **identity, "cache format": str(entries.FORMAT)}
    source_folder = re.sub(_UNSAFE_IN_FOLDER_NAME, "_", recipe.sources[0].name)[-_MAX_SOURCE_FOLDER_LENGTH:]
    name = f"{request_digest(recipe)}-{digest_of(facts)}"
    return Key(recipe.label, source_folder, name, facts, {**recipe.links, **links})


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.roots = Roots(settings)

    def entry_folders(self, key: Key) -> Iterator[str]:
        """Yield the folders of a key's entries, root by root. Within a root, the most recently used comes first."""
        for root in self.roots.read:
            folders = list_folder(f"{root}/{ENTRIES}/{key.source_folder}/{key.name}", entries.FOLDER_NAME)
            if len(folders) > 1:  # Sorting a single folder would cost a needless stat.
                folders.sort(key=last_used, reverse=True)
            yield from folders

    def related_keys(self, key: Key) -> list[str]:
        """Return the folders of keys for the same file names and entry points, with any source text and options."""
        request = key.name.partition("-")[0]
        pattern = f"(?={request}){KEY_NAME}"  # Matches a key's name that starts with `request`.
        return [
            path for root in self.roots.read for path in list_folder(f"{root}/{ENTRIES}/{key.source_folder}", pattern)
        ]

    def find(self, key: Key) -> Artifact | None:
        """Return the artifact of an entry whose inputs are unchanged. Discard any damaged entry that is found."""
        for folder in self.entry_folders(key):
            with self.reading(folder):
                info = entries.read_manifest(folder)
                if self.first_change(folder, info.inputs, key.links) is None:
                    artifact = entries.read_artifact(folder, info, key.links)
                    with contextlib.suppress(OSError):
                        os.utime(folder)
                    return artifact
        return None

    @contextlib.contextmanager
    def reading(self, folder: str) -> Iterator[None]:
        """Suppress a failure to read this entry, and discard the entry if it is damaged."""
        identity = file_state.identities([folder], {})
        try:
            yield
        except entries.DamagedError as damage:
            # A folder that is gone or replaced was not damaged: another process evicted it during the read.
            if any(identity) and file_state.identities([folder], {}) == identity:
                self._discard(folder, str(damage))
        except (entries.OtherFormatError, OSError):
            pass

    def first_change(self, folder: str, state: Mapping[str, str], links: Mapping[str, str]) -> str | None:
        """Return the first of an entry's inputs that has changed, or None. Also update the inputs' cached stamps."""
        name = self._stamps_hint_name(folder, links)
        old_stamps = next(hints.read(self.roots, name), b"")
        changed, new_stamps = file_state.first_change(state, links, old_stamps)
        if new_stamps != old_stamps:
            hints.write(self.roots, name, new_stamps)
        return changed

    def _stamps_hint_name(self, folder: str, links: Mapping[str, str]) -> str:
        """Name the hint that holds an entry's stamps. Stamps are valid only for one machine and one set of folders."""
        return f"{stamps_prefix(folder)}-{digest_of([os.uname().nodename, links])}"

    def _discard(self, folder: str, damage: str) -> None:
        key_name = os.path.basename(os.path.dirname(folder))
        _damage_by_key[key_name] = damage
        if self.remove(folder):
            log.warn(f"the cache entry {folder} is damaged ({damage}), and is built again.")
        else:
            log.warn_once(folder, f"the cache entry {folder} is damaged ({damage}), and is ignored.")

    def remove(self, folder: str) -> bool:
        """Remove an entry if it is in the writable root. Return whether it was removed."""
        from kilnjit._cache import eviction

        root = self.roots.written_without_fallback()
        return root is not None and folder.startswith(f"{root}/{ENTRIES}/") and eviction.remove_entry(root, folder)

    def damage(self, key: Key) -> str | None:
        """Say what was wrong with the key's entry, if it has been discarded."""
        return _damage_by_key.get(key.name)

    def claim(self, name: str, what: str, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
        """Return a context manager that holds the lock `name`. `what` describes the work in log messages.

        With `wait=False`, the context manager yields False if another thread or process holds the lock.
        """
        from kilnjit._cache import locks

        root = self.roots.written() if wait else self.roots.written_without_fallback()
        if not root:
            return contextlib.nullcontext(True)
        return locks.claim(f"{root}/{LOCKS}/{name}", what, self.settings.timeout if wait else None)

    def publish(
        self, key: Key, artifact: Artifact, stamps: bytes, reason: str, seconds: float, attachment: str = ""
    ) -> Artifact:
        """Store an artifact, and return it with its path set. If storing fails, return the artifact unchanged.

        `attachment` is the path of a large file to store in the same entry.
        """
        from kilnjit._cache import eviction

        _damage_by_key.pop(key.name, None)
        info = entries.EntryInfo(
            label=key.label,
            reason=reason,
            built=time.time(),
            seconds=seconds,
            facts=key.facts,
            files={},  # entries.write fills this in.
            links=key.links,
            report=report_format.to_json(artifact.report),
            inputs=artifact.inputs,
        )
        root = self.roots.written()
        retried = False
        while root:
            try:
                folder = self._write_entry(root, key, artifact, info, attachment)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE) and not retried:
                    # The cache was deleted meanwhile, so it is created again.
                    retried = True
                    self.roots = Roots(self.settings)
                    root = self.roots.written()
                else:
                    root = self.roots.fall_back(f"{root}: {error.strerror}")
                continue
            hints.write(self.roots, self._stamps_hint_name(folder, key.links), stamps)
            eviction.enforce_limits(root, self.settings, spare=folder)
            return artifact._replace(path=f"{folder}/{entries.binary_name(artifact)}")
        return artifact

    def _write_entry(self, root: str, key: Key, artifact: Artifact, info: entries.EntryInfo, attachment: str) -> str:
        """Write the entry in a temporary folder, rename that into place, and return the final path."""
        from kilnjit._cache import ledger
        from kilnjit._system import scratch

        first_choice = f"{root}/{ENTRIES}/{key.source_folder}/{key.name}/{digest_of(artifact.inputs)[:16]}"
        alternatives = [f"{first_choice}-{number}" for number in range(1, _MAX_FOLDER_SUFFIX + 1)]
        draft = scratch.create([f"{root}/{STAGING}"], 0o777)
        try:
            size, files = entries.write(draft, artifact, info, attachment)
            for folder in (first_choice, *alternatives):
                try:
                    _move_in(draft, folder)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                        raise
                    if not _is_unusable(folder):
                        break  # Another process stored the entry first, so ours is not needed.
                else:
                    ledger.add(root, size, files)
                    break
        finally:
            scratch.remove(draft)
        return folder

    def read_ptx(self, artifact: Artifact) -> bytes | None:
        """Return the artifact's PTX, b"" if its cache entry has no PTX, or None if the entry cannot be read."""
        if artifact.ptx or not artifact.path:
            return artifact.ptx
        folder = os.path.dirname(artifact.path)
        with self.reading(folder):
            info = entries.read_manifest(folder)
            return entries.read_file(folder, info, entries.PTX) if entries.PTX in info.files else b""
        return None

    def cached_probe(self, question: object, probe: Callable[[], tuple[Any, Sequence[str]]]) -> Any:
        """Memoise `probe` on disk, keyed by `question`. `probe` returns an answer and the files that it depends on."""
        name = f"probe-{digest_of([entries.FORMAT, question])}"
        if (answer := self.read_hint(name, {})) is not None:
            return answer
        with self.claim(name, "a description of the compiler"):
            if (answer := self.read_hint(name, {})) is not None:
                return answer
            answer, paths = probe()
            stamps = file_state.trusted(file_state.stamps(dict.fromkeys(paths)))
            state = {path: file_state.digest_file(path) for path in paths}
            self.write_hint(name, answer, state, stamps)
            # Round-trip through JSON, so that a fresh answer has the same types as a cached answer.
            return json.loads(json.dumps(answer))

    def write_hint(self, name: str, answer: object, state: Mapping[str, str], stamps: bytes = b"") -> None:
        """Store an answer in a hint that is valid for as long as the files in `state` stay as they are."""
        hints.write(self.roots, name, json.dumps([answer, state, stamps.hex()]).encode())

    def read_hint(self, name: str, links: Mapping[str, str]) -> Any:
        """Return the answer that `write_hint` stored, or None if there is no such hint or its files have changed."""
        for hint in hints.read(self.roots, name):
            answer, state, old_stamps_hex = json.loads(hint)
            changed, new_stamps = file_state.first_change(state, links, bytes.fromhex(old_stamps_hex))
            if changed is None:
                if new_stamps.hex() != old_stamps_hex:
                    self.write_hint(name, answer, state, new_stamps)
                return answer
        return None


def _move_in(draft: str, folder: str) -> None:
    # Eviction removes empty parent folders, and may do so between the makedirs and the rename.
    for attempts_left in (2, 1, 0):
        try:
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            os.rename(draft, folder)
            return
        except FileNotFoundError:
            if not attempts_left:
                raise


def _is_unusable(folder: str) -> bool:
    """Say whether an existing entry has another format, or is damaged and could not be removed."""
    try:
        entries.read_artifact(folder, entries.read_manifest(folder), {})
    except (entries.OtherFormatError, entries.DamagedError, NotADirectoryError):
        return True
    except OSError:
        pass
    return False
