"""Bundles that precompile writes, the GPUs that a bundle serves, and builds in the background."""

import json

import pytest

import kilnjit as kj
from kilnjit._toolchains.cuda import targets
from tests.helpers import Spy, cli, run, write
from tests.toolchains.cuda.test_linking import TWO_FILES

KERNEL = "template <int N> __global__ void k() {}"


@pytest.mark.parametrize(
    ("target", "gpus"),
    [
        ("80", [80, 86, 89]),
        ("86", [86, 89]),
        ("87", [87]),
        ("90a", [90]),
        ("100", [100, 103]),
        ("100a", [100]),
        ("100f", [100, 103]),
        ("100f+PTX", [100, 103]),
        ("90a+PTX", [90]),
        ("89+PTX", [89, 90, 100, 101, 103, 120]),
    ],
)
def test_the_gpus_that_a_target_runs_on(target, gpus):
    assert [gpu for gpu in (75, 80, 86, 87, 89, 90, 100, 101, 103, 120) if targets.runs_on(target, gpu)] == gpus


@pytest.fixture
def bundle(tmp_path, cache):
    lib = kj.inline(KERNEL, "cuda")
    variants = [lib.kernel("k")[1].with_options(arch=arch) for arch in ("80", "86")]
    kj.precompile([*variants, lib.kernel("k")[2].with_options(arch="86+PTX")], bundle=tmp_path / "k.kjb")
    return tmp_path / "k.kjb"


def test_a_gpu_gets_the_newest_code_that_it_can_run_unless_a_target_is_named(bundle, tmp_path, stand_in):
    program = f"""
        from kilnjit._system import elf
        for n in (1, 2):
            try:
                image = kj.inline({KERNEL!r}, "cuda").kernel("k")[n].compile().path.read_bytes()
                print(elf.read_elf(image, image.find(elf.MAGIC)).cuda_capability)
            except kj.NotPrebuiltError:
                print("none")
    """

    def served(gpu, **variables):
        deployed = {"KILNJIT_BUNDLE": bundle, "KILNJIT_COMPILE": "forbid", "KILNJIT_CACHE_DIR": tmp_path / "empty"}
        return run(program, env={**deployed, "LD_LIBRARY_PATH": stand_in.folder, "STAND_IN_DEVICES": gpu, **variables})

    assert [served(gpu).split() for gpu in ("80", "89", "90")] == [["80", "none"], ["86", "86"], ["none", "86"]]
    assert served("89", KILNJIT_ARCH="89").split() == ["none", "none"]


def test_inspect_says_what_a_gpu_cannot_run(bundle):
    assert "It serves sm_86, sm_89. It lacks code for sm_75, sm_80, sm_90," in cli("inspect", bundle)
    assert cli("inspect", bundle, "--arch", "89").strip() == "It serves sm_89."
    assert "sm_80 cannot run k<2> of inline.cu" in cli("inspect", bundle, "--arch", "80", status=1)
    assert json.loads(cli("inspect", bundle, "--json"))["missing"]["sm_100"] == ["k<1> of inline.cu"]


def test_a_bundle_has_the_layouts_constants_and_device_links_in_use(project, tmp_path, cache, stand_in):
    host = (
        "struct S { int a; }; constexpr int kN = 4; int f(S s) { return s.a; } template <int N> int g() { return N; }"
    )
    write(project, {**TWO_FILES, "host.cpp": host})
    program = """
        lib, kernels = kj.load("host.cpp"), kj.load(["a.cu", "b.cu"])
        print(lib.f({"a": 3}), kj.constant(lib, "kN"), lib.g[5](), kernels.kernel("first").compile().signature.name)
        if sys.argv[1:]:
            kj.precompile([lib.f, lib.g[5], kernels.kernel("first")], bundle=sys.argv[1])
    """
    variables = {"KILNJIT_ARCH": "90"}
    assert run(program, tmp_path / "k.kjb", cwd=project, env=variables) == "3 4 5 first"
    variables |= {
        "KILNJIT_BUNDLE": tmp_path / "k.kjb",
        "KILNJIT_COMPILE": "forbid",
        "KILNJIT_CACHE_DIR": tmp_path / "e",
    }
    assert run(program, cwd=project, env=variables) == "3 4 5 first"


def test_calls_go_on_while_a_build_runs_in_the_background(tmp_path, cache, monkeypatch):
    ready = kj.inline("int one() { return 1; }").one
    ready()
    gate = tmp_path / "gate"
    monkeypatch.setenv("CXX", str(Spy(tmp_path / "spy", before=f"until [ -e {gate} ]; do sleep 0.01; done").path))
    lib = kj.inline("template <int N> int f() { static_assert(N > 0); return N; }")
    future = kj.precompile([lib.f[1], lib.f[2]], wait=False, bundle=tmp_path / "k.kjb")
    assert ready() == 1
    assert not future.done()
    gate.touch()
    assert lib.f[2]() == 2
    assert len(future.result(timeout=120)) == 2
    assert (tmp_path / "k.kjb").exists()
    assert isinstance(kj.precompile([lib.f[0]], wait=False).exception(timeout=120), kj.CompileError)


def test_a_program_ends_without_waiting_for_its_background_build(tmp_path, cache):
    spy = Spy(tmp_path / "spy", before="sleep 1000")
    program = 'print(kj.precompile([kj.inline("int f() { return 1; }").f], wait=False).done())'
    assert run(program, env={"CXX": spy.path}) == "False"


@pytest.mark.parametrize("keywords", [{"jobs": 0}, {"bundle": "."}])
def test_a_mistake_is_raised_at_once(keywords):
    with pytest.raises(kj.ArgumentError):
        kj.precompile([kj.inline("void f() {}").f], wait=False, **keywords)
