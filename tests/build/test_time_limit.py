"""KILNJIT_TIMEOUT is the default of `timeout=`."""

import pytest

import kilnjit as kj
from kilnjit.torch import load_inline
from tests.helpers import Spy

SOURCE = "int one() { return 1; }"


@pytest.fixture
def hanging_compiler(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("CXX", str(Spy(tmp_path, before="sleep 600").path))


@pytest.mark.parametrize(
    "build",
    [lambda: kj.inline(SOURCE).one(), lambda: load_inline("hangs", SOURCE, no_implicit_headers=True)],
    ids=["inline", "load_inline"],
)
def test_the_variable_stops_a_compiler(hanging_compiler, monkeypatch, build):
    monkeypatch.setenv("KILNJIT_TIMEOUT", "0.75")
    with pytest.raises(kj.CompileError, match=r"timed out after 0\.75 s.*KILNJIT_TIMEOUT"):
        build()


def test_the_option_overrides_the_variable(cache, monkeypatch):
    monkeypatch.setenv("KILNJIT_TIMEOUT", "1e-9")
    assert kj.inline(SOURCE, timeout=600).one() == 1


@pytest.mark.parametrize("value", ["0", "-5", "nan", "10s"])
def test_a_bad_value_is_refused(monkeypatch, value):
    monkeypatch.setenv("KILNJIT_TIMEOUT", value)
    with pytest.raises(
        kj.ArgumentError, match=f"KILNJIT_TIMEOUT must be a positive number of seconds, but is '{value}'"
    ):
        kj.inline(SOURCE).one()
