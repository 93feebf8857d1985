"""Limits and eviction."""

import pytest

import kilnjit as kj
from tests.helpers import files_under


def function(number):
    return kj.inline(f"int f() {{ return {number}; }}").f


@pytest.mark.parametrize("limit", ["size", "files"])
def test_limits_hold_the_least_recently_used_go_and_programs_run_on(cache, monkeypatch, limit):
    first = function(0)
    entry_size = sum(path.stat().st_size for path in first.compile().path.parent.iterdir())
    max_size, max_files = (entry_size * 6, 10**6) if limit == "size" else (10**9, 18)
    monkeypatch.setenv("KILNJIT_CACHE_SIZE", str(max_size))
    monkeypatch.setenv("KILNJIT_CACHE_FILES", str(max_files))
    running = []
    for number in range(1, 15):
        running.append(function(number))
        assert running[-1]() == number and function(0).compile().cached
        files = files_under(cache)
        assert sum(path.stat().st_size for path in files) <= max_size and len(files) <= max_files
    assert [call() for call in running] == list(range(1, 15))
    assert function(14).compile().cached and not function(1).compile().cached
    assert running[1].compile().path.exists()


def test_an_entry_larger_than_the_limit_is_still_served(cache, monkeypatch):
    monkeypatch.setenv("KILNJIT_CACHE_SIZE", "1k")
    assert [function(number).compile().path.exists() for number in (1, 2)] == [True, True]
    assert len(files_under(cache / "entries")) == 2


def test_an_entry_has_at_most_four_files(cache):
    kernel = kj.inline("#include <cstdint>\ntemplate <int N> __global__ void k() {}", "cuda", arch=90).kernel()
    kernel[0].compile()
    before = len(files_under(cache))
    for number in range(1, 6):
        kernel[number].compile()
    assert len(files_under(cache)) - before == 4 * 5


@pytest.mark.parametrize("size", ["ten", "-1G", "1X"])
def test_a_bad_limit_is_refused_before_the_build(spy, monkeypatch, size):
    monkeypatch.setenv("KILNJIT_CACHE_SIZE", size)
    with pytest.raises(kj.ArgumentError, match="KILNJIT_CACHE_SIZE must be a size"):
        function(1)()
    assert spy.compiles() == 0
