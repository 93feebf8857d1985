"""The observer leaves programs as they are on a glibc before 2.36, whose dlsym finds a function's oldest version.

OLD_GLIBC_PREFIX lists conda environments, separated by ":". Each has conda-forge's `sysroot_linux-64`, and one with
glibc 2.34 also has `ccache` and `mold`.
"""

import errno
import os
import subprocess
from pathlib import Path

import pytest

import kilnjit as kj
from tests.helpers import ROOT, script, write

PREFIXES = [Path(prefix) for prefix in os.environ.get("OLD_GLIBC_PREFIX", "").split(":") if prefix]
WITH_TOOLS = [prefix for prefix in PREFIXES if (prefix / "bin/ccache").exists()]

pytestmark = pytest.mark.skipif(not PREFIXES, reason="needs OLD_GLIBC_PREFIX")


def sysroot(prefix):
    return prefix / "x86_64-conda-linux-gnu/sysroot"


def loader(prefix):
    """The start of a command that runs a program on the prefix's glibc."""
    libraries = sysroot(prefix) / "lib64"
    return [f"{libraries}/ld-linux-x86-64.so.2", "--library-path", f"{libraries}:{prefix}/lib"]


def build_for(prefix, source, output, *flags):
    libraries = sysroot(prefix) / "usr/lib64"
    command = ["gcc", f"--sysroot={sysroot(prefix)}", f"-B{libraries}", f"-L{libraries}", *flags]
    subprocess.run([*command, source, "-o", output, "-ldl"], check=True)
    return output


@pytest.mark.parametrize("prefix", PREFIXES, ids=lambda prefix: prefix.name)
def test_an_observed_program_gets_the_current_version_of_each_function(prefix, tmp_path):
    observer = build_for(prefix, ROOT / "native/tools/observer.c", tmp_path / "observer.so", "-shared", "-fPIC")
    probe = build_for(prefix, ROOT / "tests/toolchains/old_glibc_probe.c", tmp_path / "probe")
    program = write(tmp_path, {"program": "exit 0\n", "log": ""})
    program.chmod(0o755)
    variables = {"LD_PRELOAD": str(observer), "KILNJIT_OBSERVER_LOG": str(tmp_path / "log")}
    output = subprocess.check_output([*loader(prefix), probe, program], env=variables, text=True)
    refused = errno.ENOEXEC
    assert output.splitlines() == ["realpath /", f"posix_spawn {refused}", f"posix_spawnp {refused}", "stat 0 7"]
    assert f" {program}\0" in (tmp_path / "log").read_text()


@pytest.mark.parametrize("prefix", WITH_TOOLS, ids=lambda prefix: prefix.name)
@pytest.mark.parametrize(("compiler", "link_flags"), [("ccache g++", []), ("g++", ["-fuse-ld=mold"])])
@pytest.mark.filterwarnings("ignore:.*is not cached")  # A program that is started through its loader is not recognised.
def test_ccache_and_mold_build(prefix, compiler, link_flags, tmp_path, cache, monkeypatch):
    for name in ("ccache", "ld.mold"):
        script(tmp_path / "bin" / name, f'exec {" ".join(loader(prefix))} {prefix}/bin/{name} "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    monkeypatch.setenv("CXX", compiler)
    assert kj.inline("int one() { return 1; }", link_flags=link_flags).one() == 1
