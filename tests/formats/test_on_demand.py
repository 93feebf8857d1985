"""The files in on-demand-1 are what installed packages, their records and their bundles hold. They must open.

tiny.text is the device text of `fill<1>` and `fill<2>`, for CUDA 13.0, without NVIDIA's headers.
"""

import socket
import subprocess
import sys

import pytest

from kilnjit._deploy import record_reader
from kilnjit._model.formats import device_text, modules
from tests.helpers import ROOT, environment
from tests.packages.programs import FORBID, kernels_in, toolkit

STORED = ROOT / "tests/formats/on-demand-1"
FIRST = "_Z4fillILi1EEvPi"
SECOND = "_Z4fillILi2EEvPi"


def ask_server(symbol, env=None):
    """Do what the code in an installed package does. Return the error, the symbols and the code."""
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile("rb") as replies:
        command = [sys.executable, "-c", "from kilnjit._kernel_server import serve; serve()"]
        subprocess.run(command, stdin=theirs, env=environment(env), check=True)
        theirs.close()
        for field in (b"/site-packages/tiny/libtiny.so", symbol.encode(), b"90 ", (STORED / "tiny.text").read_bytes()):
            ours.sendall(len(field).to_bytes(8, sys.byteorder) + field)
        confirmation, *answer = (replies.read(int.from_bytes(replies.read(8), sys.byteorder)) for _ in range(4))
    assert confirmation == b""
    return answer


def test_a_device_text_still_opens():
    data = (STORED / "tiny.text").read_bytes()
    text, twin = device_text.all_in(data + bytes(-len(data) % 8) + data)
    assert text == twin
    assert (text.summary.name, text.summary.targets) == ("tiny.cu", ["90", "90+PTX"])
    stages, texts = device_text.unpack_body(text.recipe("", ()))
    assert sorted(stages.kernels) == [FIRST, SECOND]
    assert b"*out = N;" in texts[stages.images["90"].ptx]


def test_a_device_text_still_compiles_one_kernel(cache):
    if toolkit().release != "13.0":
        pytest.skip("needs CUDA 13.0")
    error, symbols, code = ask_server(SECOND)
    assert (error, symbols) == (b"", SECOND.encode())
    assert list(kernels_in(code[code.index(b"\x7fELF") :])) == [SECOND]


def test_a_bundle_still_serves_its_device_text(cache):
    (module,) = modules.unpack((STORED / "first.modules").read_bytes())
    assert module.symbols == [FIRST]
    assert ask_server(FIRST, {**FORBID, "KILNJIT_BUNDLE": STORED / "first.kjb"}) == [b"", FIRST.encode(), module.code]


def test_a_recorded_kernel_still_opens():
    _, (kernel,), _ = record_reader.read(str(STORED / "run.jsonl"))
    assert (kernel.library, kernel.source, kernel.symbol, kernel.devices) == ("libtiny.so", "tiny.cu", FIRST, ("90",))
