"""The Platform that replays launches dumped by Triton-Ascend. Like Triton, it drives the NPU through libruntime."""

from __future__ import annotations

import functools
from collections.abc import Callable

from kilnjit import _core
from kilnjit._devices.ascend import runtime
from kilnjit._devices.ascend.device import Npu
from kilnjit._devices.platform import Platform
from kilnjit._devices.triton import capture
from kilnjit._model.formats.capture import Manifest


class TritonNpu(Npu):
    platform = "triton"

    def __init__(self, index: int) -> None:
        self._rt = runtime.Rt()
        super().__init__(index, self._rt)

    def ffts_address(self) -> int:
        return self._rt.ffts_address()

    def bind_foreign_kernel(self, image: bytes, manifest: Manifest, arguments: bytes) -> Callable[[], None]:
        assert manifest.launch is not None
        kernel = self._rt.load_kernel(image, manifest.symbol, vector_only=manifest.device == "aiv")
        blocks = manifest.launch.grid[0]
        return functools.partial(self._rt.launch, kernel, blocks, arguments, self.stream)


class TritonPlatform(Platform):
    name = "triton"
    table = _core.ASCEND_TABLE
    memories = {}

    def open_device(self, device: int, stream: int = 0) -> TritonNpu:
        return TritonNpu(device)

    def read_foreign_capture(self, folder: str) -> Manifest | None:
        return capture.read(folder)


PLATFORM = TritonPlatform()
