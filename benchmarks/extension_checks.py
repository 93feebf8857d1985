"""kj.check of torch extensions: its time, the time to judge a new source, and its catches beside compute-sanitizer's.

As a program, this module is one of the processes that those measurements start.
"""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.nn import functional

import kilnjit as kj
import kilnjit.torch
from benchmarks.harness import ROOT, Report, timed
from tests.sandbox.check.planted import CASES as PLANTED
from tests.sandbox.check.planted import inputs
from tests.sandbox.extension import planted, sources
from tests.torch.extensions.cases import BY_NAME, CUDA_WARM_UP

ELEMENTS = 262_143  # 1 MB of float32, which does not end on a multiple of 16 bytes.
# For some sources in the style that models write: the shapes of the arguments, and the reference.
TASKS = {
    "softsign": ([(16, 16384)], functional.softsign),
    "batched_matmul": ([(16, 128, 96), (16, 96, 64)], torch.matmul),
    "hinge_loss": ([(131_072,), (131_072,)], lambda predictions, targets: (1 - predictions * targets).relu().mean()),
}
ENDING = [case for case in PLANTED if case.name != "spins_for_ever"]
SANITIZER = ["compute-sanitizer", "--destroy-on-device-error", "kernel", "--print-limit", "0", "--show-backtrace", "no"]
SANITIZER_TOOLS = ("memcheck", "initcheck", "racecheck")
SANITIZER_SECONDS = 40  # A fault can make a tool hang.
SELF = [sys.executable, "-m", "benchmarks.extension_checks"]


def _passes(*call: Any, **keywords: Any) -> None:
    if not (checked := kj.check(*call, **keywords)):
        raise RuntimeError(f"a right call has findings: {checked}")


def _right_call(report: Report, where: str, function: Any, *arguments: Any) -> None:
    first = timed(lambda: _passes(function, *arguments))
    report.amount(f"The first check of an extension's call, {where}", first, "s")
    seconds = statistics.median(timed(lambda: _passes(function, *arguments)) for _ in range(21))
    report.amount(f"Checking a right extension call on 1 MB, {where}", seconds, "ms", 0.3)
    compared = functools.partial(_passes, function, *arguments, reference=lambda x, *_: 2 * x)
    report.amount(
        f"The same with a reference, {where}", statistics.median(timed(compared) for _ in range(21)), "ms", 0.3
    )


def host(report: Report) -> None:
    _right_call(report, "on the host", sources.host().twice, torch.randn(ELEMENTS), 0)


def on_device(report: Report) -> None:
    _right_call(report, "on a GPU", sources.device().twice, torch.randn(ELEMENTS, device="cuda"), 0, 256)


def _task(loader: Any, name: str) -> tuple[Any, list[torch.Tensor], Any]:
    """Build a source. Return its function, the arguments and the reference."""
    shapes, reference = TASKS[name]
    function = getattr(BY_NAME[name].load(loader), f"{name}_cuda")
    return function, [torch.randn(shape, device="cuda") for shape in shapes], reference


def _judge_with_kilnjit(name: str) -> None:
    function, arguments, reference = _task(kilnjit.torch, name)
    _passes(function, *arguments, reference=reference)
    kj.bench(functools.partial(function, *arguments))


def _judge_with_torch(name: str) -> None:
    """Print the seconds that it takes. The sanitizer must start the program, so it gets a new process."""
    from torch.utils import cpp_extension

    torch.ones(1, device="cuda")
    start = time.perf_counter()
    function, arguments, reference = _task(cpp_extension, name)
    _run_self(["compute-sanitizer", "--error-exitcode", "1"], "call", name, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    torch.testing.assert_close(function(*arguments), reference(*arguments), rtol=1e-4, atol=1e-4)
    kj.bench(functools.partial(function, *arguments))
    print(time.perf_counter() - start)


def _call_once(name: str) -> None:
    from torch.utils import cpp_extension

    function, arguments, _ = _task(cpp_extension, name)
    function(*arguments).cpu()


def judging(report: Report) -> None:
    """Each side's process has started CUDA, and kilnjit's has judged one source before."""
    if not _has_sanitizer(report):
        return
    os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
    _passes(CUDA_WARM_UP.load(kilnjit.torch).negate_, torch.ones(8, device="cuda"))
    ours = [timed(functools.partial(_judge_with_kilnjit, name)) for name in TASKS]
    # torch's build of one source keeps two cores busy, so the three can run side by side.
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(max(1, (os.cpu_count() or 1) // 4)) as pool:
        printed = list(pool.map(lambda name: _run_self([], "judge", name, TORCH_EXTENSIONS_DIR=folder), TASKS))
    for name, seconds, text in zip(TASKS, ours, printed, strict=True):
        peer = "torch and compute-sanitizer"
        report.speedup(f"Building, checking and timing {name}", seconds, peer, float(text.split()[-1]), 10)


def _call_planted(library: str, first: str) -> None:
    """Call each faulty function from the one with the index `first` on, after a line that names it."""
    loader = importlib.machinery.ExtensionFileLoader("planted", library)
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("planted", loader, origin=library))
    loader.exec_module(module)
    for case in ENDING[int(first) :]:
        arguments = inputs(case, "cuda")
        print("CASE", case.name, flush=True)
        try:
            getattr(module, case.name)(*arguments, True).cpu()
        finally:
            time.sleep(0.2)  # The sanitizer prints from another process.


def _caught_by(tool: str, library: str, variables: dict[str, str]) -> set[str]:
    """Return the cases that a tool reports. A fault may end the program, which is then started at the next case."""
    parts: list[str] = []
    while len(parts) < len(ENDING):
        command = [*SANITIZER, "--tool", tool, *SELF, "planted", library, str(len(parts))]
        limited = ["timeout", "--signal", "KILL", str(SANITIZER_SECONDS), *command]
        printed = subprocess.run(limited, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True).stdout
        if "CASE " not in printed:
            raise RuntimeError(f"under {tool}, the program did not start:\n{printed[-2000:]}")
        parts += printed.split("CASE ")[1:]
        print(f"{tool} {variables}: {len(parts)} cases, {len(printed):,} characters", file=sys.stderr, flush=True)
    return {part.split()[0] for part in parts if re.search(r"=+ (Invalid|Uninit|Host API|Error: Race)", part)}


def catches(report: Report) -> None:
    if not _has_sanitizer(report):
        return
    module = planted.extension("cuda")
    start = time.perf_counter()
    ours = [case for case in ENDING if not planted.check(module, case, "cuda", True)]
    report.amount(f"Planted faults that kj.check catches, of {len(ENDING)}", len(ours), "faults")
    report.amount("The time of those checks", time.perf_counter() - start, "s")

    states = {"on": {}, "off": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}}
    with ThreadPoolExecutor(len(states) * len(SANITIZER_TOOLS)) as pool:
        runs = {
            state: [pool.submit(_caught_by, tool, module.__file__, variables) for tool in SANITIZER_TOOLS]
            for state, variables in states.items()
        }
    for state, futures in runs.items():
        caught = [future.result() for future in futures]
        report.amount(f"memcheck's catches, with torch's allocator {state}", len(caught[0]), "faults")
        together = set().union(*caught)
        missed = ", ".join(case.name for case in ENDING if case.name not in together)
        report.amount(f"With initcheck's and racecheck's too (they miss {missed})", len(together), "faults")


def _has_sanitizer(report: Report) -> bool:
    if not shutil.which("compute-sanitizer"):
        report.skipped.append("compute-sanitizer (not installed)")
    return bool(shutil.which("compute-sanitizer"))


def _run_self(wrapper: list[str], role: str, name: str, **variables: str) -> str:
    command = [*wrapper, *SELF, role, name]
    finished = subprocess.run(command, env=os.environ | variables, cwd=ROOT, capture_output=True, text=True)
    if finished.returncode:
        raise RuntimeError(f"{role} {name} failed:\n{finished.stdout[-2000:]}{finished.stderr[-2000:]}")
    return finished.stdout


if __name__ == "__main__":
    {"judge": _judge_with_torch, "call": _call_once, "planted": _call_planted}[sys.argv[1]](*sys.argv[2:])
