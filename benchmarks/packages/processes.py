"""Runs a command until a deadline, and watches the memory of its compilers."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0))
_PR_SET_CHILD_SUBREAPER = 36
_SAMPLE_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    seconds: float
    finished: bool  # If not, the deadline stopped it, and `seconds` is a lower bound.
    output: str


@dataclass
class Peak:
    """The most memory that one compiler has held."""

    bytes: int = 0
    program: str = ""


def run(
    command: Sequence[object], env: Mapping[str, str], cwd: Path, deadline: float, peak: Peak | None = None
) -> Outcome:
    """Raise RuntimeError if the command fails. `deadline` is on the monotonic clock."""
    words = list(map(str, command))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.monotonic()
        child = subprocess.Popen(words, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        timer = threading.Timer(deadline - start, _kill, [child.pid])
        timer.daemon = True
        timer.start()
        with _watching(child.pid, peak) if peak else contextlib.nullcontext():
            status = child.wait()
            end = time.monotonic()
        timer.cancel()
        log.seek(0)
        output = log.read()
    if status and end < deadline:
        raise RuntimeError(f"{' '.join(words)[:300]} ended with status {status}:\n{output[-2500:]}")
    return Outcome(end - start, status == 0, output)


@contextlib.contextmanager
def watching_all() -> Iterator[Peak]:
    """Watch every compiler that this process causes to run, even under kilnjit's server, which leaves its parent."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    peak = Peak()
    with _watching(os.getpid(), peak):
        yield peak


@contextlib.contextmanager
def _watching(root: int, peak: Peak) -> Iterator[None]:
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(_SAMPLE_SECONDS):
            for pid in _family(root):
                _sample(pid, peak)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _sample(pid: int, peak: Peak) -> None:
    with contextlib.suppress(OSError):
        program = os.readlink(f"/proc/{pid}/exe")
        if program == os.path.realpath(sys.executable):
            return
        sizes = re.findall(r"Vm(?:HWM|RSS):\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
        size = 1024 * max(map(int, sizes), default=0)
        if size > peak.bytes:
            peak.bytes, peak.program = size, os.path.basename(program)


def _family(root: int) -> list[int]:
    """Return a process and its descendants, parents first."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    family = [root]
    for pid in family:
        family += children.get(pid, [])
    return family


def _kill(root: int) -> None:
    """ninja gives each compiler its own process group, so kill them one by one."""
    for pid in _family(root):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
