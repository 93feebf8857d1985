"""Capture, replay and export of host calls, which really run."""

import ctypes
import json
import os
import pathlib
import random
import shutil
import signal
import subprocess

import ml_dtypes
import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit import _core
from kilnjit._sandbox.capture import folder as capture_folder
from tests.helpers import cli, files_under, finish, run, start, write

SOURCE = """
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <kilnjit/tensor.h>
#include "../shared/step.h"
struct Line { float slope; int bias; };
// In place, through views that overlap. It returns how its addresses lie.
long mix(kilnjit::Tensor<float, 2> out, kilnjit::Tensor<const float, 2> in, const float* row, Line line, const char* text, int* none) {
  for (int i = 0; i < out.size(0); ++i)
    for (int j = 0; j < out.size(1); ++j) out(i, j) = line.slope * in(i, j) + row[j] + line.bias + STEP + strlen(text) + !none;
  return (uintptr_t)row % 256 * 1000 + (row - &in(0, 0));
}
void scale(float* x, int n, float by) { for (int i = 0; i < n; ++i) x[i] *= by; }
void fail(const int* x) { if (*x == 1) abort(); if (*x == 2) throw std::runtime_error("two"); while (*(volatile int*)x == 3) {} }
struct Holder { float* data; };
void hidden(Holder holder, float* raw, float** table, float* inner, const float* whole) { *inner = whole[0]; }
"""


@pytest.fixture
def source(project):
    return write(project, {"my $rc, 'a'/k.cpp": SOURCE, "shared/step.h": "#define STEP 1"})


@pytest.fixture
def lib(source, cache):
    return kj.load(source)


def captured(directory, function, *args):
    with kj.capture(directory) as captures:
        function(*args)
    (folder,) = captures.folders
    return folder


@pytest.fixture
def mixed(lib, tmp_path, project, cache):
    """A capture whose sources and cache are gone."""
    data = np.arange(200, dtype="float32")
    line = np.array((0.5, 3), "f4,i4")[()]
    views = data[10:70].reshape(6, 10)[::-1, ::2], data[3:33].reshape(5, 6).T, data[21:26]
    folder = captured(tmp_path / "captures", lib.mix, *views, line, "héllo", None)
    shutil.rmtree(project)
    shutil.rmtree(cache)
    return folder, data


def test_overlapping_strided_arguments_replay_bit_for_bit_with_nothing_else(mixed, tmp_path, cache):
    folder, data = mixed
    before = {path: path.read_bytes() for path in files_under(folder)}
    write(tmp_path / "blocked", {f"{name}.py": "raise ImportError" for name in ("numpy", "torch")})
    env = {"PATH": "/nowhere", "PYTHONPATH": tmp_path / "blocked"}
    said = cli("replay", folder, "--output", tmp_path / "out", "--repeat", 3, env=env)
    assert "OK: all outputs match" in said and "3 calls: median" in said
    assert (tmp_path / "out/out.bin").read_bytes() == data[10:69].tobytes()
    assert len(capture_folder.read(str(folder)).regions) == 2  # The three views, and the text.
    assert before == {path: path.read_bytes() for path in files_under(folder)} and not cache.exists()
    assert "float32 [6, 5], strides [-40, 8]" in cli("inspect", folder)


def test_the_exported_program_checks_its_result_and_rebuilds_from_its_sources(mixed, exported):
    in_export = exported(mixed[0])
    assert in_export("./replay") == (0, "OK: all outputs match\n")
    assert in_export("make", "rebuild")[0] == in_export("./replay")[0] == 0
    write(in_export.folder, {"sources/shared/step.h": "#define STEP 1.001"})
    assert in_export("make", "rebuild")[0] == 0
    status, said = in_export("./replay")
    assert status == 1 and "out: 30 elements differ" in said
    assert in_export("./replay", "--atol", "0.1")[0] == 0
    assert "new or empty folder" in cli("export", mixed[0], in_export.folder, status=2)


def test_an_edited_source_is_tried_on_the_same_data_and_differences_are_located(lib, tmp_path):
    folder = captured(tmp_path / "captures", lib.scale, torch.ones(3, 4), 12, 2.0)
    edit = SOURCE.replace("x[i] *= by;", "x[i] *= by + (i >= 6) / 1024.f;")  # It still finds the captured header.
    edited = write(tmp_path / "elsewhere", {"edited.cpp": edit})
    found = kj.replay(folder, source=edited)
    assert (bool(found), found.rebuilt, found.differences) == (
        False,
        True,
        (kj.Difference("x", 6, (1, 2), 2, 2 + 1 / 1024),),
    )
    assert "x[1, 2] is 2.0009765625, not 2.0; 6 of" in cli("replay", folder, "--source", edited, status=1)
    assert kj.replay(folder, source=edited, rtol=1e-3)
    with pytest.raises(kj.CaptureError, match="different parameters"):
        kj.replay(folder, source=write(tmp_path, {"other.cpp": "void scale(double* x, int n, float by) {}"}))
    with pytest.raises(kj.CompileError, match=r"bad\.cpp:1"):
        kj.replay(folder, source=write(tmp_path, {"bad.cpp": "oops"}))


@pytest.mark.parametrize("spelling", ["long", "long long", "signed long long"])
def test_an_edited_source_fits_however_the_capture_spells_a_64_bit_integer(tmp_path, spelling):
    source = "long twice(long n) { return 2 * n; }"
    folder = captured(tmp_path / "captures", kj.inline(source).twice, 4)
    manifest = pathlib.Path(folder, "manifest.json")
    assert '"type": "long"' in manifest.read_text()
    manifest.write_text(manifest.read_text().replace('"type": "long"', f'"type": "{spelling}"'))
    assert kj.replay(folder, source=write(tmp_path, {"edited.cpp": source.replace("2 * n", "n + n")}))


def test_a_call_that_aborts_is_reproduced(source, tmp_path, exported):
    code = "import ctypes; kj.load(sys.argv[1]).fail(ctypes.c_int(1))"
    finish(start(code, source, env={"KILNJIT_CAPTURE": tmp_path / "captures"}), status=-signal.SIGABRT)
    folder = tmp_path / "captures/0000-fail"
    assert "crashed: its process ended with SIGABRT" in cli("replay", folder, status=1)
    assert "never returned" in cli("inspect", folder)
    assert exported(folder)("./replay")[0] == -signal.SIGABRT
    mended = write(tmp_path, {"mended.cpp": "void fail(const int* x) {}"})
    assert "no outputs were recorded" in cli("replay", folder, "--source", mended)


def test_a_call_that_throws_or_hangs_is_reproduced(lib, tmp_path):
    with pytest.raises(kj.LaunchError, match="two"), kj.capture(tmp_path / "captures") as captures:
        lib.fail(ctypes.c_int(2))
    assert "runtime_error: two" in kj.replay(captures.folders[0]).error
    endless = write(tmp_path, {"endless.cpp": "void fail(const int* x) { while (*(volatile int*)x) {} }"})
    assert "had not finished after 3 s" in kj.replay(captures.folders[0], source=endless, timeout=3).error


def test_what_cannot_be_followed_is_reported(lib, tmp_path):
    x, other = np.arange(1, 5, dtype="float32"), np.zeros(1, "float32")
    holder, table = np.array((other.ctypes.data,), [("data", "u8")])[()], np.array([other.ctypes.data], "uint64")
    folder = captured(
        tmp_path, lib.hidden, holder, kj.pointer(other.ctypes.data), table, kj.pointer(x.ctypes.data + 8), x
    )
    found = kj.replay(folder)
    assert found and [note.split()[0] for note in found.notes] == ["holder", "the", "raw"]


def test_ctypes_pointers_are_raw_addresses_text_or_null(tmp_path):
    f = kj.inline("int f(float* none, const char* text, int* out) { return *out = !none + __builtin_strlen(text); }").f
    arguments = ctypes.POINTER(ctypes.c_float)(), ctypes.c_char_p(b"abc"), ctypes.byref(ctypes.c_int())
    found = kj.replay(captured(tmp_path / "a", f, *arguments))
    assert found and not found.notes
    x = np.zeros(9, "float32")
    notes = capture_folder.read(
        str(captured(tmp_path / "b", f, x.ctypes.data_as(type(arguments[0])), *arguments[1:]))
    ).notes
    assert notes == ("none is a raw address, which was not followed.",)


def test_an_export_that_cannot_be_rebuilt_says_so_and_checks_a_complex_result(project, tmp_path, exported):
    write(
        project,
        {
            "a.cpp": "#include <complex>\n#include <unistd.h>\nstd::complex<double> f() { return {1, 1. * getpid()}; }",
            "b.c": "int b;",
        },
    )
    in_export = exported(captured(tmp_path / "captures", kj.load(sorted(project.iterdir())).f))
    assert in_export("./replay")[0] == 1
    status, said = in_export("make", "rebuild")
    assert status and "make cannot rebuild" in said


def test_the_filter_the_limits_and_the_quota_choose_the_calls(lib, tmp_path):
    x = np.ones(100_000, "float32")
    step = lib.scale.bind(x, 1, 2.0)
    with kj.capture(tmp_path / "a", match="sca*", skip=1, count=2) as captures:
        for _ in range(4):
            lib.fail(ctypes.c_int(0))
            step()
    step()
    assert (
        [path.name for path in captures.folders] == sorted(os.listdir(tmp_path / "a")) == ["0000-scale", "0001-scale"]
    )
    assert [np.fromfile(path / "input-0.bin", "float32")[0] for path in captures.folders] == [2, 4]
    with pytest.warns(RuntimeWarning, match="size quota"), kj.capture(tmp_path / "a", max_size="1M") as captures:
        for _ in range(3):
            step()
    assert ([path.name for path in captures.folders], len(captures.skipped), x[0]) == (["0002-scale"], 1, 2**8)


def test_the_variables_choose_the_calls(source, tmp_path):
    code = (
        "import array; x = array.array('f', [1]); [kj.load(sys.argv[1]).scale(x, 1, 2) for _ in range(4)]; print(x[0])"
    )
    env = {
        "KILNJIT_CAPTURE": tmp_path / "c",
        "KILNJIT_CAPTURE_SKIP": 2,
        "KILNJIT_CAPTURE_COUNT": 1,
        "KILNJIT_CAPTURE_MATCH": "scale",
    }
    assert run(code, source, env=env) == "16.0"
    assert [np.fromfile(path / "output-0.bin", "float32")[0] for path in (tmp_path / "c").iterdir()] == [8]


def test_a_variable_that_matches_no_call_is_reported_at_exit(source, tmp_path):
    code = "import array, os; os.dup2(1, 2); kj.load(sys.argv[1]).scale(array.array('f', [1]), 1, 2)"
    printed = run(code, source, env={"KILNJIT_CAPTURE": tmp_path / "c", "KILNJIT_CAPTURE_MATCH": "scael"})
    assert "no call fits KILNJIT_CAPTURE_MATCH='scael'. There were calls of scale." in printed


def test_an_unwritable_folder_changes_no_result(lib, tmp_path):
    x = np.ones(2, "float32")
    with (
        pytest.warns(RuntimeWarning, match="scale was not captured"),
        kj.capture(write(tmp_path, {"file": ""}) / "below"),
    ):
        lib.scale(x, 2, 3.0)
    with kj.capture(tmp_path / "small", count=1, max_size="1M") as captures:  # The tests make warnings errors.
        lib.scale(np.ones(1 << 20, "float32"), 2, 3.0)
        lib.scale(x, 2, 3.0)
    assert (x.tolist(), len(captures.folders), len(captures.skipped)) == ([9, 9], 1, 1)


def test_a_linked_library_travels_with_the_capture(project, tmp_path, exported):
    write(project, {"a folder of libraries/five.c": "int five(void) { return 5; }"})
    subprocess.run(["gcc", "-shared", "five.c", "-o", "libfive.so"], cwd=project / "a folder of libraries", check=True)
    lib = kj.inline(
        'extern "C" int five(); int f() { return five(); }', link_flags=[f"-L{project}/a folder of libraries", "-lfive"]
    )
    folder = captured(tmp_path / "captures", lib.f)
    shutil.rmtree(project)
    assert kj.replay(folder).compared and kj.replay(folder)
    assert exported(folder)("./replay")[0] == 0


def test_a_damaged_capture_is_refused_by_name(mixed, tmp_path):
    folder = mixed[0]
    text = (folder / "manifest.json").read_text()
    for name, content, match in (
        ("input-0.bin", b"", "input-0.bin is damaged: it has 0 bytes"),
        ("input-0.bin", (folder / "input-0.bin").read_bytes()[::-1], "input-0.bin is damaged: it fails its checksum"),
        ("manifest.json", text[:100], "manifest.json is damaged"),
        ("manifest.json", text.replace('"format": 2', '"format": 4'), "format 4.*Upgrade"),
        ("manifest.json", text.replace('"input-0.bin"', '"../x"'), "leads out of the capture"),
    ):
        copy = shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
        write(copy, {name: content})
        with pytest.raises(kj.CaptureError, match=match):
            kj.replay(copy)
    write(copy, {"manifest.json": "\ufeff" + text.replace("\n", "\r\n")})
    assert kj.replay(copy)
    with pytest.raises(kj.CaptureError, match="name one, such as"):
        kj.replay(folder.parent)
    with pytest.raises(kj.ArgumentError, match="never changed"):
        kj.replay(folder, output=folder / "out")


def test_no_manifest_gives_another_error_than_a_capture_error(mixed):
    folder, rng = mixed[0], random.Random(0)
    text = (folder / "manifest.json").read_text()
    refused = 0
    for _ in range(400):
        node = data = json.loads(text)
        while (
            isinstance(
                child := node[key := rng.choice(list(node) if isinstance(node, dict) else range(len(node)))],
                dict | list,
            )
            and child
            and rng.random() < 0.85
        ):
            node = child
        node[key] = rng.choice([None, -1, 2**70, "x", "../x", [], {}, 1.5, True])
        (folder / "manifest.json").write_text(json.dumps(data))
        try:
            found = capture_folder.read(str(folder))
        except kj.CaptureError:
            refused += 1
        else:
            assert all(0 <= view.span[0] <= sum(view.span) <= found.regions[view.region].size for view in found.views)
    assert 200 < refused < 400


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "int8", "uint16", "int16"])  # fmt: skip
def test_every_value_of_the_narrow_types_is_read_as_numpy_reads_it(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    bits = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}")
    other = bits ^ 1
    read = [
        _core.compare(bits[at:].ctypes.data, other[at:].ctypes.data, dtype.itemsize, name, 0, 0)[2]
        for at in range(len(bits))
    ]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(read, bits.view(dtype).astype("float64"))
