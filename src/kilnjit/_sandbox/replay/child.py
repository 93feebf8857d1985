"""Makes captured calls again, and compares and times them. This is the program of a sandbox."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kilnjit import _toolchains
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import View
from kilnjit._sandbox import rebuild, sandbox, tolerances
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture import transfer
from kilnjit._sandbox.capture.snapshot import POISON, result_text
from kilnjit._sandbox.replay.messages import (
    Failure,
    Mismatch,
    ReplayOutcome,
    ReplayRequest,
    output_name,
    variable_symbols,
)
from kilnjit._sandbox.restored_call import Code, RestoredCall, captured_code
from kilnjit.errors import Error


def answer(request: Any, device: Device) -> object:
    try:
        outcome = _Replayer(request, device).run()
    except (OSError, MemoryError, OverflowError) as error:
        outcome = ReplayOutcome(failure=Failure("CaptureError", f"the call cannot be set up: {error}."))
    except Error as error:
        outcome = ReplayOutcome(failure=Failure.of(error))
    return outcome


class _Replayer:
    def __init__(self, request: ReplayRequest, device: Device) -> None:
        self.request = request
        self.device = device
        self.manifest = capture_folder.read(request.folder)
        capture_folder.check_files(request.folder, self.manifest)
        self.rebuilt = False
        self.restored = RestoredCall(self.manifest, device, self._choose_code())
        self.memory = self.restored.allocate()

    def run(self) -> ReplayOutcome:
        call = self.restored.bind(self.memory)
        self.memory.load_inputs(self.request.folder)
        restore = self._restorer() if self.request.repeat else None
        result = call()
        self.device.finish()
        mismatches = self._find_mismatches(result_text(self.manifest.result, result)) if self.request.compare else []
        self._save_outputs()
        times = self.device.time_calls(call, self.request.repeat, restore, is_cold=True) if self.request.repeat else []
        compared = self.request.compare and self.manifest.outcome == "returned"
        return ReplayOutcome(tuple(mismatches), tuple(times), compared, self.rebuilt)

    def _choose_code(self) -> Code:
        """Return the captured binary, or a new build if that one will not do."""
        request, manifest = self.request, self.manifest
        if manifest.recipe:
            recipe = manifest.recipe.to_recipe()
            other_target = self.device.target_if_different(recipe.target, manifest.device)
            if request.edited_source or other_target or request.needs_line_info:
                arch = other_target or ";".join(map(_toolchains.get(recipe.backend).spell_target, recipe.target))
                return self._rebuild(arch)
        return captured_code(request.folder, manifest)

    def _rebuild(self, arch: str) -> Code:
        function = rebuild.load_callable(self.request.folder, self.manifest, arch, self.request.edited_source)
        if self.request.needs_line_info:
            function = function.with_options(lineinfo=True)
        origin = function._origin(None)
        assert origin is not None
        _, artifact, entry = origin
        assert entry.signature is not None
        rebuild.check_same_parameters(entry.signature, self.manifest)
        self.rebuilt = True
        return Code(artifact.binary, entry.symbol, variable_symbols(artifact))

    def _restorer(self) -> Callable[[], None] | None:
        """Copy the memory that the call both reads and writes, and return a function that copies it back."""
        pairs = []
        written = {view.region for view in self.manifest.views if view.written}
        for index, region in enumerate(self.manifest.regions):
            needs_restoring = index in written if region.input else region.fill != POISON
            if needs_restoring:
                span = self.memory.of_region(index)
                copy = self.device.allocate(span.memory, span.size)
                self.device.copy_within(span.memory, copy, span.address, span.size)
                pairs.append((span, copy))

        def restore() -> None:
            for span, copy in pairs:
                self.device.copy_within(span.memory, span.address, copy, span.size)

        return restore if pairs else None

    def _find_mismatches(self, returned: str | None) -> list[Mismatch]:
        found = [self._compare_output(view) for view in self.manifest.views]
        found.append(self._compare_result(returned))
        return [mismatch for mismatch in found if mismatch]

    def _compare_output(self, view: View) -> Mismatch | None:
        request, span = self.request, self.memory.of_view(view)
        if view.output is None or not span.size:
            return None
        comparison = transfer.compare(span, request.folder, view.output, view.dtype, request.rtol, request.atol)
        differing, offset, expected, actual = comparison
        if not differing:
            return None
        if not tolerances.is_floating(view.dtype):
            expected, actual = int(expected), int(actual)
        return Mismatch(view.name, differing, view.index_at(offset), expected, actual)

    def _compare_result(self, returned: str | None) -> Mismatch | None:
        expected = self.manifest.returned if self.manifest.outcome == "returned" else None
        if expected is None or returned is None or returned == expected:
            return None
        is_floating = self.manifest.result.kind in ("real", "complex")
        if is_floating and tolerances.are_close(expected, returned, self.request.rtol, self.request.atol):
            return None
        return Mismatch("the result", 1, (), expected, returned)

    def _save_outputs(self) -> None:
        for view in self.manifest.views:
            if view.written and self.request.output_folder:
                transfer.save(self.memory.of_view(view), self.request.output_folder, output_name(view))


if __name__ == "__main__":
    sandbox.serve(answer)
