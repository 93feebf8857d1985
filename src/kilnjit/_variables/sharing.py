"""Joins the host's side and the device's side of sharing. A library with one binary of host code needs neither."""

from __future__ import annotations

import functools

from kilnjit._model.artifact import Artifact, EntryPoint
from kilnjit._model.recipe import Recipe
from kilnjit._variables import constructors
from kilnjit._variables.device import DeviceVariables
from kilnjit._variables.host import HostVariables
from kilnjit._variables.images import image_of
from kilnjit._variables.instance import Instance


def without_constructors(recipe: Recipe, artifact: Artifact) -> bytes | None:
    """Return host code that can be loaded without running the user's constructors, or None if there is none."""
    image = image_of(recipe, artifact)
    return constructors.held_back(image, artifact.binary) if constructors.can_hold_back(image) else None


class Sharing:
    def __init__(self, instances: list[Instance], has_one_source: bool) -> None:
        self.host = HostVariables()
        self.device = DeviceVariables(has_one_source)
        self.uses_of_function = functools.cache(self.device.uses_of_function)
        for instance in instances:
            self.add(instance)
            for entry in instance.used.values():
                self.use(instance, entry, is_mirrored=False)

    def add(self, instance: Instance) -> None:
        if instance.is_host_code:
            image = image_of(instance.recipe, instance.artifact)
            self.host.add(instance, image)
            self.device.add_host_code(instance, image)

    def use(self, instance: Instance, entry: EntryPoint, is_mirrored: bool) -> None:
        """Note a host function's first call. Its Mirror notes the device's side, if that sees the calls."""
        self.host.use(instance, entry)
        if not is_mirrored:
            self.device.note_earlier(self.uses_of_function(instance, entry))
