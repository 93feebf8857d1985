"""The ordinary builds. They can run side by side: each keeps to its share of the cores."""

from __future__ import annotations

import contextlib
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.packages.archives import CONV, FLASH, GSPLAT, archive
from benchmarks.packages.on_demand import CASES
from benchmarks.packages.processes import CORES, Peak
from benchmarks.packages.work import ORDINARY, Build, Work

# Two sources of each kind, and the host code.
_FLASH_SAMPLE = [
    *(
        f"flash_{kind}_{variant}_sm80"
        for kind in ("fwd", "bwd", "fwd_split")
        for variant in ("hdim64_fp16", "hdim128_bf16_causal")
    ),
    "flash_api",
]
_CONV_SOURCES = 4


def build(work: Work, package: str) -> None:
    """Save `seconds` for the build on all cores, and `first_pass` for the rest of the way to a first result."""
    ordinary = Build(work, package, ORDINARY)
    ordinary.clear()
    peak = Peak()
    values = {FLASH: _flash_attn, CONV: _causal_conv1d, GSPLAT: _gsplat}[package](ordinary, peak)
    work.save(package, "ordinary", **values, cores=CORES, peak=vars(peak))


def binaries(work: Work, package: str) -> list[Path]:
    """Return the files that hold the ordinary build's device code."""
    pattern = {FLASH: "objects/*_sm80.o", CONV: "site/*.so", GSPLAT: "extensions/**/*.cuda.o"}[package]
    return sorted(Build(work, package, ORDINARY).folder.glob(pattern))


def _causal_conv1d(build: Build, peak: Peak) -> dict[str, object]:
    """Time pip. It has only four sources to compile, so more cores would not help it."""
    outcome = build.install(peak)
    values = {"seconds": round(outcome.seconds, 1), "finished": outcome.finished, "is_estimate": False}
    with contextlib.suppress(TimeoutError):
        if outcome.finished:
            values["first_pass"] = build.ask("first_pass", CASES[CONV][0])["seconds"]
    return values


def _flash_attn(build: Build, peak: Peak) -> dict[str, object]:
    """Time a sample of the sources, and take each other source to cost the mean of its kind.

    The estimate favours pip. It fills every core, where setup.py would use half, and leaves out setup.py and the link.
    """
    commands = _flash_commands(build)
    objects = build.folder / "objects"
    objects.mkdir()

    def compile_one(name: str) -> tuple[float, bool]:
        command = commands[name]
        output = Path(command[command.index("-o") + 1])
        output.parent.mkdir(parents=True, exist_ok=True)
        outcome = build.run(command, peak)
        if outcome.finished:
            output.rename(objects / output.name)
        print(f"{name}: {'' if outcome.finished else 'over '}{outcome.seconds:.0f} s", file=sys.stderr, flush=True)
        return round(outcome.seconds, 1), outcome.finished

    with ThreadPoolExecutor(min(CORES, len(_FLASH_SAMPLE))) as pool:
        timed = dict(zip(_FLASH_SAMPLE, pool.map(compile_one, _FLASH_SAMPLE), strict=True))
    files = {name: seconds for name, (seconds, _) in timed.items()}
    total = sum(statistics.mean(files[each] for each in files if _kind(each) == _kind(name)) for name in commands)
    finished = all(is_done for _, is_done in timed.values())
    return {"seconds": round(total / CORES, 1), "finished": finished, "is_estimate": True, "files": files}


def _kind(source: str) -> str:
    return source.partition("_hdim")[0]


def _flash_commands(build: Build) -> dict[str, list[str]]:
    """Let setup.py write its build.ninja, and stop there. Return the command of each source."""
    shutil.unpack_archive(archive(FLASH), build.folder / "source", filter="data")
    (root,) = (build.folder / "source").iterdir()
    try:
        build.run([sys.executable, "setup.py", "build_ext"], cwd=root, PATH=build.path_with_ninja("exit 1"))
    except RuntimeError:
        if not any(root.glob("build/*/build.ninja")):
            raise
    (file,) = root.glob("build/*/build.ninja")
    lines = subprocess.check_output(["ninja", "-f", file, "-t", "commands"], cwd=file.parent, text=True).splitlines()
    return {Path(words[words.index("-o") + 1]).stem: words for words in map(shlex.split, lines)}


def _gsplat(build: Build, peak: Peak) -> dict[str, object]:
    """Run torch's JIT on the cores that the others leave free, and work out its time on all cores from ninja's log.

    The estimate favours torch, since it assumes the best possible order of the sources.
    """
    installing = build.install().seconds
    jobs = max(1, CORES - len(_FLASH_SAMPLE) - _CONV_SOURCES)
    try:
        measured = build.ask("first_pass", CASES[GSPLAT][0], peak=peak, MAX_JOBS=str(jobs))["seconds"]
    except TimeoutError:
        measured = None
    (log,) = build.folder.glob("extensions/**/.ninja_log")
    entries = re.findall(r"^(\d+)\t(\d+)\t\d+\t(\S+)\.o\t", log.read_text(), re.MULTILINE)
    files = {name: (int(end) - int(start)) / 1e3 for start, end, name in entries}
    on_all_cores = max([*files.values(), sum(files.values()) / CORES])
    values = {"seconds": round(installing + on_all_cores, 1), "finished": measured is not None, "is_estimate": True}
    if measured:
        values["first_pass"] = round(measured - max(int(end) for _, end, _ in entries) / 1e3, 1)
    return values | {"jobs": jobs, "measured": measured, "files": files}
