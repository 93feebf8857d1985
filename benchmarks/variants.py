"""DeepGEMM's bf16 GEMM: building its variants against one `nvcc -cubin` each, and running it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import kilnjit as kj
from benchmarks.harness import ROOT, Report, interleaved, loop, timed, timed_with_peak
from kilnjit._cache.store import Store
from kilnjit._model import template_args
from kilnjit._system import settings, workers
from kilnjit._toolchains.cuda import toolchain
from tests import deep_gemm as gemm
from tests import workloads

SHAPES = [
    {"n": n, "k": k, "block_n": block_n, "stages": stages, "cluster": cluster}
    for n, k, block_n, stages, cluster in itertools.product((4096, 7168), (4096, 2048), (256, 128), (3, 2), (2, 1))
]
CORES = 2
_BUILD_ONE = """
import json, sys, time
from tests import deep_gemm
start = time.perf_counter()
assert not deep_gemm.variant(deep_gemm.library(sys.argv[1], arch="90"), **json.loads(sys.argv[2])).compile().cached
print(time.perf_counter() - start)
"""


def _with_nvcc(shape: dict[str, int]) -> None:
    """As DeepGEMM and DeepEP do it."""
    nvcc = toolchain.find_nvcc(settings.read(), Store(settings.read()).cached_probe).command
    name = "deep_gemm::sm90_bf16_gemm_impl" + template_args.spell(gemm.template_arguments(**shape), {})
    with tempfile.TemporaryDirectory() as folder:
        unit = f"#include <deep_gemm/impls/sm90_bf16_gemm.cuh>\nstatic void unused() {{ auto p = (void*)&{name}; }}"
        Path(folder, "k.cu").write_text(unit)
        flags = ["-std=c++20", "-O3", "-w", *gemm.FLAGS, "-gencode=arch=compute_90a,code=sm_90a"]
        subprocess.run([*nvcc, "-cubin", *flags, f"-I{workloads.folder('deep_gemm')}", "k.cu"], cwd=folder, check=True)
        if b"sm90_bf16_gemm_impl" not in Path(folder, "k.cubin").read_bytes():
            raise RuntimeError("nvcc built no kernel")


@contextlib.contextmanager
def _cold_library() -> Iterator[kj.Library]:
    """With an empty cache and no worker."""
    before = os.environ["KILNJIT_CACHE_DIR"]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILNJIT_CACHE_DIR"] = cache
        workers.end_all()
        yield gemm.library(workloads.folder("deep_gemm"), arch="90")
    os.environ["KILNJIT_CACHE_DIR"] = before


def _check(built: kj.Compiled) -> None:
    if built.cached or len(built.signature.parameters) != 7:
        raise RuntimeError(f"{built.signature} was not built afresh")


def one_at_a_time(report: Report) -> None:
    samples: dict[str, list[float]] = {"first": [], "new process": [], "further": [], "nvcc": []}
    for turn in range(5):
        first_shape, second_shape, *later_shapes = SHAPES[turn::6]
        with _cold_library() as lib:
            samples["first"].append(_in_new_process(first_shape))
            samples["new process"].append(_in_new_process(second_shape))
            gemm.variant(lib, **later_shapes.pop()).compile()
            for shape in later_shapes:
                variant = gemm.variant(lib, **shape)
                samples["further"].append(timed(lambda: _check(variant.compile())))  # noqa: B023
            if "nvrtc" not in variant.compile().command[0]:
                raise RuntimeError("a further variant has left NVRTC's route")
            size = variant.compile().path.stat().st_size
        samples["nvcc"].append(timed(functools.partial(_with_nvcc, first_shape)))
    first, new_process, further, nvcc = map(statistics.median, samples.values())
    report.speedup("First GEMM variant", first, "nvcc", nvcc, 1)
    report.speedup("A new process's first variant", new_process, "the cache's very first", first, 3)
    report.speedup("Each further variant", further, "nvcc", nvcc, 7)
    report.amount("A variant's binary", size / 1000, "KB", 50)


def _in_new_process(shape: dict[str, int]) -> float:
    command = [sys.executable, "-c", _BUILD_ONE, str(workloads.folder("deep_gemm")), json.dumps(shape)]
    return float(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)


def many(report: Report) -> None:
    """On two cores, and on all of them if there are more: then nvcc needs few rounds, and the first parse dominates."""
    every = sorted(os.sched_getaffinity(0))
    for cores in dict.fromkeys((CORES, len(every))):
        os.sched_setaffinity(0, every[:cores])
        with _cold_library() as lib:
            ours, peak = timed_with_peak(
                lambda: [*map(_check, kj.precompile(gemm.variant(lib, **shape) for shape in SHAPES))]
            )
        workers.end_all()
        with ThreadPoolExecutor(cores) as pool:
            nvcc, nvcc_peak = timed_with_peak(lambda: [*pool.map(_with_nvcc, SHAPES)])
        os.sched_setaffinity(0, every)
        report.speedup(f"{len(SHAPES)} variants on {cores} cores", ours, "nvcc", nvcc, 4)
        report.amount(f"Their compilers' peak memory (nvcc's: {nvcc_peak:.0f} MB)", peak, "MB")


def on_device(report: Report) -> None:
    import torch

    from benchmarks.calls import bare_library

    include = workloads.folder("deep_gemm")
    a, b, d = torch.randn(3, 4096, 4096, device="cuda", dtype=torch.bfloat16)

    def device_seconds(kernel: kj.Kernel) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        d.fill_(float("nan"))
        start.record()
        for _ in range(20):
            gemm.gemm(kernel, a, b, d)
        end.record()
        torch.testing.assert_close(d, a @ b.T)
        return float(start.elapsed_time(end)) / 20e3

    kernels = {name: gemm.variant(gemm.library(include, compiler=name)) for name in ("auto", "nvcc")}
    times = interleaved({name: functools.partial(device_seconds, kernel) for name, kernel in kernels.items()}, 61)
    report.ratio("The GEMM's own time, from `auto`", times["auto"], "from nvcc", times["nvcc"], "us", 1.02)

    # Few enough launches that the queue never fills, so this is the host's time.
    count, bare, built = 100, bare_library(), kernels["auto"].compile()
    function = kj.pointer(bare.load_kernel(built.path.read_bytes(), built._entry.symbol))
    boxes = {"a": (128, 64), "b": (256, 64), "d": (128, 64)}
    maps = ", ".join(f"tensor_map({name}, box={box}, swizzle=128, l2_promotion=256)" for name, box in boxes.items())
    call = f"kernel(None, 4096, 4096, 4096, {maps}, grid=132, block=384, cluster=2, smem=213_248)"
    runs = {
        "C": lambda: bare.gemm_launches(function, a, b, d, 4096, count),
        "kilnjit": loop(call, {"tensor_map": kj.tensor_map, "kernel": kernels["auto"], "a": a, "b": b, "d": d}, count),
    }

    def checked(run: Any) -> float:
        d.fill_(float("nan"))
        torch.cuda.synchronize()
        seconds: float = run()
        torch.testing.assert_close(d, a @ b.T)
        return seconds

    times = interleaved({name: functools.partial(checked, run) for name, run in runs.items()}, 41)
    report.ratio("Launch with three new tensor maps", times["kilnjit"], "the same calls from C", times["C"], "us", 1.5)
