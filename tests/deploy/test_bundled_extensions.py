"""The GPUs and the versions of torch that a bundled torch extension serves."""

import os

import pytest
import torch

import kilnjit as kj
from kilnjit._toolchains.cuda import targets
from kilnjit.torch import load_inline
from tests.helpers import run

# These declare what they import, because torch's headers take seconds to compile.
STABLE = 'extern "C" int aoti_torch_dtype_float32();\nint dtype() { return aoti_torch_dtype_float32(); }\n'
UNSTABLE = "namespace at { int get_num_threads(); }\nint threads() { return at::get_num_threads(); }\n"
PRIVATE_C = 'extern "C" void* THPVariableClass;\nvoid* tensor_class() { return THPVariableClass; }\n'
KERNEL = "__global__ void k() {}"


def load(source, kernel=None, **keywords):
    return load_inline("bundled", source, kernel, is_python_module=False, no_implicit_headers=True, **keywords)


@pytest.fixture
def deploy(tmp_path, cache, monkeypatch):
    """Bundles what a function builds. From then on, only the bundle can serve a build."""

    def deploy(build):
        with monkeypatch.context() as patch:
            patch.setenv("KILNJIT_RECORD", str(tmp_path / "run.jsonl"))
            build()
        kj.prebuild(tmp_path / "run.jsonl", bundle=tmp_path / "k.kjb")
        monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "empty"))
        monkeypatch.setenv("KILNJIT_BUNDLE", str(tmp_path / "k.kjb"))
        monkeypatch.setenv("KILNJIT_COMPILE", "forbid")

    return deploy


@pytest.fixture
def pretend(monkeypatch):
    """Makes the installed torch give another version."""
    return lambda version: monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))


@pytest.mark.parametrize(
    ("listed", "gpu", "code"),
    [
        ("8.0;8.6;9.0", 89, ["86"]),
        ("8.0;9.0+PTX", 90, ["90a"]),
        ("8.0+PTX;9.0+PTX", 100, ["90+PTX"]),
        ("8.0;8.6+PTX", 89, ["86"]),
        ("7.5+PTX;8.0", 86, ["80"]),
        ("sm_100;100f", 103, ["100", "100f"]),
        ("8.0;9.0", 75, []),
    ],
)
def test_a_gpu_runs_the_newest_machine_code_or_else_the_newest_ptx(listed, gpu, code):
    images = targets.images_of(targets.parse(listed, "the test"))
    assert targets.code_run_on(images, gpu) == code


@pytest.fixture
def check(stand_in):
    """Checks whether the bundle serves these GPUs, under each value of TORCH_CUDA_ARCH_LIST."""
    program = f"""
        from kilnjit.torch import load_inline
        for listed in sys.argv[1:]:
            os.environ["TORCH_CUDA_ARCH_LIST"] = listed
            try:
                load_inline("bundled", "", {KERNEL!r}, is_python_module=False, no_implicit_headers=True)
                print("served")
            except kj.NotPrebuiltError:
                print("missed")
    """

    def check(gpus, outcomes):
        said = run(program, *outcomes, env={"LD_LIBRARY_PATH": stand_in.folder, "STAND_IN_DEVICES": gpus})
        assert dict(zip(outcomes, said.split(), strict=True)) == outcomes

    return check


@pytest.mark.slow
def test_an_extension_serves_if_it_has_the_listed_code_for_each_visible_gpu(deploy, check, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0+PTX;9.0")
    deploy(lambda: load("", KERNEL))
    check("90", {"7.5;9.0+PTX": "served", "7.5;8.0+PTX": "missed", "8.0;sm_90": "missed", "7.5;8.0": "missed"})
    check("90,86", {"7.5;8.0;9.0": "served", "8.0;8.6;9.0": "missed"})
    check("120", {"7.5;8.0+PTX": "served", "8.0;9.0+PTX": "missed"})
    check("", {"8.0+PTX;9.0": "served", "7.5;9.0": "missed"})


@pytest.mark.slow
def test_code_for_one_gpu_does_not_serve_a_later_gpu_of_its_family(deploy, check, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "10.0a")
    deploy(lambda: load("", KERNEL))
    check("100", {"10.0": "served"})
    check("103", {"10.0": "missed"})
    check("100,103", {"10.0": "missed"})
    check("", {"10.0": "served"})


@pytest.mark.slow
def test_older_ptx_does_not_stand_in_for_the_listed_machine_code(deploy, check, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0+PTX;10.0a")
    deploy(lambda: load("", KERNEL))
    check("90,100", {"9.0+PTX;10.0": "served"})
    check("103", {"9.0+PTX;10.0": "missed"})


def test_a_stable_extension_serves_a_later_torch_with_another_standard(deploy, pretend):
    pretend("2.11.0+cpu")
    deploy(lambda: load(STABLE))
    pretend("2.13.0+cpu")
    assert os.path.exists(load(STABLE))
    with pytest.raises(kj.NotPrebuiltError, match="now -DEDITED"):
        load(STABLE, extra_cflags=["-DEDITED"])


@pytest.mark.parametrize(
    ("source", "built_with", "why"),
    [
        (STABLE + UNSTABLE, "2.11.0", r"uses at::get_num_threads\(\), which is not in torch's stable interface"),
        (STABLE + PRIVATE_C, "2.11.0", "uses THPVariableClass, which is not in torch's stable interface"),
        ("int x;", "2.11.0", "does not use torch's stable interface"),
        (STABLE, "2.14.0", "only for torch 2.14.0, and torch 2.13.0 is not a later version"),
        (STABLE, "2.11.0.dev20260101", "only the releases from 2.9 on"),
        (STABLE, "2.8.0", "only the releases from 2.9 on"),
    ],
    ids=["C++", "private C", "nothing of torch", "earlier torch", "nightly", "too old"],
)
def test_a_miss_under_another_torch_says_why(source, built_with, why, deploy, pretend):
    pretend(built_with)
    deploy(lambda: load(source))
    pretend("2.13.0")
    with pytest.raises(kj.NotPrebuiltError, match=why):
        load(source)


def test_a_stable_extension_does_not_serve_another_python(deploy, pretend, monkeypatch):
    pretend("2.11.0")
    deploy(lambda: load(STABLE))
    pretend("2.13.0")
    monkeypatch.setattr("sys.abiflags", "d")
    with pytest.raises(kj.NotPrebuiltError, match=r"but this is torch 2.13.0 .* on cpython-\d+d"):
        load(STABLE)


@pytest.mark.slow
def test_a_stable_cuda_extension_needs_the_same_major_version_of_cuda(deploy, pretend, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    pretend("2.11.0+cu126")
    deploy(lambda: load(STABLE, KERNEL))
    pretend("2.13.0+cu128")
    assert os.path.exists(load(STABLE, KERNEL))
    pretend("2.13.0+cu130")
    with pytest.raises(kj.NotPrebuiltError, match="another major version"):
        load(STABLE, KERNEL)
