import subprocess

import pytest

from tests.helpers import cli


@pytest.fixture
def exported(tmp_path):
    """Exports a capture, builds it with make, and gives a function that runs a command in its folder."""

    def export(folder):
        target = tmp_path / "exported $x 'y'"
        cli("export", folder, target)

        def run(*command):
            done = subprocess.run(command, cwd=target, capture_output=True, text=True)
            return done.returncode, done.stdout + done.stderr

        status, said = run("make", "CXXFLAGS=-Wall -Wextra -Werror")
        assert status == 0, said
        run.folder = target
        return run

    return export


@pytest.fixture
def gpu(driver, monkeypatch):
    """The stand-in driver, for new processes too."""
    monkeypatch.setenv("LD_LIBRARY_PATH", driver.folder)
    return driver
