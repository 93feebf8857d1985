"""Capture, replay and export against the stand-in runtimes, which record a launch and run nothing."""

import json
import random
import re
import shutil
import struct
import types

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._sandbox.capture import folder as capture_folder
from tests import workloads
from tests.fakes import npu
from tests.fakes.cuda import DeviceArray, on_device
from tests.helpers import ROOT, cli, files_under, run, write
from tests.toolchains.ascend.test_calls import KERNEL, USUAL

CUDA = """
#include <cuda.h>
__constant__ int weights[2];
__global__ void k(const __grid_constant__ CUtensorMap map, float* y, const float* pinned, int64_t n) { *y = weights[n]; }
"""


def addresses(launch):
    return [int.from_bytes(bytes(argument[:8]), "little") for argument in launch["arguments"]]


@pytest.fixture
def launched(gpu, tmp_path, cache):
    data, pinned = np.arange(4096, dtype="float32"), np.ones(4, "float32")
    data = data[-data.ctypes.data % 256 // 4 :]
    gpu.pin(pinned)
    kernel = kj.inline(CUDA, "cuda").kernel()
    kernel.symbol("weights").write(np.int32([3, 4]))
    described = kj.tensor_map(DeviceArray(data[4:1028].reshape(16, 64)), box=(8, 32), swizzle=128, l2_promotion=256)
    with kj.capture(tmp_path / "captures") as captures:
        kernel(
            described,
            DeviceArray(data[9:20]),
            pinned,
            1,
            grid=(4, 2),
            block=32,
            smem=60_000,
            cluster=2,
            pdl=True,
            stream=0x70,
        )
    events = gpu.events()
    shutil.rmtree(cache)
    return (
        captures.folders[0],
        *(next(event for event in events if event["call"] == name) for name in ("tensor_map", "launch")),
        events,
    )


def test_a_kernel_is_launched_again_as_it_was_with_its_tensor_map_rebuilt(launched, call_log, exported):
    folder, described, launch, events = launched
    assert {"call": "synchronize", "stream": 0x70, "arguments": []} in events
    assert json.loads((folder / "manifest.json").read_text())["notes"] == []
    assert (folder / "input-2.bin").read_bytes() == np.int32([3, 4]).tobytes()
    in_export = exported(folder)
    for again in (lambda: bool(kj.replay(folder, device=1)), lambda: in_export("./replay", "--device", "1")[0] == 0):
        assert again()
        logged = [json.loads(line) for line in call_log.path.read_text().splitlines()]
        (new,), (new_map,) = call_log.take("launch"), [event for event in logged if event["call"] == "tensor_map"]
        same = ("name", "grid", "block", "smem", "cluster", "pdl")
        assert [new[key] for key in same] == [launch[key] for key in same] and new["device"] == 1
        assert new_map | {"address": 0, "arguments": []} == described | {"address": 0}
        base, y, _, n = addresses(new)
        assert (base, base % 256, y - base, n) == (new_map["address"], 16, 20, 1)


def test_it_is_built_again_for_another_gpu_and_by_the_exported_makefile(launched, call_log, exported):
    found = kj.replay(launched[0], device=2)
    assert found and found.rebuilt and [event["sm"] for event in call_log.take("load")] == [80]
    assert not kj.replay(launched[0], device=7) and "sm_90" in cli("inspect", launched[0])
    in_export = exported(launched[0])
    nvcc = kj.compile_command(ROOT / "examples/add.cu", "cubin", arch=90)[0]
    assert in_export("make", "rebuild", f"NVCC={nvcc}")[0] == in_export("./replay")[0] == 0


def test_a_graph_capture_is_left_alone(gpu, tmp_path):
    kernel = kj.inline("__global__ void k(float* x) {}", "cuda").kernel()
    gpu.library.stand_in_capture(1)
    try:
        with pytest.warns(RuntimeWarning, match="k was not captured: a CUDA graph"), kj.capture(tmp_path / "captures"):
            kernel(on_device(4), grid=1, block=1)
    finally:
        gpu.library.stand_in_capture(0)
    assert [event["call"] for event in gpu.events() if event["call"] != "load"] == ["launch"]
    assert not (tmp_path / "captures").exists()


def test_launch_shapes_are_tuned_by_the_devices_clock(gpu, cache):
    kernel = kj.inline("__global__ void mark(float* x) {}", "cuda").kernel()
    best = kj.tune(kernel, [{"block": 128}, {"block": 1024}, {"block": 32}], on_device(4), grid=2, quiet=True)
    assert [round((trial.seconds or 0) * 1e6) for trial in best.trials] == [64, 256, 0]
    assert "at most 512 threads" in best.trials[2].problem
    gpu.events()
    best(on_device(4))
    assert gpu.launch()["block"] == [32, 1, 1]


@pytest.mark.ascend_sdk
def test_a_simulator_call_makes_the_round_trip(pto, tmp_path, cache, monkeypatch, exported):
    from kilnjit.ascend import jit_compile

    x, y, z = np.random.default_rng(0).standard_normal((3, 4096)).astype("float16")
    source = shutil.copy(ROOT / "examples/ascend/add.cpp", tmp_path)
    with kj.capture(tmp_path / "captures") as captures:
        jit_compile(source, arch="sim")(x, y, z)
    (folder,) = captures.folders
    assert [path.name for path in files_under(folder / "sources")] == ["add.cpp"]  # None of PTO's headers.
    edited = write(tmp_path, {"add.cpp": (tmp_path / "add.cpp").read_text().replace("TADD", "TSUB")})
    assert [(item.name, item.count > 4000) for item in kj.replay(folder, source=edited).differences] == [("z", True)]
    edited.unlink()
    shutil.rmtree(cache)
    monkeypatch.delenv("PTO_LIB_PATH")
    assert kj.replay(folder, output=tmp_path / "out") and (tmp_path / "out/z.bin").read_bytes() == (x + y).tobytes()
    assert exported(folder)("./replay") == (0, "OK: all outputs match\n")


@pytest.mark.ascend_sdk
def test_an_npu_call_makes_the_round_trip_through_acl(acl, toolkit, project, tmp_path, monkeypatch, exported):
    code = """
        import ctypes, torch, kilnjit.ascend
        from kilnjit._devices.ascend import runtime
        from tests.fakes import npu
        torch.npu, acl = npu.TorchNpu(), runtime.acl()
        acl.set_device(0)
        x, z = (npu.on_npu(torch.frombuffer((ctypes.c_char * 32).from_address(acl.allocate(32)), dtype=torch.int64)) for _ in "xz")
        torch.npu.queue.append(lambda: x.fill_(42))
        with kj.capture(sys.argv[2]):
            kilnjit.ascend.jit_compile(sys.argv[1])(x, x, z)
    """
    run(
        code,
        write(project, {"k.cpp": KERNEL.replace("(long)stand_in_stream", "!stand_in_stream") + USUAL}),
        tmp_path / "c",
    )
    folder = tmp_path / "c/0000-call_kernel"
    assert kj.replay(folder, device=1, output=tmp_path / "out")
    assert np.fromfile(tmp_path / "out/z.bin", "int64").tolist() == [20, 0, 4, 42]
    monkeypatch.setenv("LD_LIBRARY_PATH", str(toolkit / "lib64"))
    assert exported(folder)("./replay")[0] == 0
    assert "AI core faulted" in cli("replay", folder, env={"STAND_IN_FAIL": "aclrtSynchronizeStream 507015"}, status=1)


# Triton-Ascend's folders.

MEMBERS = ["void* arg0", "void* arg1", "int32_t arg2", "int64_t arg3", "float arg6", "int32_t arg7"]
TAIL = bytes.fromhex("08000000 00000000 00000000 00010000 0000003f 01000000 02000000 03000000 01000000 00000000")


def launcher(ffts=True, extra=""):
    members = [
        *["void* ffts_addr"] * ffts,
        "void* syncBlockLock",
        "void* workspace_addr",
        *MEMBERS,
        *(f"int32_t grid{axis}" for axis in "XYZ"),
    ]
    body = " ".join(f"{item} __attribute__((aligned({8 if '*' in item or '64' in item else 4})));" for item in members)
    parameters = ", ".join([*MEMBERS[:4], "int32_t arg4", "void* arg5", *MEMBERS[4:]])
    return f"static void _launch(const char* name, int gridX, {parameters}) {{\n{extra}\nstruct __attribute__((packed)) {{ {body} }} args = {{}};\n}}"


@pytest.fixture
def triton(tmp_path, toolkit):
    npu.build_library(toolkit, "libruntime")
    tensors = [
        {"filename": f"arg_{k}.bin", "dtype": dtype, "shape": shape}
        for k, (dtype, shape) in enumerate([("torch.float32", [8]), ('"torch.float32"', [2, 4])])
    ]
    info = {
        "gridX": 2,
        "gridY": 3,
        "gridZ": 1,
        "packed_metadata": {"kernel_name": "add_kernel"},
        "mix_mode": "aiv",
        "num_arg": 8,
    }
    info |= {f"arg_{k}": value for k, value in enumerate([*tensors, 8, 2**40, 1, None, 0.5, True])}
    files = {"arg_0.bin": bytes(range(32)), "arg_1.bin": bytes(range(32, 64)), "kernel.o": b"\x7fELF"}
    return write(
        tmp_path / "triton", {"kernel_info.json": json.dumps(info), "launcher.cpp": launcher(), **files}
    ).parent


def test_a_triton_capture_gives_the_runtime_its_80_bytes_on_the_chosen_device(triton, call_log, tmp_path):
    said = cli("replay", triton, "--device", 1, env={"TMPDIR": tmp_path})
    (launch,) = call_log.take("rtKernelLaunch")
    arguments = bytes.fromhex(launch["arguments"])
    assert (len(arguments), struct.unpack_from("3Q", arguments), arguments[40:]) == (80, (0xFF75, 0, 0), TAIL)
    assert launch["memory"] == {"24": bytes(range(32)).hex(), "32": bytes(range(32, 64)).hex()}
    assert [launch[key] for key in ("device", "blocks", "name", "magic", "binary")] == [
        1,
        6,
        "add_kernel",
        0x41415246,
        "7f454c46",
    ]
    (output,) = tmp_path.glob("kilnjit-replay-*")
    assert str(output) in said and (output / "arg_1.bin").read_bytes() == bytes([33, *range(33, 64)])
    assert (triton / "arg_1.bin").read_bytes() == bytes(range(32, 64))
    assert "1099511627776" in cli("inspect", triton, env={"ASCEND_HOME_PATH": None})
    assert "AI core timed out" in cli(
        "replay", triton, "--output", output, env={"STAND_IN_FAIL": "rtStreamSynchronize 507014"}, status=1
    )
    assert "no such device" in cli("replay", triton, "--output", output, "--device", 5, status=1)


def check_lock_and_workspace(triton, call_log, tmp_path, ffts):
    assert kj.replay(triton, output=tmp_path / "out", repeat=1)
    start = 8 * ffts
    for launch in call_log.take("rtKernelLaunch"):  # The second finds all as the first did.
        assert bytes.fromhex(launch["arguments"])[start + 32 :] == TAIL
        assert [launch["memory"][str(start + at)] for at in (0, 8, 16)] == [
            struct.pack("3q", -7, -7, -7).hex(),
            "00" * 60,
            bytes(range(32)).hex(),
        ]


@pytest.mark.parametrize("ffts", [True, False])
def test_the_lock_the_workspace_and_a_soc_without_ffts(triton, call_log, tmp_path, ffts):
    extra = "uint64_t totalWorkSpaceSize = 10 * blockNum;\nuint64_t syncBlockLockSize = 3 * sizeof(int64_t);\nstd::vector<int64_t> lockInitData(3, -7);"
    write(triton, {"launcher.cpp": "\ufeff" + launcher(ffts, extra).replace("\n", "\r\n").replace("arg7", "arg9")})
    check_lock_and_workspace(triton, call_log, tmp_path, ffts)


@pytest.mark.ascend_sdk
@pytest.mark.parametrize("ffts", [True, False])
def test_the_reader_understands_what_the_real_generator_writes(triton, call_log, tmp_path, ffts):
    text = workloads.folder("triton_ascend").read_text()
    cores = types.SimpleNamespace(get_aivector_core_num=lambda: 40)
    names = {"NPUUtils": lambda: cores, "get_ascend_arch_from_env": str, "is_ffts_supported": lambda arch: ffts}
    names |= dict.fromkeys(("force_disable_ffts", "_is_auto_map_parallel_blocks_enabled"), bool)
    names["convert_sigtype_to_int"] = len  # For the profiler's part.
    exec(text[text.index("def generate_npu_wrapper_src") :], names)
    metadata = {"workspace_size": 10, "lock_num": 3, "lock_init_value": -7, "mix_mode": "aiv", "parallel_mode": ""}
    metadata |= {"compile_on_910_95": False, "force_simt_only": False}
    signature = dict(
        zip((0, 1, 2, 3, 4, 5, 7, 8), ("*fp32", "*fp32", "i32", "i64", "i32", "*i8", "fp32", "i1"), strict=True)
    )
    write(
        triton,
        {
            "launcher.cpp": names["generate_npu_wrapper_src"](
                {4: 1, 5: None}, signature, types.SimpleNamespace(**metadata)
            )
        },
    )
    check_lock_and_workspace(triton, call_log, tmp_path, ffts)


@pytest.mark.parametrize(
    ("name", "old", "new", "match"),
    [
        ("kernel_info.json", "[2, 4]", "[2, 2]", "was a view"),
        ("kernel_info.json", '"arg_0.bin"', '"../arg_0.bin"', "leads out"),
        ("kernel_info.json", '"num_arg": 8', '"num_arg": 7', "has 8 arguments"),
        ("kernel_info.json", '"arg_2": 8', '"arg_2": 4294967296', "cannot be replayed"),
        ("kernel_info.json", '"gridY": 3, ', "", "has no 'gridY'"),
        ("launcher.cpp", "void* workspace_addr", "void* DTData", "passes DTData"),
        ("launcher.cpp", "packed", "unpacked", "no _launch with a packed struct"),
    ],
)
def test_a_triton_capture_that_cannot_be_right_is_refused(triton, name, old, new, match):
    write(triton, {name: (triton / name).read_text().replace(old, new)})
    with pytest.raises(kj.CaptureError, match=match):
        kj.replay(triton)


def test_no_damage_to_a_triton_capture_gives_another_error_than_a_capture_error(triton):
    rng, texts = random.Random(0), {name: (triton / name).read_text() for name in ("launcher.cpp", "kernel_info.json")}
    words, refused = ["", "0", "-1", "1e99", "NaN", "null", "[]", "{}", '"x"', "void", "*", ";", "9" * 30], 0
    for _ in range(600):
        name = rng.choice(list(texts))
        tokens = re.findall(r'"[^"]*"|[\w.]+|.', texts[name], re.S)
        tokens[rng.choice([at for at, token in enumerate(tokens) if token.strip()])] = rng.choice(words)
        write(triton, texts | {name: "".join(tokens)})
        try:
            assert sum(len(item.packed) for item in capture_folder.read(str(triton)).arguments) % 16 == 0
        except kj.CaptureError:
            refused += 1
    assert 300 < refused < 600
