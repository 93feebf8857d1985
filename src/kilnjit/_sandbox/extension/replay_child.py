"""The sandbox process that replays a call of a torch extension."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from kilnjit._model.formats.capture import Manifest, ResultValue
from kilnjit._sandbox import rebuild, server, tolerances
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.check import outputs
from kilnjit._sandbox.check.messages import SavedArray, SavedOutputs
from kilnjit._sandbox.extension import arguments, restored, tensors
from kilnjit._sandbox.manifests import RESULT
from kilnjit._sandbox.replay import child
from kilnjit._sandbox.replay.messages import Difference
from kilnjit._sandbox.restored_call import Memory


class ExtensionReplayer(child.Replayer):
    def _must_rebuild(self) -> bool:
        return super()._must_rebuild() or not restored.is_for_this_torch(self.manifest)

    def _rebuild(self, arch: str) -> tuple[Manifest, bytes]:
        request = self.request
        return rebuild.build_extension(request.folder, self.manifest, arch, request.edited_source, request.is_sanitized)

    def _restore(self, binary: bytes) -> tuple[Memory, Callable[[], Any]]:
        manifest, device = self.manifest, self.device
        extension = restored.RestoredExtension(manifest, binary)
        function = extension.function(manifest)
        packed = arguments.PackedCall(manifest, device, extension.module)
        packed.settings.adopt(device)
        packed.settings.restart_random_numbers(device)
        addresses = extension.variable_addresses(manifest, device)
        storages = {}
        for index, region in enumerate(manifest.regions):
            if index not in addresses:
                # The region ends where its allocation does, so that a sanitizer sees a 1-byte overrun.
                whole = arguments.storage_for(manifest, device, index, 0, before=region.remainder)
                if manifest.extension and index in manifest.extension.pinned:
                    whole = whole.pin_memory()
                storages[index] = whole[region.remainder :] if region.remainder else whole
                addresses[index] = storages[index].data_ptr()

        def make_storage(region: int, start: int) -> torch.UntypedStorage:
            return storages[region][start:] if start else storages[region]

        self._storages = storages
        unpacked = packed.unpack(make_storage)
        self._given = tensors.within(unpacked.named)

        def call() -> Any:
            with packed.settings.modes():
                return restored.call(function, unpacked)

        return Memory(manifest, device, [addresses[index] for index in range(len(manifest.regions))]), call

    def _differences(self, result: Any) -> list[Difference]:
        assert self.manifest.extension
        views, values = self.manifest.extension.outputs, self.manifest.extension.values
        expected = SavedOutputs(
            {view.name: SavedArray(view, "", 0) for view in views}, {item.name: item for item in values}
        )
        found = []
        with Spool() as spool:
            with open(spool.new_path(), "wb") as file:
                actual = tensors.save(self._outputs(result), file)
            for name in dict.fromkeys([*expected.arrays, *expected.values, *actual.arrays, *actual.values]):
                wanted, got = expected.arrays.get(name), actual.arrays.get(name)
                if wanted and wanted.view.output and got and outputs.is_alike(wanted, got):
                    elements = outputs.mapped(got)
                    span = Span(self.device, "host", transfer.address_of(elements) if elements else 0, len(elements))
                    found += child.differences_in(span, wanted.view, self.request)
                    continue
                if not self._values_agree(expected.values.get(name), actual.values.get(name)):
                    texts = outputs.describe(name, expected), outputs.describe(name, actual)
                    found.append(Difference(name, 1, (), *texts))
        return found

    def _values_agree(self, wanted: ResultValue | None, got: ResultValue | None) -> bool:
        if not (wanted and got and wanted.type == got.type):
            return False
        return tolerances.results_agree(wanted.type, wanted.text, got.text, self.request.rtol, self.request.atol)

    def _save_outputs(self, result: Any, folder: str) -> None:
        for name, value in self._outputs(result):
            if isinstance(value, torch.Tensor):
                with open(f"{folder}/{child.file_name_for(name.removeprefix('the '))}", "wb") as file:
                    tensors.save([(name, value)], file)

    def _outputs(self, result: Any) -> tensors.Named:
        return [*self._given, *tensors.leaves(RESULT, result)]


if __name__ == "__main__":
    server.serve(server.Service(functools.partial(child.answer, ExtensionReplayer)))
