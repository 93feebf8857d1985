"""Loads a library whose host functions launch kernels on an NPU, or on the simulator."""

from __future__ import annotations

from collections.abc import Mapping

from kilnjit._call.plan import Plan
from kilnjit._devices.ascend.torch_npu import on_device
from kilnjit._devices.host import loader as host
from kilnjit._model.artifact import Artifact, EntryPoint
from kilnjit._model.recipe import Recipe
from kilnjit._toolchains.ascend.targets import SIMULATOR


class AscendLibrary(host.HostLibrary):
    def __init__(self, artifact: Artifact, recipe: Recipe) -> None:
        if recipe.target != SIMULATOR:
            from kilnjit._devices.ascend import runtime

            runtime.preload()
            self.target = "npu_host"
        super().__init__(artifact, recipe)

    def plan_for(self, entry: EntryPoint, dtypes: Mapping[str, str]) -> Plan:
        plan = super().plan_for(entry, dtypes)
        if self.target == "npu_host":
            return plan._replace(enter_device=on_device)
        return plan
