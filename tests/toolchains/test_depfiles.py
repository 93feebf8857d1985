"""Seeded random header names, against the depfiles that real compilers write."""

import os
import random
import subprocess

import pytest

import kilnjit as kj
from kilnjit._toolchains.observation import parse_depfile
from tests.helpers import HOST_COMPILERS, ROOT


@pytest.mark.parametrize("compiler", [*HOST_COMPILERS, "nvcc"])
def test_every_header_is_read_back_by_its_own_name(tmp_path, compiler):
    rng = random.Random(0)
    letters = [*"ab.  $$##:%=*?[]()&;,'`~+@-", "\t", "é", "頭", "\u00a0"]
    names = {"".join(rng.choices(letters, k=rng.randint(1, 30))) + rng.choice(["x.h", "x:"]) for _ in range(200)}
    names = sorted(f"h/{name}" for name in names)
    (tmp_path / "h").mkdir()
    for name in names:
        (tmp_path / name).write_text("\n")
    unit = "unit.cu" if compiler == "nvcc" else "unit.cpp"
    (tmp_path / unit).write_text("".join(f'#include "{name}"\n' for name in names))
    program = kj.compile_command(ROOT / "examples/add.cu", "cubin", arch=90)[0] if compiler == "nvcc" else compiler
    subprocess.run([program, "-w", "-M", "-MP", "-MF", "unit.d", unit], cwd=tmp_path, check=True)
    found = parse_depfile((tmp_path / "unit.d").read_bytes(), escapes_dollars=compiler != "nvcc")
    assert {os.path.normpath(path) for path in found if not path.startswith("/")} == {unit, *names}
