"""With KILNJIT_FULL_BUILD, no store serves what was built from pruned source."""

import pytest

import kilnjit as kj

PRUNABLE = "#include <vector>\n__global__ void k(int* out) { *out = 1; } constexpr int N = 4;"


def library(compiler="nvcc"):
    return kj.inline(PRUNABLE, "cuda", arch=90, compiler=compiler)


@pytest.mark.parametrize("compiler", ["nvcc", "auto"])
@pytest.mark.parametrize("use", [lambda lib: lib.kernel("k").compile(), lambda lib: kj.constant(lib, "N")])
def test_the_cache_keeps_the_two_routes_apart(cache, monkeypatch, compiler, use):
    use(library(compiler))
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    use(library(compiler))
    monkeypatch.setenv("KILNJIT_FULL_BUILD", "1")
    with pytest.raises(kj.NotPrebuiltError):
        use(library(compiler))


@pytest.mark.parametrize(("switch_of_builder", "serves"), [("0", False), ("1", True)])
def test_a_bundle_serves_only_a_full_build(tmp_path, monkeypatch, switch_of_builder, serves):
    bundle = tmp_path / "kernels.kjb"
    monkeypatch.setenv("KILNJIT_FULL_BUILD", switch_of_builder)
    kj.precompile([library().kernel("k")], bundle=bundle)
    monkeypatch.setenv("KILNJIT_BUNDLE", str(bundle))
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    monkeypatch.setenv("KILNJIT_FULL_BUILD", "1")
    if serves:
        library().kernel("k").compile()
    else:
        with pytest.raises(kj.NotPrebuiltError, match="only from pruned source"):
            library().kernel("k").compile()
