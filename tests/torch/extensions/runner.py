"""Builds one case with one loader, and writes the outcome to a file as JSON.

`build` runs this module in a new process. By hand, set TORCH_EXTENSIONS_DIR or KILNJIT_CACHE_DIR, and run
`python -m tests.torch.extensions.runner CASE LOADER FILE`.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from kilnjit._recipe import torch_install
from tests.torch.extensions.cases import BENCHMARK_ONLY, CASES
from tests.torch.extensions.real import REAL

ROOT = Path(__file__).resolve().parents[3]
LOADERS = {"torch": "torch.utils.cpp_extension", "kilnjit": "kilnjit.torch"}
# This variable names a folder that keeps builds between runs, so that tests can use those of the benchmark.
KEPT_BUILDS = "EXTENSION_BUILDS_DIR"
# Each loader has its own folder inside the one that `build` is given.
SUBFOLDERS = {"torch": "torch-builds", "kilnjit": "kilnjit-cache"}
_ROUTE = re.compile(r"^kilnjit: (.+?) took the (short route|full build)(.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Route:
    source: str
    short: bool
    detail: str  # For a full build, this is the reason.


@dataclass(frozen=True)
class Outcome:
    seconds: float  # This is the time of the call to `load` or `load_inline` alone.
    peak_bytes: int  # This is the resident memory of the largest child process.
    library: str | None
    error: str | None
    log: str  # This is what the call wrote to stderr.
    observations: Any

    @property
    def routes(self):
        """The route of each source, as kilnjit reported it. torch reports none."""
        found = _ROUTE.findall(self.log)
        return [Route(source, route == "short route", detail.strip(":. ")) for source, route, detail in found]

    @property
    def took_short_route(self):
        """Whether every source did."""
        return bool(self.routes) and all(route.short for route in self.routes)


def builds_folder(group, default):
    """Return the folder for a group of builds, "sources" or "real". It is in `default`, unless builds are kept."""
    return Path(os.environ.get(KEPT_BUILDS) or default, group).resolve()


def build(case, loader, folder, observe=False, full_build=False):
    """Build a case in a new process, with "torch" or "kilnjit". What `folder` holds from earlier builds is reused."""
    env = _environment()
    env["TORCH_EXTENSIONS_DIR"] = str(Path(folder, SUBFOLDERS["torch"]))
    env["KILNJIT_CACHE_DIR"] = str(Path(folder, SUBFOLDERS["kilnjit"]))
    conda_headers = torch_install.conda_headers()
    if loader == "torch" and conda_headers:
        # conda's torch 2.6 does not tell the compiler where pybind11's headers are.
        earlier = env.get("CPLUS_INCLUDE_PATH")
        env["CPLUS_INCLUDE_PATH"] = f"{earlier}:{conda_headers}" if earlier else conda_headers
    if full_build:
        env["KILNJIT_FULL_BUILD"] = "1"
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        command = [sys.executable, "-m", __spec__.name, case.name, loader, file.name]
        if not observe:
            command.append("--no-observe")
        finished = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            raise RuntimeError(
                f"{case.name} under {loader} ended with status {finished.returncode}:\n{finished.stdout}{finished.stderr}"
            )
        return Outcome(**json.load(file))


def _environment():
    """Return the environment without the settings that tests drop, so that tests and benchmarks build alike."""
    env = {}
    for name, value in os.environ.items():
        if not name.startswith(("KILNJIT_", "NVCC_")) and name not in ("MAX_JOBS", "CXX", "CC"):
            env[name] = value
    programs = str(Path(sys.executable).parent)  # torch looks for ninja on PATH.
    if programs not in env["PATH"].split(":"):
        env["PATH"] += f":{programs}"
    return env


class _TimedLoader:
    """Passes `load` and `load_inline` on to a loader, and times the call."""

    def __init__(self, name):
        self._module = importlib.import_module(LOADERS[name])
        # kilnjit reports routes only when verbose. When torch is verbose, its errors lack the compiler's output.
        self._verbose = name == "kilnjit"
        self.seconds = None

    def load(self, *args, **keywords):
        return self._timed(self._module.load, args, keywords)

    def load_inline(self, *args, **keywords):
        return self._timed(self._module.load_inline, args, keywords)

    def _timed(self, function, args, keywords):
        start = time.perf_counter()
        try:
            return function(*args, **keywords, verbose=self._verbose)
        finally:
            self.seconds = time.perf_counter() - start


@contextlib.contextmanager
def _stderr_to(file):
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        sys.stderr.flush()
        os.dup2(saved, 2)
        os.close(saved)


def _arch():
    if not torch.cuda.is_available():
        return "9.0"
    major, minor = torch.cuda.get_device_capability()
    return f"{major}.{minor}"


def _build_here(case, loader_name, observe):
    os.environ["TORCH_CUDA_ARCH_LIST"] = _arch()
    os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"  # With ccache in front, torch's builds would not be cold.
    importlib.import_module(LOADERS["torch"])  # Neither loader's time includes this slow import.
    loader = _TimedLoader(loader_name)
    loaded = library = error = observations = None
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        with _stderr_to(file):
            try:
                loaded = case.load(loader)
            except Exception as failure:
                if loader.seconds is None:  # The case failed before it called the loader, so no build failed.
                    raise
                error = f"{type(failure).__name__}: {failure}"
        file.seek(0)
        log = file.read()
    # Linux counts a child's memory from before it calls exec, so this is never less than this process's own.
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    if error is None:
        library = loaded if isinstance(loaded, str) else loaded.__file__
        if observe:
            observations = case.observe(loaded)
    return Outcome(loader.seconds, peak_bytes, library, error, log, observations)


def main():
    cases = {case.name: case for case in (*CASES, *REAL, *BENCHMARK_ONLY)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases, metavar="CASE")
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--no-observe", action="store_true", help="only build and load, which needs no GPU")
    arguments = parser.parse_args()
    outcome = _build_here(cases[arguments.case], arguments.loader, not arguments.no_observe)
    arguments.file.write_text(json.dumps(asdict(outcome), indent=1))


if __name__ == "__main__":
    main()
