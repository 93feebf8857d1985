"""Entry point of the sandbox process that checks calls of torch extensions."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable

import torch

from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import View
from kilnjit._sandbox import server
from kilnjit._sandbox.check import examination
from kilnjit._sandbox.check.messages import CheckRequest, SavedOutputs
from kilnjit._sandbox.check.runs import FinishedRun, Runner
from kilnjit._sandbox.check.setting import Setting
from kilnjit._sandbox.check.wording import shown
from kilnjit._sandbox.extension import allocator, arguments, backward, restored, tensors
from kilnjit._sandbox.extension.restored import RestoredExtension
from kilnjit._sandbox.extension.tensors import Named
from kilnjit._sandbox.manifests import RESULT
from kilnjit._sandbox.restored_call import Memory, captured_binary
from kilnjit.errors import CaptureError

_START_UP_SECONDS = 3.0  # For libraries such as cuBLAS and cuDNN, which start up within a process's first call.


class _WorkerState:
    """What a worker process keeps between requests. It loads only one extension, since two could clash."""

    def __init__(self) -> None:
        self.allocator = allocator.GuardedAllocator()
        self._extension: RestoredExtension | None = None

    @property
    def is_new(self) -> bool:
        return self._extension is None

    def extension_for(self, request: CheckRequest, device: Device) -> RestoredExtension:
        if not restored.is_for_this_torch(request.manifest):
            raise CaptureError("it was built for another version of torch or Python. Replay it, or capture it again")
        if not self._extension:
            self._extension = RestoredExtension(request.manifest, captured_binary(request.folder, request.manifest))
            self.allocator.serve(self._extension.importer)
            device.launches.watch(self._extension.importer)
        return self._extension

    def may_reuse(self, request: CheckRequest) -> bool:
        extension = self._extension
        if not (extension and extension.is_as_loaded and self.allocator.can_start_afresh):
            return False
        try:
            return extension.binary == captured_binary(request.folder, request.manifest)
        except CaptureError:  # A new worker will report the damaged capture.
            return False


class ExtensionRunner(Runner):
    makes_arrays = True

    def __init__(self, worker: _WorkerState, request: CheckRequest, device: Device) -> None:
        manifest = request.manifest
        self._allocator = worker.allocator
        is_first = worker.is_new
        self._extension = worker.extension_for(request, device)
        self._function = self._extension.function(manifest)
        self._packed = arguments.PackedCall(manifest, device, self._extension.module)
        self._packed.settings.adopt(device)
        self._notes: list[str] = []
        super().__init__(request, device, self._extension.variable_addresses(manifest, device))
        if is_first and not device.is_host:
            self.grace_seconds = _START_UP_SECONDS

    def run(self, setting: Setting, outputs_path: str | None = None) -> FinishedRun:
        self._notes = []
        self._extension.reset_variables()
        self._packed.settings.restart_random_numbers(self.device)
        self._allocator.begin(self.arena, self.device)
        return super().run(setting, outputs_path)

    def _bind(self, memory: Memory) -> Callable[[], Named]:
        def make_storage(region: int, start: int) -> torch.UntypedStorage:
            allocate = functools.partial(arguments.storage_for, self.request.manifest, self.device, region, start)
            return self._allocator.place(memory.addresses[region] + start, allocate)

        def call() -> Named:
            unpacked = self._packed.unpack(make_storage)
            given = tensors.within(unpacked.named)
            with self._packed.settings.modes():
                results = list(tensors.leaves(RESULT, restored.call(self._function, unpacked)))
            gradients = self._gradients(given, results)
            self._allocator.poison_freed()  # A result may point into a tensor that is gone.
            return [*given, *results, *gradients]

        return call

    def _gradients(self, given: Named, results: Named) -> Named:
        if not backward.has_cpp_backward(results):
            return []
        try:
            return backward.gradients(given, results)
        except Exception as error:  # The program may never ask for these gradients.
            text = str(error).strip().partition("\n")[0]
            self._notes.append(f"its backward pass, which raised {type(error).__name__}: {text}")
            return []

    def _save(self, result: Named, path: str) -> SavedOutputs:
        with open(path, "wb") as file:
            saved = tensors.save(result, file)
        for view in self._made_views(result):
            saved.arrays[view.name] = saved.arrays[view.name]._replace(was_poisoned=True)
        for name, value in saved.values.items():
            if value.text is None:
                self._notes.append(f"the content of {shown(name)}, which is a {value.type.text}")
        return saved

    def _made_views(self, result: Named) -> list[View]:
        views = []
        for name, tensor in result:
            if not (isinstance(tensor, torch.Tensor) and tensors.is_plain(tensor) and tensors.has_memory(tensor)):
                continue
            view = tensors.view_of(name, tensor)
            region = self.arena.region_near(view.offset)
            if region is None and (note := f"the memory of {shown(name)}, which had no guards") not in self._notes:
                self._notes.append(note)
            if region is not None and self.arena.is_made(region):
                views.append(view._replace(region=region, offset=view.offset - self.arena.spans[region].address))
        return views

    def _unchecked(self) -> list[str]:
        notes = [*super()._unchecked(), *self._notes]
        if count := self._allocator.unguarded_count:
            notes.append(f"{count:,} of the tensors that the call made. A run guards at most {allocator.MAX_GUARDED:,}")
        if names := self._extension.variables_that_gained_addresses():
            notes.append(f"later calls, which may use what this one has kept in {', '.join(names)}")
        if self._missed_calls:
            notes.append("the tensors that the call's other threads made, and the kernels that those launched")
        return notes

    def _end_run(self) -> None:
        gc.collect()
        self._allocator.end()


if __name__ == "__main__":
    _worker = _WorkerState()
    gc.freeze()  # Collections then skip torch's many objects, and do not copy their pages in each fork.
    _answer = functools.partial(examination.answer, functools.partial(ExtensionRunner, _worker))
    server.serve(server.Service(_answer, may_reuse=_worker.may_reuse))
