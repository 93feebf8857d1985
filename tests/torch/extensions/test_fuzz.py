"""Random probes are the same program by the short route and in full. `make fuzz` tries many more."""

import pytest

from tests.helpers import write
from tests.torch.extensions import fuzz, probes, vocabulary

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _target(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")


@pytest.mark.parametrize(("header_set", "count"), [("c10", 8), ("torch", 6), ("cuda", 5)])
def test_random_probes_are_alike_by_both_routes(header_set, count, tmp_path):
    verdicts = fuzz.judge(header_set, range(count), tmp_path)
    report = "\n".join(str(verdict) for verdict in verdicts if verdict.kind != fuzz.ALIKE)
    assert not any(verdict.kind in fuzz.FAULTS for verdict in verdicts), report
    assert sum(verdict.kind == fuzz.ALIKE for verdict in verdicts) > count / 2, report


HEADER = """
namespace library {
struct Number {
  float value;
  @operator float() const { return value; }
};
#ifndef DROP
@inline float twice(Number number) { return number.value + number.value + 1; }
#endif
}
@inline float twice(float value) { return 2 * value; }
"""


@pytest.mark.parametrize("libraries", [{"own"}, {"own", "cuda"}], ids=["host", "device"])
def test_a_probe_differs_when_the_short_route_lacks_an_overload(libraries, tmp_path, monkeypatch):
    header = write(tmp_path, {"library.h": HEADER.replace("@", "__host__ __device__ " if "cuda" in libraries else "")})
    topic = vocabulary.Topic("numbers", "own", ["library::Number"], ["float"], ["twice(a)"], on_device=True)
    monkeypatch.setattr(vocabulary, "TOPICS", [topic])
    monkeypatch.setattr(vocabulary, "OPERATORS", ["-a", "a + b", "a < b"])
    monkeypatch.setitem(vocabulary.HEADER_SETS, "own", vocabulary.HeaderSet([str(header)], libraries))
    seed = next(
        seed for seed in range(100) if _has_plain_number(probes.draw(vocabulary.HEADER_SETS["own"], seed), libraries)
    )
    assert [verdict.kind for verdict in fuzz.judge("own", [seed], tmp_path)] == [fuzz.ALIKE]

    build = fuzz.Batch.build

    def build_without_overload(batch, name, source, full_build=False):
        return build(batch, name, source if full_build else f"#define DROP\n{source}", full_build)

    monkeypatch.setattr(fuzz.Batch, "build", build_without_overload)
    assert [verdict.kind for verdict in fuzz.judge("own", [seed], tmp_path)] == [fuzz.DIFFERENT]


@pytest.mark.parametrize(("full_build_fails", "kind"), [(False, fuzz.REFUSED), (True, fuzz.ILL_FORMED)])
def test_a_probe_counts_as_refused_only_if_it_builds_alone_in_full(full_build_fails, kind, tmp_path, monkeypatch):
    build = fuzz.Batch.build

    def build_with_error(batch, name, source, full_build=False):
        is_alone = not name.startswith("batch")
        if is_alone and (full_build_fails or not full_build):
            source = "#error planted\n"
        return build(batch, name, source, full_build)

    monkeypatch.setattr(fuzz.Batch, "build", build_with_error)
    assert [verdict.kind for verdict in fuzz.judge("std", [0], tmp_path)] == [kind]


def _has_plain_number(probe, libraries):
    return "using Type0 = library::Number;" in probe.types and ("__device__" in probe.types) == ("cuda" in libraries)
