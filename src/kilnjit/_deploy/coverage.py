"""Says which devices a bundle (an archive of prebuilt binaries) has code for, to find gaps before deployment."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit import _toolchains
from kilnjit._build.bundle_reader import Bundle
from kilnjit._model.formats.bundle import BundleEntry


def gaps(bundle: Bundle, arches: Sequence[str] = ()) -> dict[str, list[str]]:
    """Map each device to the labels of the bundled builds that have no binary for that device.

    Without `arches`, the common devices of each back end in the bundle are checked.
    """
    recipes = [entries for entries in bundle.contents() if entries[0].target]
    devices = []
    for arch in arches:
        backend, targets = _toolchains.parse_target(arch, "arch")
        devices += [(backend, target) for target in targets]
    if not arches:
        names = dict.fromkeys(map(_backend_name, recipes))
        devices = [(backend, target) for backend in map(_toolchains.get, names) for target in backend.common_devices()]
    found = {}
    for backend, device in devices:
        missing = []
        for entries in recipes:
            distances = [backend.distance_to_device(entry.target, device) for entry in entries]
            if _backend_name(entries) == backend.name and set(distances) == {None}:
                missing.append(entries[0].label)
        found[backend.spell_target(device)] = missing
    return found


def summary(found: dict[str, list[str]]) -> str:
    served = [device for device, missing in found.items() if not missing]
    others = [device for device, missing in found.items() if missing]
    sentences = [f"It serves {', '.join(served)}."] if served else []
    if others:
        sentences.append(f"It lacks code for {', '.join(others)}.")
    return " ".join(sentences)


def _backend_name(entries: Sequence[BundleEntry]) -> str:
    return entries[0].facts["kind"].partition(" ")[0]
