"""The copies of arrays that a killed process leaves in its temporary folder."""

import os
import signal

import pytest

from tests.helpers import cli, run, start, wait_for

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


@pytest.mark.parametrize(
    ("call", "ending", "cleaner"),
    [
        ("an operator's tuning", signal.SIGTERM, "build"),
        ("kj.tune", signal.SIGKILL, "prune"),
        ("a check", signal.SIGKILL, "build"),
    ],
)
def test_the_next_build_or_prune_deletes_the_copies_of_a_killed_process(
    cache, tmp_path, monkeypatch, call, ending, cleaner
):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))

    def copies():
        return [name for _, _, names in os.walk(folder) for name in names if name.endswith(".bin")]

    with start(PROGRAM + CALLS[call]) as process:
        try:
            wait_for(copies)
        finally:
            process.send_signal(ending)
    if cleaner == "build":
        run('kj.inline("void g() {}").g()')
    else:
        cli("cache", "prune")
    assert copies() == []
