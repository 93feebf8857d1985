"""Makes a captured call again. It runs in a process of its own, `python -m kilnjit._replay.child`, which may crash."""

from __future__ import annotations

import functools
import json
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kilnjit import _backends, _core
from kilnjit._api.callables import Prepared
from kilnjit._call.plan import make_plan
from kilnjit._call.signature import Signature, Type
from kilnjit._capture import folder as capture_folder
from kilnjit._capture import transfer
from kilnjit._capture.snapshot import result_text
from kilnjit._capture.transfer import Span
from kilnjit._formats import json_codec
from kilnjit._formats.capture import SOURCES, Argument, Blob, View
from kilnjit._recipe import relocation
from kilnjit._recipe.artifact import Artifact, EntryPoint, Report
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay import rebuild
from kilnjit._replay.messages import ReplayOutcome, ReplayRequest, output_name
from kilnjit._system.run_paths import with_run_paths
from kilnjit.errors import Error

# As torch.testing has them.
_USUAL_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Stage:
    def __init__(self, order: ReplayRequest) -> None:
        self.order, self.manifest = order, capture_folder.read(order.folder)
        capture_folder.check_files(order.folder, self.manifest)
        on_host = self.manifest.device == "host"
        self.device = _backends.open_device(self.manifest.target, -1 if on_host else order.device)
        self.addresses: list[int] = []
        self.rebuilt = False

    def run(self) -> ReplayOutcome:
        self.device.open_stream()
        call = self._foreign_call() if self.manifest.target == "triton" else self._call()
        self._restore(everything=True)
        returned = result_text(self.manifest.result, self.device.timed(call)[0])
        expected = dict(self._expected())
        differences = [*self._differences(expected), *self._other_result(returned)]
        wrote = self._save_outputs()
        seconds = []
        for _ in range(self.order.repeat):
            self._restore(everything=False)
            seconds.append(self.device.timed(call)[1])
        compared = bool(self.order.expected) or (self.order.expected is None and self.manifest.outcome == "returned")
        return ReplayOutcome(tuple(differences), tuple(seconds), returned, compared, wrote, self.rebuilt)

    def _code(self, recipe: Recipe) -> tuple[Artifact, str, dict[str, str]]:
        """The binary, the entry's symbol, and the variables' symbols where they are not the captured ones."""
        order, manifest = self.order, self.manifest
        if order.code:
            with open(order.code.path, "rb") as file:
                return Artifact(file.read(), "", Report(), {}, {}), order.code.symbol, order.code.variables
        other = self.device.target_if_different(recipe.target, manifest.device)
        if not (order.source or other):
            folders = [f"{order.folder}/{SOURCES}/{path}" for path in manifest.run_paths]
            binary = with_run_paths(capture_folder.read_blob(order.folder, manifest.binary), recipe.run_paths, folders)
            return Artifact(binary, "", Report(), {}, {}), manifest.symbol, {}
        arch = other or ";".join(map(_backends.get(recipe.backend).spell_target, recipe.target))
        origin = rebuild.callable_of(order.folder, manifest, arch, order.source)._origin(None)
        assert origin is not None and origin[2].signature is not None
        rebuild.check_fits(origin[2].signature, manifest)
        self.rebuilt = True
        return origin[1], origin[2].symbol, variables_of(origin[1])

    def _call(self) -> Callable[[], Any]:
        manifest = self.manifest
        assert manifest.recipe is not None
        recipe = manifest.recipe.to_recipe()
        artifact, symbol, variables = self._code(recipe)
        recipe = relocation.with_local_torch(recipe)
        # The arguments are packed already, so each is passed as a struct of its size.
        types = tuple(
            Type("record", item.type, "struct", len(item.packed) // 2, item.align) for item in manifest.arguments
        )
        signature = Signature(
            manifest.name, manifest.result.to_type(), types, tuple(item.name for item in manifest.arguments)
        )
        backend = _backends.get(recipe.backend)
        if not (launch := self.order.launch or manifest.launch):
            self._allocate({})
            function = Prepared(
                backend.load_library(artifact, recipe).plan_for(EntryPoint(manifest.name, None, symbol, signature), {})
            )
            return function.bind(*map(self._packed, manifest.arguments))
        kernels = backend.load_kernels(artifact, recipe)

        def find_variable(variable: str) -> tuple[int, int]:
            return _core.in_context(self.device.index, functools.partial(kernels.variable, variable), True)

        places: dict[int, int] = {}
        for view in manifest.views:
            if captured := manifest.regions[view.region].symbol:
                own = variables.get(view.name.removeprefix("::")) if self.rebuilt or self.order.code else captured
                address, size = find_variable(own) if own else (0, 0)
                places |= {view.region: address} if size == manifest.regions[view.region].size else {}
        self._allocate(places)
        kernel = Prepared(
            make_plan(signature, "kernel", {})._replace(load_kernel=functools.partial(kernels.kernel, symbol))
        )
        return kernel.bind(*map(self._packed, manifest.arguments), **launch._asdict(), stream=self.device.stream)

    def _foreign_call(self) -> Callable[[], None]:
        self._allocate({})
        image = capture_folder.read_blob(self.order.folder, self.manifest.binary)
        arguments = b"".join(map(self._packed, self.manifest.arguments))
        return self.device.bind_foreign_kernel(image, self.manifest, arguments)

    def _allocate(self, variables: dict[int, int]) -> None:
        """Each region ends where its allocation does, so that a sanitizer sees the first byte past it."""
        for index, region in enumerate(self.manifest.regions):
            size = region.remainder + region.size
            self.addresses.append(variables.get(index) or self.device.allocate(region.memory, size) + region.remainder)

    def _packed(self, item: Argument) -> bytes:
        device = self.device
        if item.kind == "value":
            return bytes.fromhex(item.packed)
        if item.kind in ("stream", "ffts"):
            return int(device.stream if item.kind == "stream" else device.ffts_address()).to_bytes(8, "little")
        address = self.addresses[item.region] + item.offset
        return bytes(
            device.encode_tensor_map(item.map, address)
            if item.map
            else address.to_bytes(8, "little") + bytes.fromhex(item.packed)[8:]
        )

    def _span(self, region: int, start: int, size: int) -> Span:
        return Span(self.device, self.manifest.regions[region].memory, self.addresses[region] + start, size)

    def _restore(self, everything: bool) -> None:
        written = {view.region for view in self.manifest.views if view.written}
        for index, region in enumerate(self.manifest.regions):
            if not region.input:
                transfer.fill(self._span(index, 0, region.size), bytes.fromhex(region.fill))
            elif everything or index in written:
                transfer.load(self._span(index, 0, region.size), self.order.folder, region.input)
        self.device.synchronize()

    def _expected(self) -> Iterator[tuple[View, tuple[str, Blob]]]:
        for view in self.manifest.views:
            if self.order.expected and view.written:
                yield view, (self.order.expected, Blob(output_name(view), view.span[1], None))
            elif self.order.expected is None and view.output:
                yield view, (self.order.folder, view.output)

    def _tolerances(self, dtype: str) -> tuple[float, float]:
        rtol, atol = _USUAL_TOLERANCES.get(_PARTS.get(dtype, dtype), (0.0, 0.0))
        return (
            rtol if self.order.rtol is None else self.order.rtol,
            atol if self.order.atol is None else self.order.atol,
        )

    def _differences(
        self, expected: dict[View, tuple[str, Blob]]
    ) -> Iterator[tuple[str, int, tuple[int, ...], Any, Any]]:
        for view, file in expected.items():
            count, offset, *values = transfer.compare(
                self._span(view.region, *view.span), *file, view.dtype, *self._tolerances(view.dtype)
            )
            if count:
                wanted, got = values if "float" in view.dtype or view.dtype in _PARTS else map(int, values)
                yield view.name, count, view.index_at(offset), wanted, got

    def _other_result(self, returned: str | None) -> Iterator[tuple[str, int, tuple[int, ...], Any, Any]]:
        recorded = self.manifest.returned if self.manifest.outcome == "returned" else None
        wanted, result = recorded if self.order.expected is None else self.order.returned, self.manifest.result
        if wanted is None or returned in (None, wanted):
            return
        if result.kind in ("real", "complex"):
            rtol, atol = self._tolerances(result.dtype)
            allowed = atol + rtol * abs(complex(wanted))
            if (rtol or atol) and abs(complex(returned or 0) - complex(wanted)) <= allowed < math.inf:
                return
        yield "the result", 1, (), wanted, returned

    def _save_outputs(self) -> bool:
        wrote = False
        for view in self.manifest.views if self.order.output else ():
            region = self.manifest.regions[view.region]
            if view.written and self.order.output:
                transfer.save(self._span(view.region, *view.span), self.order.output, output_name(view))
                whole = self._span(view.region, 0, region.size)
                wrote = wrote or transfer.differs(whole, self.order.folder, region.input)
        return wrote


def variables_of(artifact: Artifact) -> dict[str, str]:
    return {name: symbol for name, symbol, _ in artifact.report.variables}


def main(order: str, answer: str) -> None:
    try:
        stage = Stage(json_codec.load(ReplayRequest, json.loads(order)))
        finding = stage.device.within(stage.run)
    except (OSError, MemoryError, OverflowError) as error:
        finding = ReplayOutcome(error=("CaptureError", f"the call cannot be set up: {error}."))
    except Error as error:
        public = next(kind for kind in type(error).__mro__ if Error in kind.__bases__)
        finding = ReplayOutcome(error=(public.__name__, str(error)))
    with open(answer, "w") as file:
        json.dump(json_codec.dump(finding), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
