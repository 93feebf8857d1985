"""Explains why a build is needed, by naming the header, flag or compiler that has changed."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Mapping

from kilnjit._cache import entries
from kilnjit._cache.folders import last_used, list_folder
from kilnjit._cache.store import Key, Store
from kilnjit._model.recipe import LINK_PREFIX, TEXT_FOLDER
from kilnjit._system import file_state
from kilnjit._system.paths import resolve

# Compare at most this many cache keys: thousands of generated sources may have the same file name. One source is rarely
# built with more sets of options than this.
_MAX_RELATED_KEYS = 64

# A cache key is a digest of named strings, its *facts*. The facts in this table are lists, with one item per line.
_LISTS = {
    "entries": "the requested functions",
    "flags": "the flags",
    "host flags": "the host flags",
    "C++ flags": "the C++ flags",
    "link flags": "the link flags",
    "run paths": "the run paths",
    "defines and include folders": "the defines and include folders",
    "target": "the target",
    "options": "the options",
    "folders": "the folders in the line information",
    **{name: name for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")},
}
# These facts are single values that users recognise. A fact in none of the tables is an environment variable.
_VALUES = {
    "compiler": "the compiler",
    "CUDA compiler": "the CUDA compiler",
    "kind": "the kind of output",
    "standard": "the language standard",
    "framework": "the framework",
    "kilnjit": "kilnjit's version",
    "cache format": "the cache's format",
    "machine": "the machine's architecture",
    "toolkit folder": "the toolkit's folder",
}
# The values of these facts would mean nothing to users, so a fixed sentence is shown instead.
_SENTENCES = {
    "order of sources": "the list of sources changed",
    "processor": "the CPU changed, and this build uses CPU-specific instructions",
    "linker": "the linker changed",
    "NVIDIA's wheels": "the installed NVIDIA wheels changed",
    "CUDA header folders": "the toolkit's header folders changed",
    "PTO": "PTO's headers were added or removed",
}
# With compiler="auto", kilnjit checks whether NVRTC and nvcc would compile a source differently. This fact holds the
# version of that check, and whether nvcc is installed.
_CHECK = "check against nvcc"
# Changing between NVRTC and nvcc adds or removes these facts. In that case, report only the change of compiler.
_OF_ONE_CUDA_COMPILER = ("compiler", "NVIDIA's wheels", "CUDA header folders", "toolkit folder", _CHECK)


def why_built(store: Store, key: Key) -> str:
    """Explain a cache miss, by comparing the key with the most similar cache entries."""
    if damage := store.damage(key):
        return f"its cache entry was damaged: {damage}"
    for folder, info in _readable(store.entry_folders(key)):
        if changed := store.first_change(folder, info.inputs, key.links):
            return describe_change(changed, info.inputs[changed], key.links)

    # A source's fact is named like "source _kj0/add.cu".
    source_links = re.findall(rf"source ({LINK_PREFIX}\d+)/", "\n".join(key.facts))
    related_keys = sorted(store.related_keys(key)[:_MAX_RELATED_KEYS], key=last_used, reverse=True)
    related_entries = (folder for path in related_keys for folder in list_folder(path, entries.FOLDER_NAME))
    for _, info in _readable(related_entries):
        # Skip entries whose source has the same file name but is in a different folder.
        if any(info.links.get(link) != key.links[link] for link in source_links):
            continue
        if found := differences(info.facts, key.facts, {**info.links, **key.links}):
            return found
    return "it is not in the cache"


def describe_change(path: str, old_state: str, links: Mapping[str, str]) -> str:
    real = resolve(path, links).removesuffix("/.")
    if old_state == file_state.ABSENT:
        return f"{real} appeared"
    if old_state.startswith(file_state.LISTING):
        return f"the list of files in {real} changed"
    if old_state.startswith(file_state.SAME_AS):
        return f"{real} is no longer the same folder as {resolve(old_state.removeprefix(file_state.SAME_AS), links)}"
    if old_state.startswith(file_state.TIME_ORDER):
        return f"{os.path.normpath(real)} or an identical header was touched, edited or removed"
    return f"{real} changed" if os.path.exists(real) else f"{real} is gone"


def differences(old: Mapping[str, str], new: Mapping[str, str], links: Mapping[str, str]) -> str:
    """Describe how the facts of two keys differ, as in "the flags changed: now -O3 is given instead of -O2"."""
    changed = [name for name in {**new, **old} if old.get(name, "") != new.get(name, "")]
    if "CUDA compiler" in changed:
        changed = [name for name in changed if name not in _OF_ONE_CUDA_COMPILER or (name in old and name in new)]
    sentences = (_sentence(name, old.get(name, ""), new.get(name, "")) for name in changed)
    text = "; ".join(filter(None, sentences)).replace(f"{TEXT_FOLDER}/", "")
    return re.sub(rf"{LINK_PREFIX}\d+", lambda link: links.get(link[0], link[0]), text)


def _readable(folders: Iterable[str]) -> Iterable[tuple[str, entries.EntryInfo]]:
    for folder in folders:
        with contextlib.suppress(entries.DamagedError, entries.OtherFormatError, OSError):
            yield folder, entries.read_manifest(folder)


def _sentence(name: str, before: str, after: str) -> str:
    if name.startswith("source "):
        if not after:  # A removed source is reported through the fact "order of sources".
            return ""
        return f"the {name} changed" if before else f"the {name} was added"
    if name == _CHECK:
        if before and after:
            return "nvcc was installed or removed, or kilnjit's rules for choosing between NVRTC and nvcc changed"
        return f"compiler= changed: now {'auto' if after else 'nvrtc'} is used"
    if name in _SENTENCES:
        return _SENTENCES[name]
    if name in _LISTS:
        return f"{_LISTS[name]} changed: {_list_change(before.splitlines(), after.splitlines())}"
    subject = _VALUES.get(name, name)
    if before and after:
        return f"{subject} changed: now {after} is used instead of {before}"
    return f"{subject} changed: now {after} is used" if after else f"{subject} changed: {before} is no longer used"


def _list_change(before: list[str], after: list[str]) -> str:
    added = " ".join(word for word in after if word not in before)
    removed = " ".join(word for word in before if word not in after)
    if added and removed:
        return f"now {added} is given instead of {removed}"
    if added:
        return f"now {added} is given"
    if removed:
        return f"{removed} is no longer given"
    return "the order is different" if len(before) == len(after) else "an item is repeated a different number of times"
