"""The sandbox process for replays. It reruns a captured call, compares the outputs, and optionally times the call."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from kilnjit import _toolchains
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Manifest, View
from kilnjit._sandbox import rebuild, server, tolerances
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON, result_text
from kilnjit._sandbox.capture.transfer import Span
from kilnjit._sandbox.manifests import RESULT
from kilnjit._sandbox.replay.messages import Difference, ReplayOutcome, ReplayRequest
from kilnjit._sandbox.restored_call import Memory, RestoredCall, captured_binary
from kilnjit.errors import CaptureError, Error, LaunchError


def answer(kind: type[Replayer], request: ReplayRequest, device: Device) -> ReplayOutcome | Error:
    try:
        return kind(request, device).run()
    except (OSError, MemoryError, OverflowError) as error:
        return CaptureError(f"the call cannot be set up: {error}.")
    except LaunchError as error:
        return ReplayOutcome(error=str(error))
    except Error as error:
        return server.portable(error)


class Replayer:
    """Replays a call of a function or a kernel. A subclass replays a torch extension's."""

    def __init__(self, request: ReplayRequest, device: Device) -> None:
        self.request = request
        self.device = device
        self.manifest = capture_folder.read(request.folder)
        self.rebuilt = self._must_rebuild()
        if self.rebuilt:
            self.manifest, binary = self._rebuild(self._target_to_build())
        else:
            binary = captured_binary(request.folder, self.manifest)
        self.memory, self._call = self._restore(binary)

    def run(self) -> ReplayOutcome:
        request = self.request
        for index in range(len(self.manifest.regions)):
            self.memory.load_input(index, request.folder)
        self.device.synchronize()
        restore = self._restorer() if request.repeat else None
        result = self._call()
        self.device.finish()
        compared = self.manifest.outcome == "returned" and not request.is_sanitized
        differences = self._differences(result) if compared else []
        if request.output_folder:
            self._save_outputs(result, request.output_folder)
        times = self.device.time_calls(self._call, request.repeat, restore, is_cold=True) if request.repeat else []
        return ReplayOutcome(tuple(differences), tuple(times), compared, self.rebuilt)

    def _restore(self, binary: bytes) -> tuple[Memory, Callable[[], Any]]:
        """Load the binary. Return the call's memory, and a function that makes the call."""
        restored = RestoredCall(self.manifest, self.device, binary)
        memory = restored.allocate()
        return memory, restored.bind(memory)

    def _must_rebuild(self) -> bool:
        request, recipe = self.request, self.manifest.recipe
        if not recipe:
            return False
        other_target = self.device.target_if_different(recipe.target, self.manifest.device)
        return bool(request.edited_source or other_target or request.is_sanitized)

    def _target_to_build(self) -> str:
        recipe = self.manifest.recipe
        assert recipe
        other_target = self.device.target_if_different(recipe.target, self.manifest.device)
        return other_target or ";".join(map(_toolchains.get(recipe.backend).spell_target, recipe.target))

    def _rebuild(self, arch: str) -> tuple[Manifest, bytes]:
        function = rebuild.load_callable(self.request.folder, self.manifest, arch, self.request.edited_source)
        if self.request.is_sanitized:
            function = function.with_options(lineinfo=True)
        return rebuild.build_for_capture(function, None, self.manifest)

    def _restorer(self) -> Callable[[], None] | None:
        """Back up the regions that the call both reads and writes. Return a function that restores the backups."""
        pairs = []
        written = {view.region for view in self.manifest.views if view.written}
        for index, region in enumerate(self.manifest.regions):
            needs_restoring = index in written if region.input else region.fill != POISON
            if needs_restoring:
                span = self.memory.of_region(index)
                copy = span._replace(address=self.device.allocate(span.memory, span.size))
                copy.copy_from(span.address)
                pairs.append((span, copy))

        def restore() -> None:
            for span, copy in pairs:
                span.copy_from(copy.address)

        return restore if pairs else None

    def _differences(self, result: Any) -> list[Difference]:
        manifest, rtol, atol = self.manifest, self.request.rtol, self.request.atol
        found = []
        for view in manifest.views:
            found += differences_in(self.memory.of_view(view), view, self.request)
        returned = result_text(manifest.result, result)
        if not tolerances.results_agree(manifest.result, manifest.returned, returned, rtol, atol):
            found.append(Difference(RESULT, 1, (), manifest.returned, returned))
        return found

    def _save_outputs(self, result: Any, folder: str) -> None:
        for view in self.manifest.views:
            if view.written:
                transfer.save(self.memory.of_view(view), folder, file_name_for(view.name))


def differences_in(span: Span, view: View, request: ReplayRequest) -> list[Difference]:
    """Compare memory with the captured output of a view, if it has one."""
    if not (view.output and span.size):
        return []
    deviation = transfer.compare(span, request.folder, view.output, view.dtype, request.rtol, request.atol)
    if not deviation:
        return []
    count, offset, expected, actual = deviation
    return [Difference(view.name, count, view.index_at(offset), expected, actual)]


def file_name_for(output: str) -> str:
    return re.sub(r"\W", "_", output) + ".bin"


if __name__ == "__main__":
    server.serve(server.Service(functools.partial(answer, Replayer)))
