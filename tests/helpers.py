"""Files, processes and compiler wrappers for the tests."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
needs_clang = pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
HOST_COMPILERS = ["g++", pytest.param("clang++", marks=needs_clang)]
CUDA_COMPILERS = ["nvrtc", "nvcc"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "STAND_IN_DEVICES": ""}


def write(folder, files):
    """Write {relative path: content}, and return the first path."""
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(folder, next(iter(files)))


def script(path, body):
    write(path.parent, {path.name: f"#!/bin/sh\n{textwrap.dedent(body)}\n"}).chmod(0o755)
    return path


def environment(changes=None):
    merged = {**os.environ, "PYTHONPATH": f"{ROOT}:{os.environ.get('PYTHONPATH', '')}", **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def start(code, *args, env=None, prefix=(), **options):
    """A new Python process in which kilnjit is `kj`."""
    command = [
        *prefix,
        sys.executable,
        "-c",
        "import os, sys, kilnjit as kj\n" + textwrap.dedent(code),
        *map(str, args),
    ]
    return subprocess.Popen(
        command, env=environment(env), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def finish(process, status=0, timeout=300):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out.strip(), err


def run(code, *args, **options):
    return finish(start(code, *args, **options))[0]


def cli(*args, env=None, status=0):
    command = [sys.executable, "-m", "kilnjit", *map(str, args)]
    finished = subprocess.run(command, env=environment(env), capture_output=True, text=True)
    assert finished.returncode == status, finished.stdout + finished.stderr
    return finished.stdout + finished.stderr * bool(status)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def files_under(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


class Spy:
    """A compiler wrapper that logs each build. `before` and `after` are shell lines run around the real compiler."""

    def __init__(self, folder, real="g++", before="", after=""):
        self.log = Path(folder, "log")
        self._seen = 0
        self.path = script(
            Path(folder, "compiler"),
            f"""
            case " $* " in *" -o "*) ;; *) exec {real} "$@";; esac
            echo "$*" >> {shlex.quote(str(self.log))}
            {before}
            {real} "$@" || exit
            {after}
            """,
        )

    def commands(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    def compiles(self):
        """How many sources have been compiled since the last look."""
        total = sum(" unit." in command for command in self.commands())
        new, self._seen = total - self._seen, total
        return new


def served(op, *args, **keywords):
    """Return the name of the variant that an operator, or the result of `tune`, runs for a call."""
    return op.bind(*args, **keywords)._describe()["callable"]._name
