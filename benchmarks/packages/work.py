"""The work folder: each build has a folder in it, and all steps share its results.json."""

from __future__ import annotations

import fcntl
import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness import ROOT
from benchmarks.packages import processes
from benchmarks.packages.archives import CONV, FORCE_BUILD, GSPLAT, archive
from benchmarks.packages.processes import Outcome, Peak

KILNJIT = (sys.executable, "-m", "kilnjit")
ON_DEMAND = "on-demand"
ORDINARY = "ordinary"
_UNSET = ("KILNJIT_KERNELS", "KILNJIT_BUNDLE", "KILNJIT_COMPILE", "KILNJIT_RECORD", "KILNJIT_REMOTE", "MAX_JOBS")
# causal-conv1d has a fixed list of targets. Its build.ninja comes before either side's compiler, so drop them there.
_KEEP_ONE_TARGET = r"""
sed -i -E 's/ -gencode arch=compute_([0-8][0-9]|1[0-9][0-9]),code=sm_[0-9]+//g' build.ninja
[ "$(grep -o 'code=sm_[0-9]*' build.ninja)" = code=sm_90 ] || { echo 'sm_90 is not the only target'; exit 1; }
"""


@dataclass(frozen=True)
class Work:
    folder: Path
    deadline: float

    def save(self, package: str, name: str, **values: object) -> None:
        print(f"{package}, {name}: {json.dumps(values)}", file=sys.stderr, flush=True)
        with open(self.folder / "results.json", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            results = json.loads(file.read() or "{}")
            results.setdefault(package, {})[name] = values
            file.truncate(0)
            json.dump(results, file, indent=1)

    def results(self, package: str) -> dict[str, Any]:
        path = self.folder / "results.json"
        return json.loads(path.read_text()).get(package, {}) if path.exists() else {}


class Build:
    """One way to build one package, with its own caches."""

    def __init__(self, work: Work, package: str, way: str) -> None:
        self.work = work
        self.package = package
        self.way = way
        self.folder = work.folder / way / package
        self.site = self.folder / "site"
        self.record = self.folder / "record.jsonl"

    def clear(self) -> None:
        if time.monotonic() > self.work.deadline:
            raise TimeoutError("no time is left")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)

    def library(self) -> Path | None:
        """Return the extension module, if it has been built."""
        return next(self.folder.glob("extensions/**/*.so" if self.package == GSPLAT else "site/*.so"), None)

    def run(self, command: Sequence[object], peak: Peak | None = None, cwd: Path | None = None, **env: str) -> Outcome:
        variables = {name: value for name, value in os.environ.items() if name not in _UNSET}
        variables |= FORCE_BUILD | {
            "FLASH_ATTN_CUDA_ARCHS": "90",
            "TORCH_CUDA_ARCH_LIST": "9.0",
            "TORCH_NO_COMPILER_WRAPPER": "1",  # With ccache in front, a cold build would not be cold.
            "PIP_NO_CACHE_DIR": "1",
            "PIP_NO_INDEX": "1",
            "KILNJIT_CACHE_DIR": str(self.folder / "cache"),
            "TORCH_EXTENSIONS_DIR": str(self.folder / "extensions"),
            "PYTHONPATH": ":".join(_python_path()),
        }
        return processes.run(command, variables | env, cwd or self.folder, self.work.deadline, peak)

    def install(self, peak: Peak | None = None, all_targets: bool = False, **env: str) -> Outcome:
        # gsplat's wheel holds only sources. It builds them when it is first used.
        installer = (sys.executable, "-m", "pip") if self.way == ORDINARY or self.package == GSPLAT else KILNJIT
        if self.package == CONV and not all_targets:
            env["PATH"] = self.path_with_ninja(_KEEP_ONE_TARGET)
        options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", self.site]
        return self.run([*installer, "install", *options, archive(self.package)], peak, **env)

    def path_with_ninja(self, script: str) -> str:
        """Return a PATH whose ninja runs a shell script before each build."""
        ninja = shlex.quote(shutil.which("ninja") or "/ninja-is-not-installed")
        wrapper = self.folder / "bin/ninja"
        wrapper.parent.mkdir(exist_ok=True)
        wrapper.write_text(f'#!/bin/sh\nif [ "$1" != --version ]; then\n{script}\nfi\nexec {ninja} "$@"\n')
        wrapper.chmod(0o755)
        return f"{wrapper.parent}:{os.environ['PATH']}"

    def ask(self, task: str, *arguments: object, peak: Peak | None = None, **env: str) -> dict[str, Any]:
        """Return what a function of worker.py returns in a new process, with the `seconds` until it returned."""
        if not self.site.exists():
            raise RuntimeError(f"{self.site} is missing. Run the step that builds it first.")
        python: Sequence[str] = [sys.executable]
        if self.package == GSPLAT and self.way == ON_DEMAND:
            python = [*KILNJIT, "run"]
            env |= {"KILNJIT_KERNELS": "on-demand", "MAX_JOBS": str(processes.CORES)}  # gsplat would choose 10.
        env["PYTHONPATH"] = ":".join([str(self.site), str(ROOT), *_python_path()])
        start = time.time()
        outcome = self.run([*python, "-m", "benchmarks.packages.worker", task, *arguments], peak, **env)
        if not outcome.finished:
            raise TimeoutError(f"{task} ran out of time after {outcome.seconds:.0f} s:\n{outcome.output[-500:]}")
        answer = json.loads(outcome.output.rpartition("answer: ")[2].splitlines()[0])
        answer["seconds"] = round(answer.pop("end") - start, 3)
        return answer | {"compiles": outcome.output.count("compiling ")}


def _python_path() -> list[str]:
    return [os.path.abspath(folder) for folder in os.environ.get("PYTHONPATH", "").split(":") if folder]
