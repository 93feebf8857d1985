"""The copies of arrays that a killed process leaves in its temporary folder."""

import os
import signal
from pathlib import Path

import pytest

from tests.helpers import start, wait_for

PROGRAM = """
import numpy as np
f = kj.inline("#include <unistd.h>\\nvoid f(const float* x, float* y, int n, int way) { sleep(60); }").f
x = np.arange(1000, dtype="float32")
"""
CALLS = {
    "an operator's tuning": 'kj.op(f, "x[n] -> y[n]", tune={"way": [0, 1]})(x)',
    "kj.tune": "kj.tune(f, [{}], x, x + 1, 1, 0)",
    "a check": "kj.check(f, x, x + 1, 1, 0)",
}


@pytest.mark.parametrize("call", CALLS)
def test_the_copies_of_a_killed_process_go_with_it(cache, tmp_path, monkeypatch, call):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))

    def open_copies(pid):
        links = [os.path.realpath(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
        return [link for link in links if link.startswith(str(folder)) and link.endswith("(deleted)")]

    with start(PROGRAM + CALLS[call]) as process:
        try:
            wait_for(lambda: open_copies(process.pid))
        finally:
            process.send_signal(signal.SIGKILL)
    assert [path for path in folder.rglob("*") if path.is_file()] == []
