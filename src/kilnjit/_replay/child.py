"""Makes a captured call again, and compares and times it.

This runs in a process of its own, as `python -m kilnjit._replay.child REQUEST OUTCOME_FILE`, since the call may crash.
"""

from __future__ import annotations

import functools
import json
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from kilnjit import _backends, _core
from kilnjit._api.callables import Prepared
from kilnjit._call.plan import make_plan
from kilnjit._call.signature import ADDRESS_SIZE, Signature, Type
from kilnjit._capture import folder as capture_folder
from kilnjit._capture import transfer
from kilnjit._capture.snapshot import VARIABLE_PREFIX, result_text
from kilnjit._capture.transfer import Span
from kilnjit._formats import json_codec
from kilnjit._formats.capture import SOURCES, Argument, Blob, Launch, View
from kilnjit._recipe import relocation
from kilnjit._recipe.artifact import Artifact, EntryPoint, Report
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay import rebuild
from kilnjit._replay.messages import Failure, Mismatch, ReplayOutcome, ReplayRequest, output_name, variable_symbols
from kilnjit._system.run_paths import with_run_paths
from kilnjit.errors import Error

# The rtol and atol of each dtype are those of torch.testing.
_DEFAULT_TOLERANCES = {
    "float16": (1e-3, 1e-5),
    "bfloat16": (1.6e-2, 1e-5),
    "float32": (1.3e-6, 1e-5),
    "float64": (1e-7, 1e-7),
}
_COMPLEX_PART_DTYPES = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def main(request_json: str, outcome_path: str) -> None:
    try:
        replayer = _Replayer(json_codec.load(ReplayRequest, json.loads(request_json)))
        outcome = replayer.device.within(replayer.run)
    except (OSError, MemoryError, OverflowError) as error:
        outcome = ReplayOutcome(failure=Failure("CaptureError", f"the call cannot be set up: {error}."))
    except Error as error:
        # The parent process raises it again as one of the public classes that derive directly from Error.
        public_class = next(base for base in type(error).__mro__ if Error in base.__bases__)
        outcome = ReplayOutcome(failure=Failure(public_class.__name__, str(error)))
    with open(outcome_path, "w") as file:
        json.dump(json_codec.dump(outcome), file)


class _Code(NamedTuple):
    """The binary that a replay runs."""

    artifact: Artifact
    symbol: str  # The entry point's symbol.
    variable_symbols: dict[str, str] | None  # None means that the captured symbols still hold.


class _Replayer:
    def __init__(self, request: ReplayRequest) -> None:
        self.request = request
        self.manifest = capture_folder.read(request.folder)
        capture_folder.check_files(request.folder, self.manifest)
        on_host = self.manifest.device == "host"
        self.device = _backends.open_device(self.manifest.target, -1 if on_host else request.device)
        self.region_addresses: list[int] = []
        self.rebuilt = False

    def run(self) -> ReplayOutcome:
        self.device.open_stream()
        call = self._bind_foreign_call() if self.manifest.target == "triton" else self._bind_call()
        self._restore_inputs(only_written=False)
        result, _ = self.device.timed(call)
        returned = result_text(self.manifest.result, result)
        mismatches = self._find_mismatches(returned) if self.request.compare else []
        changed_outputs = self._save_outputs()
        times = []
        for _ in range(self.request.repeat):
            self._restore_inputs(only_written=True)
            _, seconds = self.device.timed(call)
            times.append(seconds)
        has_expected_outputs = bool(self.request.expected_folder) or self.manifest.outcome == "returned"
        return ReplayOutcome(
            mismatches=tuple(mismatches),
            seconds=tuple(times),
            returned=returned,
            compared=self.request.compare and has_expected_outputs,
            changed_outputs=changed_outputs,
            rebuilt=self.rebuilt,
        )

    def _bind_call(self) -> Callable[[], Any]:
        """Load the binary, allocate the regions, and return a function that makes the call."""
        assert self.manifest.recipe is not None
        recipe = self.manifest.recipe.to_recipe()
        code = self._choose_code(recipe)
        recipe = relocation.with_local_torch(recipe)
        if launch := self.request.launch or self.manifest.launch:
            return self._bind_kernel(code, recipe, launch)
        return self._bind_function(code, recipe)

    def _choose_code(self, recipe: Recipe) -> _Code:
        """Return the binary that the request names, or the captured one, or a new build if that one will not do."""
        request, manifest = self.request, self.manifest
        if request.binary:
            with open(request.binary.path, "rb") as file:
                return _Code(_artifact_of(file.read()), request.binary.symbol, request.binary.variable_symbols)
        other_target = self.device.target_if_different(recipe.target, manifest.device)
        if request.edited_source or other_target:
            arch = other_target or ";".join(map(_backends.get(recipe.backend).spell_target, recipe.target))
            return self._rebuild(arch)
        binary = capture_folder.read_blob(request.folder, manifest.binary)
        library_folders = [f"{request.folder}/{SOURCES}/{path}" for path in manifest.run_paths]
        binary = with_run_paths(binary, recipe.run_paths, library_folders)
        return _Code(_artifact_of(binary), manifest.symbol, variable_symbols=None)

    def _rebuild(self, arch: str) -> _Code:
        function = rebuild.load_callable(self.request.folder, self.manifest, arch, self.request.edited_source)
        origin = function._origin(None)
        assert origin is not None
        _, artifact, entry = origin
        assert entry.signature is not None
        rebuild.check_same_parameters(entry.signature, self.manifest)
        self.rebuilt = True
        return _Code(artifact, entry.symbol, variable_symbols(artifact))

    def _bind_function(self, code: _Code, recipe: Recipe) -> Callable[[], Any]:
        self._allocate_regions({})
        library = _backends.get(recipe.backend).load_library(code.artifact, recipe)
        entry = EntryPoint(self.manifest.name, None, code.symbol, self._packed_signature())
        function = Prepared(library.plan_for(entry, {}))
        return function.bind(*self._packed_arguments())

    def _bind_kernel(self, code: _Code, recipe: Recipe, launch: Launch) -> Callable[[], Any]:
        kernels = _backends.get(recipe.backend).load_kernels(code.artifact, recipe)
        self._allocate_regions(self._find_variables(code, kernels.variable))
        plan = make_plan(self._packed_signature(), "kernel", {})
        kernel = Prepared(plan._replace(load_kernel=functools.partial(kernels.kernel, code.symbol)))
        return kernel.bind(*self._packed_arguments(), **launch._asdict(), stream=self.device.stream)

    def _bind_foreign_call(self) -> Callable[[], None]:
        self._allocate_regions({})
        image = capture_folder.read_blob(self.request.folder, self.manifest.binary)
        return self.device.bind_foreign_kernel(image, self.manifest, b"".join(self._packed_arguments()))

    def _find_variables(self, code: _Code, look_up: Callable[[str, int, int], tuple[int, int]]) -> dict[int, int]:
        """Return the address of each captured variable that the binary has with the same size, by its region."""
        addresses = {}
        for view in self.manifest.views:
            region = self.manifest.regions[view.region]
            if not region.symbol:
                continue
            symbol: str | None = region.symbol
            if code.variable_symbols is not None:
                symbol = code.variable_symbols.get(view.name.removeprefix(VARIABLE_PREFIX))
            if not symbol:
                continue
            address, size = _core.in_context(self.device.index, functools.partial(look_up, symbol), True)
            if size == region.size:
                addresses[view.region] = address
        return addresses

    def _allocate_regions(self, variable_addresses: dict[int, int]) -> None:
        """Give memory to each region that is not a variable of the binary."""
        for index, region in enumerate(self.manifest.regions):
            address = variable_addresses.get(index)
            if not address:
                # The region ends where its allocation does, so that a sanitizer sees the first byte past it.
                allocation = self.device.allocate(region.memory, region.remainder + region.size)
                address = allocation + region.remainder
            self.region_addresses.append(address)

    def _packed_signature(self) -> Signature:
        """Return a signature that takes each argument as a struct of its size, since they are packed already."""
        arguments = self.manifest.arguments
        types = tuple(Type("record", item.type, "struct", rebuild.packed_size(item), item.align) for item in arguments)
        names = tuple(item.name for item in arguments)
        return Signature(self.manifest.name, self.manifest.result.to_type(), types, names)

    def _packed_arguments(self) -> list[bytes]:
        return [self._pack(argument) for argument in self.manifest.arguments]

    def _pack(self, argument: Argument) -> bytes:
        """Return an argument's bytes, with this process's stream and addresses in place of the captured ones."""
        if argument.kind == "value":
            packed = bytearray.fromhex(argument.packed)
            for field in argument.fields:
                packed[field.place : field.place + rebuild.packed_size(field)] = self._pack(field)
            return bytes(packed)
        if argument.kind == "stream":
            return _pack_address(self.device.stream)
        if argument.kind == "ffts":
            return _pack_address(self.device.ffts_address())
        address = self.region_addresses[argument.region] + argument.offset
        if argument.map:
            return bytes(self.device.encode_tensor_map(argument.map, address))
        return _pack_address(address) + bytes.fromhex(argument.packed)[ADDRESS_SIZE:]

    def _span(self, region: int, start: int, size: int) -> Span:
        return Span(self.device, self.manifest.regions[region].memory, self.region_addresses[region] + start, size)

    def _restore_inputs(self, only_written: bool) -> None:
        written_regions = {view.region for view in self.manifest.views if view.written}
        for index, region in enumerate(self.manifest.regions):
            span = self._span(index, 0, region.size)
            if not region.input:
                transfer.fill(span, bytes.fromhex(region.fill))
            elif index in written_regions or not only_written:
                transfer.load(span, self.request.folder, region.input)
        self.device.synchronize()

    def _find_mismatches(self, returned: str | None) -> list[Mismatch]:
        found = [self._compare_output(view) for view in self.manifest.views]
        found.append(self._compare_result(returned))
        return [mismatch for mismatch in found if mismatch]

    def _compare_output(self, view: View) -> Mismatch | None:
        start, size = view.span
        if self.request.expected_folder:
            folder = self.request.expected_folder
            blob = Blob(output_name(view), size, crc32=None) if view.written else None
        else:
            folder = self.request.folder
            blob = view.output
        if blob is None:
            return None
        rtol, atol = self._tolerances(view.dtype)
        span = self._span(view.region, start, size)
        differing, offset, expected, actual = transfer.compare(span, folder, blob, view.dtype, rtol, atol)
        if not differing:
            return None
        is_floating = "float" in view.dtype or view.dtype in _COMPLEX_PART_DTYPES
        if not is_floating:
            expected, actual = int(expected), int(actual)
        return Mismatch(view.name, differing, view.index_at(offset), expected, actual)

    def _compare_result(self, returned: str | None) -> Mismatch | None:
        expected = self._expected_result()
        if expected is None or returned is None or returned == expected:
            return None
        result_type = self.manifest.result
        if result_type.kind in ("real", "complex"):
            rtol, atol = self._tolerances(result_type.dtype)
            allowed = atol + rtol * abs(complex(expected))
            if (rtol or atol) and math.isfinite(allowed) and abs(complex(returned) - complex(expected)) <= allowed:
                return None
        return Mismatch("the result", 1, (), expected, returned)

    def _expected_result(self) -> str | None:
        if self.request.expected_folder:
            return self.request.expected_result
        return self.manifest.returned if self.manifest.outcome == "returned" else None

    def _tolerances(self, dtype: str) -> tuple[float, float]:
        real_dtype = _COMPLEX_PART_DTYPES.get(dtype, dtype)
        default_rtol, default_atol = _DEFAULT_TOLERANCES.get(real_dtype, (0.0, 0.0))
        rtol = default_rtol if self.request.rtol is None else self.request.rtol
        atol = default_atol if self.request.atol is None else self.request.atol
        return rtol, atol

    def _save_outputs(self) -> bool:
        """Write the outputs if the request names a folder, and say whether any saved output differs from its input."""
        if not self.request.output_folder:
            return False
        changed = False
        for view in self.manifest.views:
            if not view.written:
                continue
            transfer.save(self._span(view.region, *view.span), self.request.output_folder, output_name(view))
            if not changed:
                region = self.manifest.regions[view.region]
                changed = transfer.differs(self._span(view.region, 0, region.size), self.request.folder, region.input)
        return changed


def _artifact_of(binary: bytes) -> Artifact:
    return Artifact(binary, suffix="", report=Report(), inputs={}, links={})


def _pack_address(address: int) -> bytes:
    return int(address).to_bytes(ADDRESS_SIZE, "little")


if __name__ == "__main__":
    main(*sys.argv[1:])
