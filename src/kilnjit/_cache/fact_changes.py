"""Puts the differences between the facts of two cache keys into sentences."""

from __future__ import annotations

from collections.abc import Mapping

# Each of these facts is a list, with one item on each line.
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
# Each of these is a single value that users recognise. A fact in none of these tables is an environment variable.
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
# The values of these would mean nothing to users, so they are not shown.
_SENTENCES = {
    "order of sources": "the list of sources changed",
    "processor": "the processor changed, and the build is for its own instructions",
    "linker": "the linker changed",
    "NVIDIA's wheels": "the installed wheels of NVIDIA changed",
    "CUDA header folders": "the toolkit's header folders changed",
    "PTO": "PTO's headers were added or removed",
}
_CHECK = "check against nvcc"
# Only one of NVRTC and nvcc has each of these, so they come and go with the CUDA compiler.
_OF_ONE_CUDA_COMPILER = ("compiler", "NVIDIA's wheels", "CUDA header folders", "toolkit folder", _CHECK)


def describe(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    changed = [name for name in {**new, **old} if old.get(name, "") != new.get(name, "")]
    if "CUDA compiler" in changed:
        changed = [name for name in changed if name not in _OF_ONE_CUDA_COMPILER or (name in old and name in new)]
    sentences = (_sentence(name, old.get(name, ""), new.get(name, "")) for name in changed)
    return list(filter(None, sentences))


def _sentence(name: str, before: str, after: str) -> str:
    if name.startswith("source "):
        if not after:  # The fact "order of sources" reports this.
            return ""
        return f"the {name} changed" if before else f"the {name} was added"
    if name == _CHECK:
        if before and after:
            return "nvcc was installed or removed, or kilnjit's check against it changed"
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
