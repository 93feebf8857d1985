"""Makes a captured call again. It runs in a process of its own, `python -m kilnjit.captures.stage`, which may crash."""

from __future__ import annotations

import functools
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from kilnjit import _core, backends, parcels, plans, shapes
from kilnjit.artifact import Artifact, Entry, Report
from kilnjit.backends.ascend import runtime
from kilnjit.backends.ascend import targets as ascend_targets
from kilnjit.backends.cuda import driver
from kilnjit.backends.cuda import targets as cuda_targets
from kilnjit.backends.host.loader import with_run_paths
from kilnjit.callables import Prepared
from kilnjit.captures import devices, rebuilding, transfer
from kilnjit.captures import manifest as manifests
from kilnjit.captures.manifest import SOURCES, Argument, Blob, Launch, View
from kilnjit.captures.snapshot import result_text
from kilnjit.captures.transfer import Span
from kilnjit.errors import Error
from kilnjit.recipe import Recipe
from kilnjit.signature import Signature, Type


class Code(NamedTuple):
    """A binary to run in place of the captured one."""

    path: str
    symbol: str
    variables: dict[str, str]  # Each one's symbol.


class Order(NamedTuple):
    folder: str
    device: int = 0
    rtol: float | None = 0.0  # None is the dtype's usual.
    atol: float | None = 0.0
    repeat: int = 0
    output: str | None = None
    source: str | None = None
    code: Code | None = None
    launch: Launch | None = None
    expected: str | None = None  # A folder of outputs to compare with, in place of the recorded ones; "" for none.
    returned: str | None = None  # And the result that goes with them.


class Finding(NamedTuple):
    differences: tuple[tuple[str, int, tuple[int, ...], Any, Any], ...] = ()
    seconds: tuple[float, ...] = ()
    returned: str | None = None
    compared: bool = False
    wrote: bool = False  # Whether any output differs from its input. Only known if outputs were saved.
    rebuilt: bool = False
    error: tuple[str, str] | None = None  # Its class and text.


# As torch.testing has them.
_USUAL_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def output_name(view: View) -> str:
    return re.sub(r"\W", "_", view.name) + ".bin"


class Stage:
    def __init__(self, order: Order) -> None:
        self.order, self.manifest = order, manifests.read(order.folder)
        manifests.check_files(order.folder, self.manifest)
        on_host = self.manifest.device == "host"
        self.device = devices.choose(self.manifest.target, -1 if on_host else order.device)
        self.addresses: list[int] = []
        self.rebuilt = False

    def run(self) -> Finding:
        self.device.open_stream()
        call = self._triton_call() if self.manifest.target == "triton" else self._call()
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
        return Finding(tuple(differences), tuple(seconds), returned, compared, wrote, self.rebuilt)

    def _code(self) -> tuple[Artifact, str, dict[str, str]]:
        """The binary, the entry's symbol, and the variables' symbols where they are not the captured ones."""
        order, manifest, recipe = self.order, self.manifest, self.manifest.recipe
        assert recipe is not None
        if order.code:
            with open(order.code.path, "rb") as file:
                return Artifact(file.read(), "", Report(), {}, {}), order.code.symbol, order.code.variables
        other = self._other_target(recipe)
        if not (order.source or other):
            folders = [f"{order.folder}/{SOURCES}/{path}" for path in manifest.run_paths]
            binary = with_run_paths(manifests.read_blob(order.folder, manifest.binary), recipe.run_paths, folders)
            return Artifact(binary, "", Report(), {}, {}), manifest.symbol, {}
        arch = other or ";".join(f"sm_{name}" if name[0].isdigit() else name for name in recipe.target)
        origin = rebuilding.callable_of(order.folder, manifest, arch, order.source)._origin(None)
        assert origin is not None and origin[2].signature is not None
        rebuilding.check_fits(origin[2].signature, manifest)
        self.rebuilt = True
        return origin[1], origin[2].symbol, variables_of(origin[1])

    def _other_target(self, recipe: Recipe) -> str:
        """This device's target, if the captured binary has no code for it."""
        if isinstance(self.device, devices.Gpu):
            own = driver.capability(self.device.index)
            return str(own) if recipe.target and own not in map(cuda_targets.number_of, recipe.target) else ""
        if isinstance(self.device, devices.Npu) and self.device.name() != self.manifest.device:
            (target,) = ascend_targets.parse(self.device.name(), "the device")
            return target if target not in recipe.target else ""
        return ""

    def _call(self) -> Callable[[], Any]:
        manifest, (artifact, symbol, variables) = self.manifest, self._code()
        assert manifest.recipe is not None
        recipe = parcels.localised(manifest.recipe)
        # The arguments are packed already, so each is passed as a struct of its size.
        types = tuple(
            Type("record", item.type, "struct", len(item.packed) // 2, item.align) for item in manifest.arguments
        )
        signature = Signature(manifest.name, manifest.result, types, tuple(item.name for item in manifest.arguments))
        loader = backends.module(recipe.backend, "loader")
        if not (launch := self.order.launch or manifest.launch):
            self._allocate({})
            function = Prepared(loader.Module(artifact, recipe).plan(Entry(manifest.name, None, symbol, signature), {}))
            return function.bind(*map(self._packed, manifest.arguments))
        module = loader.DeviceModule(artifact, recipe)
        handle: int = _core.in_context(self.device.index, module.handle, True)
        places: dict[int, int] = {}
        for view in manifest.views:
            if captured := manifest.regions[view.region].symbol:
                own = variables.get(view.name.removeprefix("::")) if self.rebuilt or self.order.code else captured
                address, size = driver.module_variable(handle, own) if own else (0, 0)
                places |= {view.region: address} if size == manifest.regions[view.region].size else {}
        self._allocate(places)
        kernel = Prepared(plans.describe(signature, "kernel", functools.partial(module.function, symbol), 0, {}))
        return kernel.bind(*map(self._packed, manifest.arguments), **launch._asdict(), stream=self.device.stream)

    def _triton_call(self) -> Callable[[], None]:
        manifest, device = self.manifest, self.device
        assert isinstance(device, devices.Npu) and isinstance(device.runtime, runtime.Rt) and manifest.launch
        self._allocate({})
        image = manifests.read_blob(self.order.folder, manifest.binary)
        stub = device.runtime.load_kernel(image, manifest.symbol, vector_only=manifest.device == "aiv")
        arguments = b"".join(map(self._packed, manifest.arguments))
        return functools.partial(device.runtime.launch, stub, manifest.launch.grid[0], arguments, device.stream)

    def _allocate(self, variables: dict[int, int]) -> None:
        """Each region ends where its allocation does, so that a sanitizer sees the first byte past it."""
        for index, region in enumerate(self.manifest.regions):
            size = region.remainder + region.size
            self.addresses.append(variables.get(index) or self.device.allocate(region.memory, size) + region.remainder)

    def _packed(self, item: Argument) -> bytes:
        device: Any = self.device
        if item.kind == "value":
            return bytes.fromhex(item.packed)
        if item.kind in ("stream", "ffts"):
            return int(device.stream if item.kind == "stream" else device.runtime.ffts_address()).to_bytes(8, "little")
        address = self.addresses[item.region] + item.offset
        return bytes(
            device.encode(item.map, address)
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
        stage = Stage(shapes.load(Order, json.loads(order)))
        finding = stage.device.within(stage.run)
    except (OSError, MemoryError, OverflowError) as error:
        finding = Finding(error=("CaptureError", f"the call cannot be set up: {error}."))
    except Error as error:
        public = next(kind for kind in type(error).__mro__ if Error in kind.__bases__)
        finding = Finding(error=(public.__name__, str(error)))
    with open(answer, "w") as file:
        json.dump(shapes.dump(finding), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
