"""Building and calling for an NPU, against a stand-in bisheng and a stand-in torch_npu."""

import ctypes
import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

import kilnjit as kj
from kilnjit._toolchains.ascend import targets
from kilnjit.ascend import compile_cpp, jit_compile, load_lib
from tests.fakes.npu import Stream, install_bisheng, on_npu
from tests.helpers import cli, write

pytestmark = pytest.mark.usefixtures("toolkit", "torch_npu")

KERNEL = """
#include <cstdint>
#include <pto/pto-inst.hpp>
AICORE long first(__gm__ uint8_t* x) { return *(long*)x; }
extern "C" __global__ AICORE void report(__gm__ uint8_t* x, __gm__ uint8_t* out, int n) {
  const long seen[] = {stand_in_blocks, (long)stand_in_stream, n, first(x)};
  for (int i = 0; i < 4; ++i) ((long*)out)[i] = seen[i];
}
"""
USUAL = """extern "C" void call_kernel(uint32_t blockDim, void* stream, uint8_t* x, uint8_t* y, uint8_t* z, int N) {
  report<<<blockDim, nullptr, stream>>>(x, z, N);
}"""
ARCH = {"arch": "dav-2201"}


@pytest.fixture
def source(project):
    return write(project, {"k.cpp": KERNEL + USUAL})


def tensors(device=0):
    return [on_npu(torch.full((size,), 7), device) for size in (6, 6, 6)]


def test_the_command_line_is_the_documented_one(source, toolkit, call_log, cache):
    built = kj.load(source, lang="ascend", arch="Ascend910B4").call_kernel.compile()
    documented = ["-fPIC", "-shared", "-xcce", "--npu-arch=dav-2201", "-O2", "-std=c++17"]
    (event,) = call_log.take("bisheng")
    folders = ["-I_kjlib/include", f"-I{toolkit}/include"]
    assert event["words"] == [*documented, *folders, "-MD", "-MF", "unit.d", "unit.cpp", "-o", "output.so"]
    assert [item.name for item in built.signature.parameters] == ["blockDim", "stream", "x", "y", "z", "N"]
    assert kj.compile_command(source, lang="ascend", **ARCH)[1:7] == documented
    kj.load(shutil.copy(source, source.with_suffix(".asc")), arch="dav-3510").call_kernel.compile()
    assert call_log.take("bisheng")[0]["words"][2:5] == ["-x", "asc", "--npu-arch=dav-3510"]


def test_headers_and_the_pto_tree_are_in_the_key_with_no_help_from_the_compiler(project, toolkit, call_log, cache):
    text = (
        '#ifdef __CCE_AICORE__\n#include "device.h"\n#endif\n#define NAME "named.h"\n#include NAME\n' + KERNEL + USUAL
    )
    device = '#include "sub/nested.h"\n#include <pto/npu/device_only.hpp>'
    source = write(project, {"k.cpp": text, "device.h": device, "sub/nested.h": "", "named.h": ""})
    edits = [project / "sub/nested.h", project / "named.h", toolkit / "include/pto/npu/device_only.hpp"]
    for path, builds in [(None, 1), (project / "unused.h", 0), *((path, 1) for path in edits)]:
        if path:
            path.write_text("// edited")
        kj.load(source, lang="ascend", **ARCH).call_kernel.compile()
        assert len(call_log.take("bisheng")) == builds, path
    with (toolkit / "compiler/ccec_compiler/bin/bisheng").open("a") as compiler:
        compiler.write("# another release")
    assert not kj.load(source, lang="ascend", **ARCH).call_kernel.compile().cached


def test_a_failed_or_slow_compile_is_an_error_with_the_log(project, monkeypatch):
    with pytest.raises(kj.CompileError, match=r"bad\.cpp:2: .*oops") as caught:
        jit_compile(write(project, {"bad.cpp": "\nint x = oops;"}), **ARCH)
    assert "oops" in caught.value.log and caught.value.command[0].endswith("bisheng")
    monkeypatch.setenv("STAND_IN_SECONDS", "60")
    with pytest.raises(kj.CompileError, match=r"bisheng timed out after 0\.5 s"):
        compile_cpp(write(project, {"slow.cpp": KERNEL + USUAL}), timeout=0.5, **ARCH)


def test_discovery_says_what_is_missing(source, toolkit, tmp_path, monkeypatch):
    assert "bisheng 15.0.5" in kj.available("ascend", **ARCH).reason
    assert "bisheng 15.0.5" in cli("doctor")
    assert "arch='sim'" in kj.available("ascend").reason  # No device, and never a guess.
    install_bisheng(tmp_path / "newer", f"{os.uname().machine}-linux")
    for name, value, match in (
        ("PTO_LIB_PATH", tmp_path, "has no include/pto"),
        ("ASCEND_HOME_PATH", tmp_path / "nowhere", "does not exist"),
        ("ASCEND_HOME_PATH", tmp_path, "bisheng was not found"),
        ("ASCEND_HOME_PATH", tmp_path / "newer", "is there"),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(name, str(value))
            assert match in kj.available("ascend", **ARCH).reason
    with pytest.raises(kj.ToolchainError, match="no back end for Ascend310P"):
        jit_compile(source, arch="Ascend310P3")


def test_socs_have_their_targets():
    known = {"Ascend910B2C": 2201, "Ascend910B4-1": 2201, "Ascend910_9362": 2201, "Ascend950PR_9589": 3510}
    for soc, number in known.items():
        assert targets.parse(soc, "arch=") == (f"dav-{number}",)
    for unknown in ("Ascend910B", "Ascend910A", "90"):
        with pytest.raises(kj.ToolchainError, match="not an Ascend target"):
            targets.parse(unknown, "arch=")


def test_the_stream_is_read_at_every_launch_on_the_tensors_device(source, torch_npu):
    call = kj.load(source, lang="ascend", **ARCH).call_kernel
    x, y, z = tensors()
    step = call.bind(3, kj.CURRENT_STREAM, x, y, z, 6)
    for handle in (0x110, 0x120):
        torch_npu.streams[0] = handle
        step()
        assert z.tolist()[:4] == [3, handle, 6, 7]
    other = tensors(device=1)
    call(3, kj.CURRENT_STREAM, *other, 6)
    assert (other[2][1], torch_npu.current_device()) == (0x200, 0)


@pytest.mark.parametrize("stream", [None, 0x900, ctypes.c_void_p(0x900), "object"])
def test_a_launch_never_overtakes_torch_npus_queue(source, torch_npu, stream):
    function, (x, y, z) = jit_compile(source, **ARCH), tensors()
    for value in (41, 42):
        torch_npu.queue.append(lambda value=value: x.fill_(value))
        function(x, y, z, block_dim=2, stream_ptr=Stream(type(torch_npu)(), 0x900) if stream == "object" else stream)
        assert z.tolist()[:4] == [2, 0x100 if stream is None else 0x900, 6, value]


def test_memory_in_the_wrong_place_is_refused(source):
    function, (_, y, z) = jit_compile(source, dtypes={"x": torch.int64}, **ARCH), tensors()
    for wrong, match in (
        (torch.zeros(6, dtype=torch.int64), "needs NPU memory"),
        (np.zeros(6, "int64"), "needs NPU memory"),
        (on_npu(torch.zeros(6)), "needs int64"),
        (on_npu(torch.zeros(6, dtype=torch.int64)[::2]), "C-contiguous"),
        (tensors(device=1)[0], "is on npu:0, but an earlier one is on npu:1"),
    ):
        with pytest.raises(kj.ArgumentError, match=match):
            function(wrong, y, z, block_dim=1)
    assert z.tolist()[:4] == [7] * 4


def test_kernels_are_reached_through_their_host_function(source):
    lib = kj.load(source, lang="ascend", **ARCH)
    with pytest.raises(kj.ArgumentError, match="runs on the NPU"):
        lib.report.compile()
    with pytest.raises(kj.ArgumentError, match=r"lib\.call_kernel"):
        lib.kernel("report").compile()


def test_several_files_link_as_one_library(project):
    entry = '#include <cstdint>\nint helper();\nextern "C" int call_kernel() { return helper(); }'
    write(project, {"a.cpp": entry, "b.cpp": "int helper() { return 5; }"})
    assert kj.load(sorted(project.iterdir()), lang="ascend", **ARCH).call_kernel() == 5


@pytest.mark.parametrize(
    ("parameters", "launch", "count", "keywords", "expected"),
    [
        ("void* stream, uint8_t* x, uint8_t* out, int n", "1, nullptr, stream>>>(x, out, n", 2, {}, [1, 0x100, 6]),
        ("uint32_t cores, void* s, long n, uint8_t* x, uint8_t* out", "cores, nullptr, s>>>(x, out, n", 2, {"block_dim": 5}, [5, 0x100, 6]),
        ("uint32_t grid, void* stream, uint8_t* x, uint8_t* out", "grid, nullptr, stream>>>(x, out, 0", 2, {"block_dim": 3}, [3, 0x100, 0]),
        ("uint32_t blockDim, void* stream, uint8_t* x, uint8_t* out, int n", "blockDim, nullptr, stream>>>(x, out, n", 2, {"blockDim": 4, "n": 2}, [4, 0x100, 2]),
        ("void* stream, uint8_t* x, uint8_t* out, int m, int n", "1, nullptr, stream>>>(x, out, m * n", 2, {"m": 3, "n": 5}, [1, 0x100, 15]),
    ],
)  # fmt: skip
def test_other_entries_are_filled_in_from_their_signature(project, parameters, launch, count, keywords, expected):
    source = write(project, {"k.cpp": f'{KERNEL}extern "C" void call_kernel({parameters}) {{ report<<<{launch}); }}'})
    function, given = jit_compile(source, **ARCH), tensors()[-count:]
    function(*given, **keywords)
    assert given[-1].tolist()[:3] == expected
    with pytest.raises(kj.ArgumentError, match="is missing"):
        function(given[0], **keywords)
    if "block_dim" not in keywords and "blockDim" not in keywords:
        with pytest.raises(kj.ArgumentError, match="no parameter for block_dim="):
            function(*given, block_dim=2, **keywords)


def test_the_halves_keep_the_signature_and_never_cost_a_cache_entry(project, cache, call_log, tmp_path):
    entry = 'extern "C" void call_kernel(void* stream, long* x, uint8_t* out, long n) { report<<<1, nullptr, stream>>>((uint8_t*)x, out, n); }'
    source, (x, _, z) = write(project, {"k.cpp": KERNEL + entry}), tensors()
    function = load_lib(shutil.move(compile_cpp(source, **ARCH), tmp_path / "moved.so"), dtypes={"out": torch.int64})
    function(x, z)
    assert z.tolist()[:4] == [1, 0x100, 6, 7]
    for wrong in ((on_npu(torch.zeros(6)), z), (x, on_npu(torch.zeros(8)))):
        with pytest.raises(kj.ArgumentError, match="needs int64"):
            function(*wrong)
    jit_compile(source, clean_up=True, **ARCH)
    assert os.path.exists(compile_cpp(source, **ARCH))
    assert (len(call_log.take("bisheng")), os.listdir(project)) == (1, ["k.cpp"])


def test_a_library_from_elsewhere_is_taken_to_have_the_usual_types(project, torch_npu):
    body = "{ z[0] = blocks, z[1] = (long)stream, z[2] = n, z[3] = *x; }"
    for name, pointers in (("three", "long* x, long* y, long* z"), ("two", "long* x, long* z")):
        write(project, {f"{name}.c": f"void call_kernel(unsigned blocks, void* stream, {pointers}, int n) {body}"})
        subprocess.run(["gcc", "-shared", "-fPIC", f"{name}.c", "-o", f"{name}.so"], cwd=project, check=True)
    x, y, z = tensors()
    torch_npu.queue.append(lambda: x.fill_(9))
    load_lib(project / "three.so")(x, y, z, 8)
    assert z.tolist()[:4] == [8, 0x100, 6, 9]
    with pytest.raises(kj.ArgumentError, match="needs NPU memory"):
        load_lib(project / "three.so")(torch.zeros(6), y, z, 8)
    load_lib(project / "two.so", check_type=False)(y, z, block_dim=2)
    assert z.tolist()[:4] == [2, 0x100, 6, 7]
    with pytest.raises(kj.LoadError, match="not a whole shared library"):
        load_lib(write(project, {"cut.so": (project / "two.so").read_bytes()[:2000]}))


def test_20_blocks_are_launched_unless_the_cores_are_asked_for(source, monkeypatch):
    monkeypatch.setattr("kilnjit.ascend.core_counts", lambda device: kj.ascend.Cores(24, 48))
    x, y, z = tensors()
    jit_compile(source, **ARCH)(x, y, z)
    assert z[0] == 20
    jit_compile(source, block_dim="cores", **ARCH)(x, y, z)
    assert z[0] == 24
    jit_compile(source, block_dim=3, **ARCH)(x, y, z, block_dim="cores")
    assert z[0] == 24
    with pytest.raises(kj.ArgumentError, match="needs a number or 'cores'"):
        jit_compile(source, **ARCH)(x, y, z, block_dim="all")


@pytest.mark.parametrize("length_name", ["N", ""])
def test_a_short_tensor_is_refused_unless_the_length_is_given(project, length_name):
    entry = f'extern "C" void call_kernel(uint8_t* x, uint8_t* z, int {length_name}) {{ report<<<1, nullptr, nullptr>>>(x, z, 5); }}'
    function = jit_compile(write(project, {"k.cpp": KERNEL + entry}), **ARCH)
    x, _, z = tensors()
    with pytest.raises(kj.ArgumentError, match=r"'z' has 4 elements, but N would be 6.*give N="):
        function(x, z[:4])
    assert z[2] == 7
    function(x, z[:4], N=6)
    assert z[2] == 5


def test_a_pointer_whose_name_only_contains_stream_is_a_tensor(project):
    entry = 'extern "C" void call_kernel(void* upstream, uint8_t* z, int n) { report<<<1, nullptr, nullptr>>>((uint8_t*)upstream, z, n); }'
    x, _, z = tensors()
    jit_compile(write(project, {"k.cpp": KERNEL + entry}), **ARCH)(x.fill_(9), z)
    assert z[3] == 9


def test_an_operator_runs_on_the_device_and_the_stream_of_its_tensors(source):
    call_kernel = kj.load(source, lang="ascend", **ARCH).call_kernel
    op = kj.op(call_kernel, "x[N], y[N] -> z[4]", values={"blockDim": "N // 2", "z": torch.int64})
    x, y, z = tensors(device=1)
    assert op(x, y, z=on_npu(z[:4], device=1)).tolist() == [3, 0x200, 6, 7]
