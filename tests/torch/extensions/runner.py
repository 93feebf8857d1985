"""Builds one case with one loader, and writes the outcome to a file as JSON.

`build` runs this module in a new process. By hand, set TORCH_EXTENSIONS_DIR or KILNJIT_CACHE_DIR, and run
`python -m tests.torch.extensions.runner CASE LOADER FILE`. CASE is a case's name, or the JSON of a `Call`.
"""

import argparse
import contextlib
import importlib
import json
import os
import re
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from kilnjit._model import torch_install
from tests.torch.extensions.cases import BENCHMARK_ONLY, CASES, Case
from tests.torch.extensions.real import REAL

ROOT = Path(__file__).resolve().parents[3]
ALL_CASES = {case.name: case for case in (*CASES, *REAL, *BENCHMARK_ONLY)}
LOADERS = {"torch": "torch.utils.cpp_extension", "kilnjit": "kilnjit.torch"}
# This variable names a folder that keeps builds between runs, so that tests can use those of the benchmark.
KEPT_BUILDS = "EXTENSION_BUILDS_DIR"
# Each loader has its own folder inside the one that `build` is given.
SUBFOLDERS = {"torch": "torch-builds", "kilnjit": "kilnjit-cache"}
_ROUTE = re.compile(r"^kilnjit: (.+?) took the (short route|full build)(.*)$", re.MULTILINE)
_FLAG_LISTS = ("extra_cflags", "extra_cuda_cflags")
_HOST_OPTIMISATION = re.compile(r"(-Xcompiler=|--compiler-options=)?-O([1-9sgz]|fast)?|--optimize=\d")


@dataclass(frozen=True)
class Call:
    """A call of `load` or `load_inline` that `build` takes in place of a case. Nothing is observed of it."""

    function: str
    keywords: dict[str, Any]

    def as_case(self):
        def load(loader):
            return getattr(loader, self.function)(**self.keywords)

        return Case(self.name, self.needs_cuda, load, lambda loaded: None)

    @property
    def name(self):
        return self.keywords["name"]

    @property
    def needs_cuda(self):
        has_cuda_file = any(path.endswith(".cu") for path in self.keywords.get("sources", ()))
        return has_cuda_file or bool(self.keywords.get("cuda_sources"))


@dataclass(frozen=True)
class Route:
    source: str
    short: bool
    detail: str  # For a full build, this is the reason.


@dataclass(frozen=True)
class Outcome:
    seconds: float  # The time of the call to `load` or `load_inline` alone.
    cpu_seconds: float  # The processor time of that call, with its child processes.
    peak_bytes: int  # The resident memory of the largest child process.
    optimised: bool  # Whether a flag asked for the host code to be optimised.
    bound_functions: list[str]  # The names that `load_inline` was to generate a binding for.
    library: str | None
    error: str | None
    log: str  # What the call wrote to stderr.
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
    """Return the folder for a group of builds, such as "sources". It is in `default`, unless builds are kept."""
    return Path(os.environ.get(KEPT_BUILDS) or default, group).resolve()


def build(case, loader, folder, observe=False, full_build=False, optimise=True):
    """Build a case in a new process, with "torch" or "kilnjit". What `folder` holds from earlier builds is reused.

    Without `optimise`, the case's flags that would optimise host code are dropped.
    """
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
    with tempfile.TemporaryDirectory() as temporary:
        subject = case.name
        if isinstance(case, Call):
            subject = Path(temporary, "call.json")
            subject.write_text(json.dumps(asdict(case)))
        file = Path(temporary, "outcome.json")
        command = [sys.executable, "-m", __spec__.name, subject, loader, file]
        if not optimise:
            command.append("--no-optimise")
        if not observe:
            command.append("--no-observe")
        finished = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, errors="replace")
        if finished.returncode:
            raise RuntimeError(
                f"{case.name} under {loader} ended with status {finished.returncode}:\n{finished.stdout}{finished.stderr}"
            )
        return Outcome(**json.loads(file.read_text()))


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

    def __init__(self, name, optimise):
        self._module = importlib.import_module(LOADERS[name])
        # kilnjit reports routes only when verbose. When torch is verbose, its errors lack the compiler's output.
        self._verbose = name == "kilnjit"
        self._optimise = optimise
        self.seconds = self.cpu_seconds = None
        self.optimised = False
        self.bound_functions = []

    def load(self, *args, **keywords):
        return self._timed(self._module.load, args, keywords)

    def load_inline(self, *args, **keywords):
        return self._timed(self._module.load_inline, args, keywords)

    def _timed(self, function, args, keywords):
        if not self._optimise:
            keywords = keywords | _unoptimised_flags(keywords)
        self.optimised = bool(_unoptimised_flags(keywords))
        functions = keywords.get("functions") or []
        self.bound_functions = [functions] if isinstance(functions, str) else list(functions)
        start = time.perf_counter()
        cpu_start = _cpu_seconds()
        try:
            return function(*args, **keywords, verbose=self._verbose)
        finally:
            self.seconds = time.perf_counter() - start
            self.cpu_seconds = _cpu_seconds() - cpu_start


def asks_for_optimisation(case):
    """Say whether a case's flags optimise its host code. Nothing is built."""

    def ask(*args, **keywords):
        return bool(_unoptimised_flags(keywords))

    return case.load(SimpleNamespace(load=ask, load_inline=ask))


def _unoptimised_flags(keywords):
    """Return those of a call's lists of flags that optimise host code, each without the flags that do."""
    changed = {}
    for name in _FLAG_LISTS:
        words = shlex.split(" ".join(keywords.get(name) or []))
        kept = _without_host_optimisation(words)
        if kept != words:
            changed[name] = [shlex.quote(word) for word in kept]
    return changed


def _without_host_optimisation(words):
    """Return the flags of g++ or nvcc without those that optimise host code. nvcc's -O is one of those."""
    kept = []
    for word in words:
        previous = kept[-1] if kept else None
        if previous in ("-Xptxas", "--ptxas-options") or not _HOST_OPTIMISATION.fullmatch(word):
            kept.append(word)
        elif previous in ("-Xcompiler", "--compiler-options"):
            kept.pop()
    return kept


def _cpu_seconds():
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


@contextlib.contextmanager
def _stderr_to(file):
    saved = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        # Under pytest, sys.stderr does not write to that descriptor.
        with open(2, "w", buffering=1, closefd=False) as stream, contextlib.redirect_stderr(stream):
            yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _arch():
    if not torch.cuda.is_available():
        return "9.0"
    major, minor = torch.cuda.get_device_capability()
    return f"{major}.{minor}"


def build_here(case, loader_name, observe=False, optimise=True):
    """Do as `build` does, but in this process and with its settings."""
    os.environ["TORCH_CUDA_ARCH_LIST"] = _arch()
    os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"  # With ccache in front, torch's builds would not be cold.
    importlib.import_module(LOADERS["torch"])  # Neither loader's time includes this slow import.
    loader = _TimedLoader(loader_name, optimise)
    loaded = library = error = observations = None
    with tempfile.TemporaryFile("w+", errors="replace") as file:
        with _stderr_to(file):
            try:
                loaded = case.load(loader)
            except Exception as failure:
                if loader.seconds is None:  # The case failed before it called the loader, so no build failed.
                    raise
                error = f"{type(failure).__name__}: {failure}"
                print(getattr(failure, "log", ""), file=sys.stderr)  # kilnjit's message has only the log's start.
        file.seek(0)
        log = file.read()
    # Linux counts a child's memory from before it calls exec, so this is never less than this process's own.
    peak_bytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    if error is None:
        library = loaded if isinstance(loaded, str) else loaded.__file__
        if observe:
            observations = case.observe(loaded)
    return Outcome(
        seconds=loader.seconds,
        cpu_seconds=loader.cpu_seconds,
        peak_bytes=peak_bytes,
        optimised=loader.optimised,
        bound_functions=loader.bound_functions,
        library=library,
        error=error,
        log=log,
        observations=observations,
    )


def _case(subject):
    if subject.endswith(".json"):
        return Call(**json.loads(Path(subject).read_text())).as_case()
    return ALL_CASES[subject]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", type=_case)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--no-observe", action="store_true", help="only build and load, which needs no GPU")
    parser.add_argument("--no-optimise", action="store_true", help="drop the flags that optimise host code")
    arguments = parser.parse_args()
    outcome = build_here(arguments.case, arguments.loader, not arguments.no_observe, not arguments.no_optimise)
    arguments.file.write_text(json.dumps(asdict(outcome), indent=1))


if __name__ == "__main__":
    main()
