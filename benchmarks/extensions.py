"""torch extensions: kilnjit.torch against torch.utils.cpp_extension, on the same source with the same flags."""

from __future__ import annotations

import functools
import importlib
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.calls import ROUNDS, N, checked
from benchmarks.harness import Report, in_new_process, interleaved, loop

LOADERS = {"ours": "kilnjit.torch", "torch": "torch.utils.cpp_extension"}


def load(report: Report) -> None:
    if not report.has("ninja"):
        return
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "add.cpp")
        source.write_text(contenders.EXTENSION)
        cold = {name: functools.partial(in_new_process, "extension", way, source) for name, way in LOADERS.items()}
        times = interleaved(cold, 3)
        report.speedup("A `.cpp` extension, on an empty cache", times["ours"], "torch", times["torch"])
        warm = {name: functools.partial(start, cache=folder) for name, start in cold.items()}
        interleaved(warm, 1)
        times = interleaved(warm, 7)
        report.ratio("Warm torch extension, new process", times["ours"], "torch", times["torch"], "ms", 0.3)


def stub(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "add.cpp").write_text(contenders.EXTENSION)
        Path(folder, "add_stub.py").write_text("import kilnjit\n@kilnjit.cpp_jit()\ndef run(x, y, out, n): ...")
        sys.path.append(folder)
        function, (x, y, out) = importlib.import_module("add_stub").run, torch.randn(3, N)
        function(x, y, out, N)
    names = {"x": x, "y": y, "out": out, "n": N}
    ways = {"stub": function, "bare": function._target}
    runs = {
        name: checked(name, loop("f(x, y, out, n)", {"f": f, **names}, 20_000), x, y, out) for name, f in ways.items()
    }
    times = interleaved(runs, ROUNDS)
    report.ratio("`cpp_jit` call", times["stub"], "the bare extension", times["bare"], "us", 1.15)
