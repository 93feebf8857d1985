"""Entry point of the sandbox process that checks calls of kilnjit's own functions, kernels and operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import ResultValue
from kilnjit._sandbox import server
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX, result_text
from kilnjit._sandbox.check import examination, outputs
from kilnjit._sandbox.check.messages import CheckRequest, SavedOutputs
from kilnjit._sandbox.check.runs import Runner
from kilnjit._sandbox.manifests import RESULT
from kilnjit._sandbox.restored_call import Memory, RestoredCall, captured_binary
from kilnjit._system.elf import Elf
from kilnjit._system.interception import Importer


class PlainRunner(Runner):
    def __init__(self, request: CheckRequest, device: Device) -> None:
        binary = captured_binary(request.folder, request.manifest)
        self._call = RestoredCall(request.manifest, device, binary)
        super().__init__(request, device, self._call.variable_addresses)
        if self._call.library:
            device.launches.watch(Importer(self._call.library.handle, Elf(binary)))
        # These do not count as outputs: global variables, scratch arrays, and the memory around a raw address.
        views = [view for view in request.manifest.views if view.written and view.region in self.arena.blocks]
        views = [view for view in views if view.name not in request.scratch_views]
        self._outputs = [view for view in views if not view.name.startswith(RAW_PREFIX)]

    def _bind(self, memory: Memory) -> Callable[[], Any]:
        return self._call.bind(memory)

    def _save(self, result: Any, path: str) -> SavedOutputs:
        with open(path, "wb") as file:
            arrays = {view.name: outputs.save(view, self.arena, file) for view in self._outputs}
        type = self.request.manifest.result
        return SavedOutputs(arrays, {RESULT: ResultValue(RESULT, type, result_text(type, result))})


if __name__ == "__main__":
    server.serve(server.Service(functools.partial(examination.answer, PlainRunner)))
