"""The cost of one warm call: on the host, and as a launch."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

import kilnjit as kj
from benchmarks import contenders
from benchmarks.harness import ROOT, Report, interleaved, loop, timed
from kilnjit._cache.store import Store
from kilnjit._system import settings
from kilnjit._toolchains.cuda import toolchain

N, ROUNDS = 8, 41
OTHER_KERNELS = """
#include <kilnjit/tensor.h>
using Vector = kilnjit::Tensor<float, 1>;
__global__ void by_tensor(Vector x, Vector y, Vector out, int n) {
  if (threadIdx.x < n) out(threadIdx.x) = x(threadIdx.x) + y(threadIdx.x);
}
template <class T> __global__ void typed(const T* x, const T* y, T* out, int n) {
  if (threadIdx.x < n) out[threadIdx.x] = x[threadIdx.x] + y[threadIdx.x];
}
"""


def checked(name: str, run: Callable[[], float], x: Any, y: Any, out: Any) -> Callable[[], float]:
    """Each round starts from a poisoned output and an idle device, and must end with the right sum."""

    def once() -> float:
        out[:] = float("nan")
        if getattr(out, "is_cuda", False):
            torch.cuda.synchronize()
        seconds = run()
        if getattr(out, "is_cuda", False):
            torch.cuda.synchronize()
        if not (out == x + y).all():
            raise RuntimeError(f"{name} gave a wrong result")
        return seconds

    once()
    return once


def _built(report: Report, builders: dict[str, tuple[str, Callable[[], Any]]]) -> dict[str, Any]:
    present = {name: build for name, (module, build) in builders.items() if report.has(module)}
    with ThreadPoolExecutor() as pool:
        return dict(zip(present, pool.map(lambda build: build(), present.values()), strict=True))


def host(report: Report) -> None:
    peers = {"tvm-ffi": ("tvm_ffi", contenders.tvm_ffi_host), "torch extension": ("ninja", contenders.torch_host)}
    functions = {"kilnjit": contenders.kilnjit_host(), **_built(report, peers)}
    tensors = torch.randn(3, N)
    runs = {}
    for kind, (x, y, out) in {"torch tensors": tensors, "NumPy arrays": np.array(tensors.numpy())}.items():
        for name, f in functions.items():
            if (name, kind) != ("torch extension", "NumPy arrays"):
                run = loop("f(x, y, out, n)", {"f": f, "x": x, "y": y, "out": out, "n": N}, 20_000)
                runs[f"{name}, {kind}"] = checked(name, run, x, y, out)
    times = interleaved(runs, ROUNDS)
    for kind in ("NumPy arrays", "torch tensors"):
        for name, peer, target in (("tvm-ffi", kind, 0.5), ("torch extension", "torch tensors", 1)):
            if name in functions:
                report.ratio(
                    f"Host call, {kind}", times[f"kilnjit, {kind}"], name, times[f"{name}, {peer}"], "us", target
                )


def unusual_tensors(report: Report) -> None:
    """Each is timed against contiguous tensors of several elements, in the same function."""
    lib = kj.inline("""
        #include <kilnjit/tensor.h>
        using Vector = kilnjit::Tensor<float, 1>;
        void by_pointer(const float* x, const float* y, float* out) { *out = *x + *y; }
        void by_tensor(Vector x, Vector y, Vector out) { out(0) = x(0) + y(0); }
    """)
    ordinary, single, strided = torch.randn(3, N), torch.randn(3, 1), torch.randn(3, 2 * N)[:, ::2]
    cases = {
        "pointers": (lib.by_pointer, ordinary, lambda x: x),
        "one element": (lib.by_pointer, single, lambda x: x),
        "kj.strided": (lib.by_pointer, strided, kj.strided),
        "tensors": (lib.by_tensor, ordinary, lambda x: x),
        "strided": (lib.by_tensor, strided, lambda x: x),
    }
    runs = {}
    for name, (f, tensors, wrap) in cases.items():
        names = dict(zip(("x", "y", "out"), map(wrap, tensors), strict=True))
        runs[name] = checked(name, loop("f(x, y, out)", {"f": f, **names}, 20_000), *tensors[:, :1])
    times = interleaved(runs, ROUNDS)
    for measure, name, peer in (
        ("one-element tensors", "one element", "pointers"),
        ("strided tensors, in `kj.strided` beforehand", "kj.strided", "pointers"),
        ("strided tensors, to `kilnjit::Tensor`", "strided", "tensors"),
    ):
        report.ratio(f"Host call, {measure}", times[name], "ordinary ones", times[peer], "us", 1.2)


def bare_library() -> kj.Library:
    return kj.load(ROOT / "benchmarks/bare.cpp", lang="cuda")


def launch(report: Report) -> None:
    count = 500
    x, y, out = torch.randn(3, N, device="cuda")
    kernel, bare = contenders.kilnjit_kernel(), bare_library()
    function = kj.pointer(bare.load_kernel(kernel.compile().path.read_bytes(), "add_kernel"))
    step = kernel.bind(x, y, out, N, grid=1, block=256, stream=torch.cuda.current_stream())
    side = torch.cuda.Stream()
    names = {"x": x, "y": y, "out": out, "n": N}
    runs = {
        "cuLaunchKernelEx from C": lambda: bare.launches(function, x, y, out, N, count),
        "kilnjit": loop("f(x, y, out, n, grid=1, block=256)", {"f": kernel, **names}, count),
        "step": loop("step()", {"step": step}, count),
        "side": loop("f(x, y, out, n, grid=1, block=256, stream=side)", {"f": kernel, "side": side, **names}, count),
    }
    compiled = {
        "tvm-ffi": ("tvm_ffi", contenders.tvm_ffi_kernel),
        "torch extension": ("ninja", contenders.torch_kernel),
    }
    runs |= {name: loop("f(x, y, out, n)", {"f": f, **names}, count) for name, f in _built(report, compiled).items()}
    if report.has("cuda.core"):
        own = dict(zip(("f", "stream", "config", "kernel"), contenders.cuda_core_kernel(), strict=True))
        call = "f(stream, config, kernel, x.data_ptr(), y.data_ptr(), out.data_ptr(), n)"
        runs["cuda.core"] = loop(call, {**own, **names, "n": np.int32(N)}, count)
    if report.has("cupy"):
        import cupy

        arrays = {name: cupy.from_dlpack(names[name]) for name in ("x", "y", "out")}
        runs["CuPy"] = loop(
            "f((1,), (256,), (x, y, out, n))", {"f": contenders.cupy_kernel(), **arrays, "n": np.int32(N)}, count
        )
    if report.has("triton"):
        runs["Triton"] = loop("f[(1,)](x, y, out, n)", {"f": contenders.triton_kernel(), **names}, count)
    times = interleaved({name: checked(name, run, x, y, out) for name, run in runs.items()}, 3 * ROUNDS)
    ours, bound, floor = times.pop("kilnjit"), times.pop("step"), "cuLaunchKernelEx from C"
    on_side_stream = times.pop("side")
    for name, seconds in times.items():
        report.ratio("Checked launch", ours, name, seconds, "us", 1.08 if name == floor else 1)
    report.ratio("`step()` with `stream=`", bound, floor, times[floor], "us", 1.08)
    report.ratio("Launch on a stream that is not current", on_side_stream, floor, times[floor], "us", None)


def other_launches(report: Report) -> None:
    """Launches with other kinds of array and callable, each against the bare driver."""
    count = 500
    x, y, out = tensors = torch.randn(3, N, device="cuda")
    kernel, bare = contenders.kilnjit_kernel(), bare_library()
    function = kj.pointer(bare.load_kernel(kernel.compile().path.read_bytes(), "add_kernel"))
    lib = kj.inline(OTHER_KERNELS, "cuda")
    winner = kj.tune(kernel, [{"block": 256}], x, y, out.zero_(), N, grid=1, quiet=True)
    strided, single = torch.randn(3, 2 * N, device="cuda")[:, ::2], torch.randn(3, 1, device="cuda")
    plain = "f(x, y, out, n, grid=1, block=256)"
    cases = {  # Each has a statement, its callable, its arrays, the tensors behind those, and a target.
        "contiguous tensors": (plain, kernel, tensors, tensors, 1.08),
        "strided tensors": (plain, lib.kernel("by_tensor"), strided, strided, 1.15),
        "one-element tensors": (plain, kernel, single, single, 1.15),
        "a subscript": (plain.replace("f", "f[x.dtype]"), lib.kernel("typed"), tensors, tensors, 1.15),
        "`tune`'s winner": ("f(x, y, out, n)", winner, tensors, tensors, 1.15),
    }
    if report.has("cupy"):
        import cupy

        arrays = [cupy.from_dlpack(tensor) for tensor in tensors]
        cases["CuPy arrays"] = (plain, kernel, arrays, tensors, 1.3)
        raw = "f((1,), (256,), (x, y, out, n32))"
        cases["`RawKernel`"] = (raw, contenders.cupy_kernel(), arrays, tensors, None)
    if report.has("jax"):
        import jax

        inputs = [jax.numpy.asarray(tensor.cpu().numpy()) for tensor in (x, y)]
        cases["JAX inputs"] = (plain, kernel, [*inputs, out], tensors, None)
    floor = "cuLaunchKernelEx from C"
    runs = {floor: checked(floor, lambda: bare.launches(function, x, y, out, N, count), x, y, out)}
    for name, (statement, f, arrays, behind, _) in cases.items():
        names = {"f": f, **dict(zip(("x", "y", "out"), arrays, strict=True)), "n": len(behind[0]), "n32": np.int32(N)}
        runs[name] = checked(name, loop(statement, names, count), *behind)
    times = interleaved(runs, 3 * ROUNDS)
    for name, (*_, target) in cases.items():
        if name == "`RawKernel`":
            report.ratio("Launch with CuPy arrays", times["CuPy arrays"], name, times[name], "us", 1)
        else:
            report.ratio(f"Launch with {name}", times[name], floor, times[floor], "us", target)


def further_kernel(report: Report) -> None:
    """A kernel that no cache has seen, in a process that has built others."""
    environment = settings.read()
    nvrtc = ctypes.CDLL(toolchain.find_nvrtc(environment, Store(environment).cached_probe).library)
    bare, serials = bare_library(), iter(range(np.random.default_rng().integers(1 << 30), 1 << 31))
    x, y, out = torch.randn(3, N, device="cuda")
    options = (ctypes.c_char_p * 2)(b"-arch=sm_%d%da" % torch.cuda.get_device_capability(), b"--no-cache")

    def source() -> str:
        return contenders.KERNEL.replace("i < n", f"i < n && n != {next(serials) + N + 1}")

    def by_hand() -> None:
        program, size = ctypes.c_void_p(), ctypes.c_size_t()
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), source().encode(), b"add.cu", 0, None, None)
        nvrtc.nvrtcCompileProgram(program, len(options), options)
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        image = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(program, image)
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
        bare.launches(kj.pointer(bare.load_kernel(image, "add_kernel")), x, y, out, N, 1)

    def ours() -> None:
        kj.inline(source(), "cuda").kernel("add_kernel")(x, y, out, N, grid=1, block=256)

    runs = {"bare": lambda: timed(by_hand), "ours": lambda: timed(ours)}
    times = interleaved({name: checked(name, run, x, y, out) for name, run in runs.items()}, ROUNDS)
    report.ratio("A further new kernel", times["ours"], "bare NVRTC and load", times["bare"], "ms", 1.3)
