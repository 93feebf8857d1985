"""The sandbox process for replays. It reruns a captured call, compares the outputs, and optionally times the call."""

from __future__ import annotations

import re
from collections.abc import Callable

from kilnjit import _toolchains
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Manifest
from kilnjit._sandbox import rebuild, sandbox, tolerances
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON, result_text
from kilnjit._sandbox.replay.messages import Difference, ReplayOutcome, ReplayRequest
from kilnjit._sandbox.restored_call import RestoredCall, captured_binary
from kilnjit.errors import CaptureError, Error, LaunchError


def answer(request: ReplayRequest, device: Device) -> ReplayOutcome | Error:
    try:
        return _Replayer(request, device).run()
    except (OSError, MemoryError, OverflowError) as error:
        return CaptureError(f"the call cannot be set up: {error}.")
    except LaunchError as error:
        return ReplayOutcome(error=str(error))
    except Error as error:
        return sandbox.portable(error)


class _Replayer:
    def __init__(self, request: ReplayRequest, device: Device) -> None:
        self.request = request
        self.device = device
        self.manifest = capture_folder.read(request.folder)
        rebuilt = self._rebuild_if_needed()
        self.rebuilt = rebuilt is not None
        self.manifest, binary = rebuilt or (self.manifest, captured_binary(request.folder, self.manifest))
        self.restored = RestoredCall(self.manifest, device, binary)
        self.memory = self.restored.allocate()

    def run(self) -> ReplayOutcome:
        call = self.restored.bind(self.memory)
        for index in range(len(self.manifest.regions)):
            self.memory.load_input(index, self.request.folder)
        self.device.synchronize()
        restore = self._restorer() if self.request.repeat else None
        result = call()
        self.device.finish()
        compared = self.manifest.outcome == "returned" and not self.request.is_sanitized
        differences = self._differences(result_text(self.manifest.result, result)) if compared else []
        self._save_outputs()
        times = self.device.time_calls(call, self.request.repeat, restore, is_cold=True) if self.request.repeat else []
        return ReplayOutcome(tuple(differences), tuple(times), compared, self.rebuilt)

    def _rebuild_if_needed(self) -> tuple[Manifest, bytes] | None:
        request, manifest = self.request, self.manifest
        if not manifest.recipe:
            return None
        recipe = manifest.recipe.to_recipe()
        other_target = self.device.target_if_different(recipe.target, manifest.device)
        if not (request.edited_source or other_target or request.is_sanitized):
            return None
        arch = other_target or ";".join(map(_toolchains.get(recipe.backend).spell_target, recipe.target))
        function = rebuild.load_callable(request.folder, manifest, arch, request.edited_source)
        if request.is_sanitized:
            function = function.with_options(lineinfo=True)
        return rebuild.build_for_capture(function, None, manifest)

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

    def _differences(self, returned: str | None) -> list[Difference]:
        manifest, rtol, atol = self.manifest, self.request.rtol, self.request.atol
        found = []
        for view in manifest.views:
            span = self.memory.of_view(view)
            if not (view.output and span.size):
                continue
            if deviation := transfer.compare(span, self.request.folder, view.output, view.dtype, rtol, atol):
                count, offset, expected, actual = deviation
                found.append(Difference(view.name, count, view.index_at(offset), expected, actual))
        if not tolerances.results_agree(manifest.result, manifest.returned, returned, rtol, atol):
            found.append(Difference("the result", 1, (), manifest.returned, returned))
        return found

    def _save_outputs(self) -> None:
        for view in self.manifest.views:
            if view.written and self.request.output_folder:
                name = re.sub(r"\W", "_", view.name) + ".bin"
                transfer.save(self.memory.of_view(view), self.request.output_folder, name)


if __name__ == "__main__":
    sandbox.serve(answer)
