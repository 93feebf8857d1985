"""Each reason for a build is a sentence."""

import pytest

import kilnjit as kj
from kilnjit._cache import explain
from tests.helpers import cli, write


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ({"flags": "-O2\n-g"}, {"flags": "-O3\n-g"}, "the flags changed: now -O3 is given instead of -O2"),
        ({"link flags": "-lm"}, {}, "the link flags changed: -lm is no longer given"),
        ({"flags": "-a\n-b"}, {"flags": "-b\n-a"}, "the flags changed: the order is different"),
        ({}, {"standard": "c++20"}, "the language standard changed: now c++20 is used"),
        ({"SOURCE_DATE_EPOCH": "1"}, {}, "SOURCE_DATE_EPOCH changed: 1 is no longer used"),
        ({"PTO": "False"}, {"PTO": "True"}, "PTO's headers were added or removed"),
        ({"linker": "ab12"}, {"linker": "cd34"}, "the linker changed"),
        ({"order of sources": "a\n0"}, {"order of sources": "a\n1"}, "the list of sources changed"),
        ({}, {"source _kjtext/a.cpp": "c++ 12"}, "the source a.cpp was added"),
        (
            {"CUDA compiler": "NVRTC 13.0", "CUDA header folders": "2", "check against nvcc": "version 2"},
            {"CUDA compiler": "nvcc 13.0", "compiler": "gcc 12", "NVIDIA's wheels": "cu13"},
            "the CUDA compiler changed: now nvcc 13.0 is used instead of NVRTC 13.0",
        ),
    ],
)
def test_a_changed_fact_is_a_sentence(old, new, reason):
    assert explain.differences(old, new, {}) == reason


def test_a_change_of_the_compiler_option_is_named(project, cache):
    source = write(project, {"k.cu": "__global__ void k(float* x) { *x = 1; }"})
    for compiler in ("auto", "nvrtc"):
        kj.build(source, kind="cubin", arch=90, compiler=compiler)
    assert "s: compiler= changed: now nvrtc is used\n" in cli("cache", "why", "--limit", "1")
