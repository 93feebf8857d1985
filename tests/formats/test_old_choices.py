"""The choices of both releases name no kinds of call. Their winner here is right only if 4 divides the size."""

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import ROOT, served

STORED = ROOT / "tests/formats"
SOURCE = """#include <unistd.h>
template <int N> void twice(const float* x, float* y, int n, float s) { usleep(N == 1 ? 20000 : 0); for (int i = 0; i < n / N * N; ++i) y[i] = s * x[i]; }"""
X = np.arange(64, dtype="float32") + 1
pytestmark = pytest.mark.filterwarnings("ignore:kilnjit.*keeps")


def declare():
    return kj.op(kj.inline(SOURCE).twice, "x[n] -> y[n]", tune={"N": [1, 4]})


def test_an_operators_winner_is_compared_before_it_is_trusted_and_is_not_timed_again(cache):
    kj.prebuild(STORED / "version-2/winner.jsonl")
    twice = declare()
    assert [served(twice, X[:n], 2.0) for n in (62, 64)] == ["twice<1>", "twice<4>"]
    assert twice.tunings[0].origin == "stored"


def test_without_measuring_the_reference_serves_in_its_place(cache, monkeypatch):
    kj.prebuild(STORED / "version-2/winner.jsonl")
    monkeypatch.setenv("KILNJIT_TUNE", "off")
    assert served(declare(), X, 2.0) == "twice<1>"


def test_a_bundle_that_has_only_the_winner_serves_it(cache, tmp_path, monkeypatch):
    kj.prebuild(STORED / "version-2/winner.jsonl", bundle=tmp_path / "winner.kjb")
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("KILNJIT_BUNDLE", str(tmp_path / "winner.kjb"))
    monkeypatch.setenv("KILNJIT_COMPILE", "forbid")
    assert served(declare(), X, 2.0) == "twice<4>"


def test_the_first_releases_choice_for_a_plain_call_is_compared_too(cache):
    kj.prebuild(STORED / "version-1/tuned.jsonl")
    y = np.zeros_like(X)
    best = kj.tune(kj.inline(SOURCE).twice, [{"template": 1}, {"template": 4}], X, y, 64, 2.0, repeat=1)
    assert best.cached
    assert [served(best, X, y, n, 2.0) for n in (64, 62)] == ["twice<4>", "twice<1>"]
