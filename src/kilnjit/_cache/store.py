"""Finds, claims and publishes entries: `<root>/entries/<source name>/<key>/<state of the headers>/`."""

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit._cache import entries, hints
from kilnjit._cache.layout import ENTRIES, KEY_NAME, LOCKS, STAGING, last_used, list_folder, stamps_prefix
from kilnjit._cache.roots import Roots
from kilnjit._formats import report as report_format
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe, request_digest
from kilnjit._system import file_state, log
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings

# This says what was wrong with each entry that this process has discarded, until that entry is built again.
_damage_by_key: dict[str, str] = {}


class Key(NamedTuple):
    label: str
    family: str  # Groups one source's keys, for people and for `why`.
    name: str  # A digest of what is asked for, then one of all the facts.
    facts: dict[str, str]
    links: dict[str, str]


def make_key(recipe: Recipe, identity: Mapping[str, str], links: Mapping[str, str]) -> Key:
    facts = {**recipe.facts(), **identity, "cache format": str(entries.FORMAT)}
    family = re.sub(r"[^A-Za-z0-9_.+-]|^\.", "_", recipe.sources[0].name)[-64:]
    return Key(recipe.label, family, f"{request_digest(recipe)}-{digest_of(facts)}", facts, {**recipe.links, **links})


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.roots = Roots(settings)

    def entry_folders(self, key: Key) -> Iterator[str]:
        """The folders of a key's entries: root by root, and the last used first."""
        for root in self.roots.read:
            folders = list_folder(f"{root}/{ENTRIES}/{key.family}/{key.name}", entries.NAME)
            yield from sorted(folders, key=last_used, reverse=True) if len(folders) > 1 else folders

    def related_keys(self, key: Key) -> list[str]:
        """The keys under which the same thing has been asked for, with other sources or options."""
        pattern = f"(?={key.name.partition('-')[0]}){KEY_NAME}"
        return [path for root in self.roots.read for path in list_folder(f"{root}/{ENTRIES}/{key.family}", pattern)]

    def find(self, key: Key) -> Artifact | None:
        for folder in self.entry_folders(key):
            identity = file_state.stamps([folder])[:16]
            try:
                manifest = entries.read_manifest(folder)
                if self.first_change(folder, manifest.inputs, key.links) is None:
                    artifact = entries.read_artifact(folder, manifest, key.links)
                    with contextlib.suppress(OSError):
                        os.utime(folder)
                    return artifact
            except entries.DamagedError as damage:
                if file_state.stamps([folder])[:16] == identity and any(identity):  # Else it was evicted meanwhile.
                    self.discard(folder, str(damage))
            except (entries.OtherFormatError, OSError):
                continue
        return None

    def first_change(self, folder: str, state: Mapping[str, str], links: Mapping[str, str]) -> str | None:
        name = self._stamps_note(folder, links)
        seen = next(hints.read(self.roots, name), b"")
        changed, fresh = file_state.first_change(state, links, seen)
        if fresh != seen:
            hints.write(self.roots, name, fresh)
        return changed

    def _stamps_note(self, folder: str, links: Mapping[str, str]) -> str:
        """Stamps hold for one machine and one place, so they are kept beside the entry and not in it."""
        return f"{stamps_prefix(folder)}-{digest_of([os.uname().nodename, links])}"

    def discard(self, folder: str, damage: str) -> None:
        from kilnjit._cache import eviction

        key_name = os.path.basename(os.path.dirname(folder))
        _damage_by_key[key_name] = damage
        root = self.roots.quietly_written()
        if not (root and folder.startswith(f"{root}/{ENTRIES}/") and eviction.remove_entry(root, folder)):
            log.warn_once(folder, f"the cache entry {folder} is damaged ({damage}), and is passed over.")
        else:
            log.warn(f"the cache entry {folder} is damaged ({damage}), and is built again.")

    def damage(self, key: Key) -> str | None:
        """Say what was wrong with the key's entry, if it has been discarded."""
        return _damage_by_key.get(key.name)

    def claim_if_free(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Gives False at once if another has it."""
        from kilnjit._cache import locks

        root = self.roots.quietly_written()
        return locks.claim(f"{root}/{LOCKS}/{name}", "", None) if root else contextlib.nullcontext(True)

    def claim(self, name: str, what: str) -> contextlib.AbstractContextManager[object]:
        from kilnjit._cache import locks

        root = self.roots.written()
        return locks.claim(f"{root}/{LOCKS}/{name}", what, self.settings.timeout) if root else contextlib.nullcontext()

    def publish(self, key: Key, artifact: Artifact, stamps: bytes, reason: str, seconds: float) -> Artifact:
        """Store a build, and return it with its path. The build is good even if it cannot be stored."""
        from kilnjit._cache import eviction

        _damage_by_key.pop(key.name, None)
        report = report_format.to_json(artifact.report)
        manifest = entries.Manifest(
            key.label, reason, time.time(), seconds, key.facts, {}, key.links, report, artifact.inputs
        )
        root, retried = self.roots.written(), False
        while root:
            try:
                folder = self._place(root, key, artifact, manifest)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE) and not retried:  # The cache was deleted under us.
                    self.roots, retried = Roots(self.settings), True
                    root = self.roots.written()
                else:
                    root = self.roots.fall_back(f"{root}: {error.strerror}")
                continue
            hints.write(self.roots, self._stamps_note(folder, key.links), stamps)
            eviction.enforce(root, self.settings, spare=folder)
            return artifact._replace(path=f"{folder}/{entries.binary_name(artifact)}")
        return artifact

    def _place(self, root: str, key: Key, artifact: Artifact, manifest: entries.Manifest) -> str:
        from kilnjit._cache import ledger
        from kilnjit._system import scratch

        parent = f"{root}/{ENTRIES}/{key.family}/{key.name}"
        state = digest_of(artifact.inputs)[:16]
        draft = scratch.create([f"{root}/{STAGING}"], 0o777)
        try:
            written = entries.write(draft, artifact, manifest)
            for folder in (f"{parent}/{state}", *(f"{parent}/{state}-{number}" for number in range(1, 10))):
                try:
                    _move_in(draft, folder)
                except OSError as error:
                    if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                        raise
                    if not _is_unusable(folder):
                        break  # Another process won the race. This one goes on with its own copy in memory.
                else:
                    ledger.add(root, *written)
                    break
        finally:
            scratch.remove(draft)
        return folder

    def read_ptx(self, artifact: Artifact) -> bytes | None:
        """None if the entry has none any more."""
        if artifact.ptx or not artifact.path:
            return artifact.ptx
        folder = os.path.dirname(artifact.path)
        try:
            manifest = entries.read_manifest(folder)
            return entries.read_file(folder, manifest, entries.PTX) if entries.PTX in manifest.files else b""
        except entries.DamagedError as damage:
            if os.path.isdir(folder):
                self.discard(folder, str(damage))
        except (entries.OtherFormatError, OSError):
            pass
        return None

    def cached_probe(self, question: object, probe: Callable[[], tuple[Any, Sequence[str]]]) -> Any:
        """What `probe` answers, remembered until one of the files that it lists changes."""
        name = f"probe-{digest_of([entries.FORMAT, question])}"
        if (answer := self.read_hint(name, {})) is None:
            with self.claim(name, "a description of the compiler"):
                if (answer := self.read_hint(name, {})) is None:
                    answer, paths = probe()
                    stamps = file_state.trusted(file_state.stamps(dict.fromkeys(paths)))
                    self.write_hint(name, answer, {path: file_state.digest_file(path) for path in paths}, stamps)
                    answer = json.loads(json.dumps(answer))  # As a later process will see it.
        return answer

    def write_hint(self, name: str, answer: object, state: Mapping[str, str], stamps: bytes = b"") -> None:
        """Leave a note that holds for as long as some files are in this state."""
        hints.write(self.roots, name, json.dumps([answer, state, stamps.hex()]).encode())

    def read_hint(self, name: str, links: Mapping[str, str]) -> Any:
        """The answer in such a note, or None."""
        for note in hints.read(self.roots, name):
            answer, state, seen = json.loads(note)
            changed, fresh = file_state.first_change(state, links, bytes.fromhex(seen))
            if changed is None:
                if fresh.hex() != seen:
                    self.write_hint(name, answer, state, fresh)
                return answer
        return None


def _move_in(draft: str, folder: str) -> None:
    for attempts_left in (2, 1, 0):  # Eviction removes empty parents, perhaps between these two steps.
        try:
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            return os.rename(draft, folder)
        except FileNotFoundError:
            if not attempts_left:
                raise


def _is_unusable(folder: str) -> bool:
    """Whether what is in the way is of another format, or damaged and could not be removed."""
    try:
        entries.read_artifact(folder, entries.read_manifest(folder), {})
    except (entries.OtherFormatError, entries.DamagedError, NotADirectoryError):
        return True
    except OSError:
        pass
    return False
