"""Lets a library's binaries share their host and device variables. Not needed if there is just one host binary."""

from __future__ import annotations

import functools

from kilnjit._model.artifact import EntryPoint
from kilnjit._variables.device import DeviceVariables
from kilnjit._variables.host import HostVariables
from kilnjit._variables.images import image_of
from kilnjit._variables.instance import Instance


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
        """Record the variables that a host function uses, just before its first call.

        If `is_mirrored`, skip device variables. The Mirror (library_state.py) that wraps each call records their use.
        """
        self.host.use(instance, entry)
        if not is_mirrored:
            self.device.note_earlier(self.uses_of_function(instance, entry))
