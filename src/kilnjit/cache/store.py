"""Finds, claims and publishes entries: `<root>/entries/<source name>/<key>/<state of the headers>/`."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import inputs, log
from kilnjit.artifact import Artifact
from kilnjit.cache import entries, notes
from kilnjit.cache.roots import ENTRIES, LOCKS, STAGING, Roots
from kilnjit.recipe import Recipe, digest_of
from kilnjit.settings import Settings

KEY_NAME = r"[0-9a-f]{8}-[0-9a-f]{32}"
LOCK_NAME = rf"{KEY_NAME}|(probe|batch|tuning)-[0-9a-f]{{32}}"


class Key(NamedTuple):
    label: str
    family: str  # Groups one source's keys, for people and for `why`.
    name: str  # A digest of what is asked for, then one of all the facts.
    facts: dict[str, str]
    anchors: dict[str, str]


def asked_of(recipe: Recipe) -> str:
    """What stays the same when a source or an option changes. Bundles are laid out by it too."""
    return digest_of([recipe.kind, recipe.entries, [source.name for source in recipe.sources]])[:8]


def make_key(recipe: Recipe, identity: Mapping[str, str], anchors: Mapping[str, str]) -> Key:
    facts = {**recipe.facts(), **identity, "cache format": str(entries.FORMAT)}
    family = re.sub(r"[^A-Za-z0-9_.+-]|^\.", "_", recipe.sources[0].name)[-64:]
    return Key(recipe.label, family, f"{asked_of(recipe)}-{digest_of(facts)}", facts, {**recipe.anchors, **anchors})


def stamps_prefix(folder: str) -> str:
    return f"stamps-{digest_of(folder.split('/')[-2:])}"


def list_folder(folder: str, pattern: str) -> list[str]:
    try:
        return [f"{folder}/{name}" for name in os.listdir(folder) if re.fullmatch(pattern, name)]
    except OSError:
        return []


def last_used(path: str) -> float:
    try:
        return os.stat(path).st_mtime
    except OSError:
        return 0.0


class Store:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.roots = Roots(settings)
        self.damage = ""  # What `find` last found wrong.

    def states(self, key: Key) -> Iterator[str]:
        """The folders of a key's entries: root by root, and the last used first."""
        for root in self.roots.read:
            folders = list_folder(f"{root}/{ENTRIES}/{key.family}/{key.name}", entries.NAME)
            yield from sorted(folders, key=last_used, reverse=True) if len(folders) > 1 else folders

    def relatives(self, key: Key) -> list[str]:
        """The keys under which the same thing has been asked for, with other sources or options."""
        pattern = f"(?={key.name.partition('-')[0]}){KEY_NAME}"
        return [path for root in self.roots.read for path in list_folder(f"{root}/{ENTRIES}/{key.family}", pattern)]

    def find(self, key: Key) -> Artifact | None:
        for folder in self.states(key):
            identity = inputs.stamps([folder])[:16]
            try:
                manifest = entries.read_manifest(folder)
                if self.first_change(folder, manifest.inputs, key.anchors) is None:
                    artifact = entries.read_artifact(folder, manifest, key.anchors)
                    with contextlib.suppress(OSError):
                        os.utime(folder)
                    return artifact
            except entries.DamagedError as damage:
                if inputs.stamps([folder])[:16] == identity and any(identity):  # Else it was evicted meanwhile.
                    self.discard(folder, str(damage))
            except (entries.OtherFormatError, OSError):
                continue
        return None

    def first_change(self, folder: str, state: Mapping[str, str], anchors: Mapping[str, str]) -> str | None:
        name = self._stamps_note(folder, anchors)
        seen = next(notes.read(self.roots, name), b"")
        changed, fresh = inputs.first_change(state, anchors, seen)
        if fresh != seen:
            notes.write(self.roots, name, fresh)
        return changed

    def _stamps_note(self, folder: str, anchors: Mapping[str, str]) -> str:
        """Stamps hold for one machine and one place, so they are kept beside the entry and not in it."""
        return f"{stamps_prefix(folder)}-{digest_of([os.uname().nodename, anchors])}"

    def discard(self, folder: str, damage: str) -> None:
        from kilnjit.cache import usage

        self.damage = damage
        root = self.roots.quietly_written()
        if not (root and folder.startswith(f"{root}/{ENTRIES}/") and usage.remove_entry(root, folder)):
            log.warn_once(folder, f"the cache entry {folder} is damaged ({damage}), and is passed over.")
        else:
            log.warn(f"the cache entry {folder} is damaged ({damage}), and is built again.")

    def claim_if_free(self, name: str) -> contextlib.AbstractContextManager[bool]:
        """Gives False at once if another has it."""
        from kilnjit.cache import locks

        root = self.roots.quietly_written()
        return locks.claim(f"{root}/{LOCKS}/{name}", "", None) if root else contextlib.nullcontext(True)

    def claim(self, name: str, what: str) -> contextlib.AbstractContextManager[object]:
        from kilnjit.cache import locks

        root = self.roots.written()
        return locks.claim(f"{root}/{LOCKS}/{name}", what, self.settings.timeout) if root else contextlib.nullcontext()

    def publish(self, key: Key, artifact: Artifact, stamps: bytes, reason: str, seconds: float) -> Artifact:
        """Store a build, and return it with its path. The build is good even if it cannot be stored."""
        from kilnjit.cache import usage

        report = list(artifact.report)
        manifest = entries.Manifest(
            key.label, reason, time.time(), seconds, key.facts, {}, key.anchors, report, artifact.inputs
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
            notes.write(self.roots, self._stamps_note(folder, key.anchors), stamps)
            usage.enforce(root, self.settings, spare=folder)
            return artifact._replace(path=f"{folder}/{entries.binary_name(artifact)}")
        return artifact

    def _place(self, root: str, key: Key, artifact: Artifact, manifest: entries.Manifest) -> str:
        from kilnjit import scratch
        from kilnjit.cache import usage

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
                    usage.add(root, *written)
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

    def recall(self, question: object, probe: Callable[[], tuple[Any, Sequence[str]]]) -> Any:
        """What `probe` answers, remembered until one of the files that it lists changes."""
        name = f"probe-{digest_of([entries.FORMAT, question])}"
        if (answer := self.recalled(name, {})) is None:
            with self.claim(name, "a description of the compiler"):
                if (answer := self.recalled(name, {})) is None:
                    answer, paths = probe()
                    stamps = inputs.trusted(inputs.stamps(dict.fromkeys(paths)))
                    self.remember(name, answer, {path: inputs.digest_file(path) for path in paths}, stamps)
                    answer = json.loads(json.dumps(answer))  # As a later process will see it.
        return answer

    def remember(self, name: str, answer: object, state: Mapping[str, str], stamps: bytes = b"") -> None:
        """Leave a note that holds for as long as some files are in this state."""
        notes.write(self.roots, name, json.dumps([answer, state, stamps.hex()]).encode())

    def recalled(self, name: str, anchors: Mapping[str, str]) -> Any:
        """The answer in such a note, or None."""
        for note in notes.read(self.roots, name):
            answer, state, seen = json.loads(note)
            changed, fresh = inputs.first_change(state, anchors, bytes.fromhex(seen))
            if changed is None:
                if fresh.hex() != seen:
                    self.remember(name, answer, state, fresh)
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
