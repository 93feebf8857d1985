"""Compares the machine code of on-demand kernels with an ordinary build's. No GPU is needed.

`python -m benchmarks.packages.sass ON_DEMAND ORDINARY...` does that for any objects or libraries built for sm_90.
"""

from __future__ import annotations

import argparse
import difflib
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import ROOT
from benchmarks.packages import on_demand, ordinary
from benchmarks.packages.processes import CORES
from benchmarks.packages.work import Work
from kilnjit._build.on_demand import module_with
from kilnjit._deploy.deferred_kernels import texts_in
from kilnjit._model.formats import device_text
from kilnjit._system import settings

_SAMPLE = 10
_TARGET = "90"


class Kernel(NamedTuple):
    name: str  # Demangled, which drops the module's id from an anonymous namespace.
    text: device_text.DeviceText
    symbol: str


def of_package(work: Work, package: str) -> None:
    theirs = ordinary.binaries(work, package)
    if not theirs:
        raise RuntimeError("there is no ordinary build. Run the step `ordinary` first.")
    build = on_demand.installed(work, package)
    command = [sys.executable, "-m", __name__, "--record", build.record, build.library(), *theirs]
    outcome = build.run(command, cwd=ROOT)
    if not outcome.finished:
        raise TimeoutError("the comparison ran out of time")
    work.save(package, "sass", **json.loads(outcome.output.splitlines()[-1]))


def compare(ours: Path, theirs: Sequence[Path], record: Path | None) -> dict[str, object]:
    """Compare a sample of the kernels. It starts with those in the record, since those have really run."""
    in_theirs = {}
    for path in theirs:
        symbols = re.findall(r"Function (\S+):", _cuobjdump("-res-usage", path))
        in_theirs |= {name: (path, symbol) for name, symbol in zip(_demangled(symbols), symbols, strict=True)}
    kernels = [kernel for kernel in _kernels_in(ours) if kernel.name in in_theirs]
    if not kernels:
        raise RuntimeError(f"{ours} has no on-demand kernel that the ordinary build has too.")
    lines = record.read_text().splitlines() if record and record.exists() else []
    used = {(entry["source"], entry["symbol"]) for line in lines if (entry := json.loads(line).get("kernel"))}
    recorded = [kernel for kernel in kernels if (kernel.text.summary.name, kernel.symbol) in used]
    sample: dict[str, Kernel] = {}
    for kernel in (*_spread(recorded), *_spread(kernels)):
        if len(sample) < _SAMPLE:
            sample.setdefault(kernel.name, kernel)

    def difference(kernel: Kernel) -> list[str]:
        with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
            file.write(module_with(kernel.symbol, kernel.text, [_TARGET], settings.read()).code)
            file.flush()
            found = _instructions(Path(file.name), kernel.symbol)
        wanted = _instructions(*in_theirs[kernel.name])
        return [line for line in difflib.unified_diff(wanted, found, n=0) if line.startswith(("- ", "+ "))]

    with ThreadPoolExecutor(CORES) as pool:
        differences = dict(zip(sample, pool.map(difference, sample.values()), strict=True))
    return {
        "same": [name[:70] for name, lines in differences.items() if not lines],
        "different": [[name[:200], len(lines), *lines[:4]] for name, lines in differences.items() if lines],
        "only_ordinary": len(in_theirs.keys() - {kernel.name for kernel in kernels}),
    }


def _kernels_in(binary: Path) -> list[Kernel]:
    kernels = []
    for text in texts_in(binary.read_bytes()):
        stages, _ = device_text.unpack_body(text.recipe("", ()))
        symbols = list(stages.kernels)
        kernels += [Kernel(name, text, symbol) for name, symbol in zip(_demangled(symbols), symbols, strict=True)]
    return kernels


def _spread(kernels: Sequence[Kernel]) -> list[Kernel]:
    return [kernels[index * len(kernels) // _SAMPLE] for index in range(_SAMPLE) if kernels]


def _instructions(binary: Path, symbol: str) -> list[str]:
    """Return a kernel's lines of disassembly, with their encodings."""
    for section in _cuobjdump("-sass", "-fun", symbol, binary).split("Function : ")[1:]:
        name, *lines = section.splitlines()
        instructions = [" " + " ".join(line.split()) for line in lines if line.lstrip().startswith("/*")]
        if name.strip() == symbol and instructions:
            return instructions
    raise RuntimeError(f"{binary} holds no code for {symbol}.")


def _demangled(symbols: Sequence[str]) -> list[str]:
    return subprocess.check_output(["c++filt"], input="\n".join(symbols), text=True).splitlines()


def _cuobjdump(*arguments: object) -> str:
    # It prints nothing useful, and may fail, for a file that has no kernels. The callers notice what is missing.
    return subprocess.run(["cuobjdump", *map(str, arguments)], capture_output=True, text=True).stdout


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on_demand", type=Path)
    parser.add_argument("ordinary", type=Path, nargs="+")
    parser.add_argument("--record", type=Path, help="a KILNJIT_RECORD file, whose kernels are sampled first")
    arguments = parser.parse_args()
    print(json.dumps(compare(arguments.on_demand, arguments.ordinary, arguments.record)))
