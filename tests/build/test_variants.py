"""The precompiled header, and kj.precompile."""

import cProfile
import pstats

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import CUDA_COMPILERS, Spy, write

HOST = 'template <int N> int f(int x) { static_assert(N != 13, "unlucky"); return N * x; }\nint plain() { return 1; }'
DEVICE = '#include <cstdint>\ntemplate <int N> __global__ void k(int (*x)[N]) { static_assert(N != 13, "unlucky"); **x = N; }'


def test_a_precompiled_header_is_reused_until_a_header_changes(project, cache, caplog):
    write(
        project,
        {
            "a.cu": "#include <k.h>\ntemplate <int N> __global__ void k(Element* x) {}",
            "second/k.h": "using Element = int;",
        },
    )
    caplog.set_level("DEBUG", "kilnjit")

    def build(number):
        caplog.clear()
        lib = kj.load(project / "a.cu", arch=90, include_dirs=[project / "first", project / "second"], compiler="nvrtc")
        return lib.kernel()[number].compile().signature.parameters[0].type, (
            "reused a precompiled" in caplog.text and "made a precompiled" not in caplog.text
        )

    assert [build(1), build(2)] == [("int*", False), ("int*", True)]
    for header, element in (("second/k.h", "char"), ("first/k.h", "long")):
        write(project, {header: f"using Element = {element};"})
        assert [build(3), build(2)] == [(f"{element}*", False), (f"{element}*", True)]


def test_variants_share_compiles_and_each_hits_alone(spy):
    lib = kj.inline(HOST)
    wanted = [lib.f[number] for number in range(12)] + [lib.plain, lib["f<0>"]]
    built = kj.precompile(wanted, jobs=2)
    assert [item.signature.name for item in built] == [*(f"f<{number}>" for number in range(12)), "plain", "f<0>"]
    assert not any(item.cached for item in built[:13]) and spy.compiles() == 3
    assert [kj.inline(HOST).f[number](x=2) for number in range(12)] == list(range(0, 24, 2))
    assert all(item.cached for item in kj.precompile(kj.inline(HOST).f[number] for number in range(12)))
    assert spy.compiles() == 0 and kj.precompile([]) == []


def test_the_work_to_load_a_variant_does_not_grow_with_those_already_loaded(driver):
    source = "template <int N> __global__ void k() {}"
    count = 60
    built = kj.inline(source, "cuda").kernel("k")
    kj.precompile(built[number] for number in range(count))

    kernel = kj.inline(source, "cuda").kernel("k")
    python_calls = []
    for number in range(count):
        with cProfile.Profile() as profile:
            kernel[number](grid=1, block=1)
        python_calls.append(pstats.Stats(profile).total_calls)
    assert len(driver.events("launch")) == count
    growth = min(python_calls[-10:]) - min(python_calls[:10])
    assert growth < 40  # Even one call for each earlier variant would add 50.


@pytest.mark.parametrize("compiler", ["auto", *CUDA_COMPILERS])
def test_a_broken_variant_is_reported_and_the_rest_are_kept(cache, compiler):
    def kernel():
        return kj.inline(DEVICE, "cuda", arch=90, compiler=compiler).kernel("k")

    template = kernel()
    variants = [template[number] for number in range(10, 15)]
    wanted = [kernel()[13], *variants]
    with pytest.raises(kj.CompileError, match=r"(?s)2 of 6 builds failed.*k<13>.*unlucky") as caught:
        kj.precompile(wanted, jobs=1)
    assert [item for item, _ in caught.value.failures] == [wanted[0], variants[3]]
    assert all("unlucky" in error.log for _, error in caught.value.failures)
    for number in (10, 11, 12, 14):
        built = kernel()[number].compile()
        assert (
            (built.cached, built.signature.name) == (True, f"k<{number}>")
            and f"_Z1kILi{number}E" in built.sass
            and built.sass.count("Function") == 1
        )


def test_batched_kernels_launch_as_themselves_with_variables_of_their_own(cache, driver):
    kernel = kj.inline(
        "template <class T> __device__ T last;\ntemplate <class T> __global__ void k(T x) { last<T> = x; }", "cuda"
    ).kernel()
    kj.precompile([kernel[np.int8], kernel[np.float64]], jobs=1)
    kernel[np.float64](0, grid=1, block=1)
    kernel[np.int8](0, grid=1, block=1)
    assert [len(event["arguments"][0]) for event in driver.events("launch")] == [8, 1]


@pytest.mark.parametrize(("max_jobs", "jobs", "most"), [("1", 4, 1), ("3", None, 3), ("", 2, 2)])
def test_no_more_compilers_run_than_allowed(tmp_path, cache, monkeypatch, max_jobs, jobs, most):
    (tmp_path / "running").mkdir()
    before = f"touch {tmp_path}/running/$$; sleep 0.4; ls {tmp_path}/running | wc -l >> {tmp_path}/counts"
    spy = Spy(tmp_path / "spy", before=before, after=f"rm {tmp_path}/running/$$")
    monkeypatch.setenv("MAX_JOBS", max_jobs)
    kj.precompile(
        [kj.inline(f"void f{number}() {{}}", compiler=spy.path)[f"f{number}"] for number in range(5)], jobs=jobs
    )
    assert max(map(int, (tmp_path / "counts").read_text().split())) == most


def test_precompile_refuses_what_it_cannot_build():
    for arguments, keywords in (([[kj.inline(HOST)]], {}), ([[]], {"jobs": 0})):
        with pytest.raises(kj.ArgumentError):
            kj.precompile(*arguments, **keywords)
