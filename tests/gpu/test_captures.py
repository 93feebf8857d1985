"""Capture, replay, export, tuning and bundles on a real GPU."""

import shutil
import subprocess

import pytest
import torch

import kilnjit as kj
from examples import deep_gemm_bf16
from tests import deep_gemm as plain_gemm
from tests import workloads
from tests.helpers import NO_GPU, ROOT, cli, run

pytestmark = pytest.mark.gpu


def export(folder, target):
    cli("export", folder, target)
    subprocess.run(["make"], cwd=target, check=True)
    return target / "replay"


@pytest.fixture
def gemm(tmp_path, cache):
    """A library of a copy of DeepGEMM, and a capture of one call."""
    include = shutil.copytree(workloads.folder("deep_gemm"), tmp_path / "include")
    lib = deep_gemm_bf16.library(include)
    a, b = torch.randn(2, 4096, 4096, device="cuda", dtype=torch.bfloat16)
    d = torch.zeros_like(a)
    with kj.capture(tmp_path / "captures") as captures:
        plain_gemm.gemm(plain_gemm.variant(lib), a, b, d)
    torch.testing.assert_close(d, a @ b.T)
    return lib, captures.folders[0]


@pytest.mark.workload
def test_deep_gemms_call_replays_bit_for_bit_without_its_sources(gemm, tmp_path, cache):
    shutil.rmtree(tmp_path / "include")
    shutil.rmtree(cache)
    assert "OK: all outputs match" in cli("replay", gemm[1], "--repeat", 3)
    assert (
        subprocess.run([export(gemm[1], tmp_path / "exported")], capture_output=True).stdout
        == b"OK: all outputs match\n"
    )


@pytest.mark.workload
def test_tuning_that_gemm_picks_a_right_candidate_and_rejects_a_wrong_one(gemm):
    lib, folder = gemm

    def candidate(grid=None, **shape):
        launch = {"grid": grid or shape["sms"], "cluster": shape["cluster"]}
        return {"template": plain_gemm.template_arguments(**shape), **launch}

    right = [
        candidate(stages=stages, cluster=cluster, sms=sms)
        for stages in (3, 2)
        for cluster in (2, 1)
        for sms in (132, 128)
    ]
    wrong = candidate(grid=66, cluster=2, sms=132)  # It leaves half of the tiles out, and so is quick.
    best = kj.tune(lib.kernel("deep_gemm::sm90_bf16_gemm_impl"), [*right, wrong], capture=folder)
    assert [trial.candidate for trial in best.trials if trial.seconds is None] == [wrong]
    assert "it disagrees" in best.trials[-1].problem and best.candidate in right


def test_compute_sanitizer_finds_a_write_out_of_bounds_in_an_exported_program(tmp_path):
    kernel = kj.inline("__global__ void spill(float* x) { x[threadIdx.x] = 1; }", "cuda").kernel()
    with kj.capture(tmp_path / "captures") as captures:
        kernel(torch.zeros(128, device="cuda")[:100], grid=1, block=101)
    done = subprocess.run(
        ["compute-sanitizer", export(captures.folders[0], tmp_path / "exported")], capture_output=True, text=True
    )
    assert "Invalid __global__ write of size 4" in done.stdout and "thread (100,0,0)" in done.stdout


def test_a_fault_is_reproduced_and_a_graph_capture_is_left_alone(tmp_path):
    code = """
        import torch
        k = kj.inline("__global__ void k(int* x, long at) { x[at] += 1; }", "cuda").kernel()
        x, graph = torch.zeros(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            k(x, 1, grid=1, block=1)
        graph.replay()
        print(x.tolist(), flush=True)
        k(x, 1 << 40, grid=1, block=1)
        os._exit(0)
    """
    assert run(code, env={"KILNJIT_CAPTURE": tmp_path / "captures"}) == "[0, 1, 0, 0]"
    (folder,) = (tmp_path / "captures").iterdir()
    assert "ILLEGAL_ADDRESS" in cli("replay", folder, status=1)


def test_a_bundle_that_was_built_with_no_gpu_runs_on_one(tmp_path, cache):
    code = """
        import torch
        x, out = torch.ones(2, 1000, device="cuda")
        kj.load(sys.argv[1]).kernel("add")[torch.float32, 256](x, x, out, 1000, grid=4, block=256)
        print(out.sum().item())
    """
    source = ROOT / "examples/add.cu"
    run(code, source, env={"KILNJIT_RECORD": tmp_path / "run.jsonl"})
    shutil.rmtree(cache)
    cli("bundle", tmp_path / "run.jsonl", "-o", tmp_path / "k.kjb", env=NO_GPU)
    shutil.rmtree(cache)
    assert run(code, source, env={"KILNJIT_BUNDLE": tmp_path / "k.kjb", "KILNJIT_COMPILE": "forbid"}) == "2000.0"
