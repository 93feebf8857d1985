import pytest

from tests.sandbox.check import planted


@pytest.fixture(scope="module")
def lib():
    lib = planted.library("cpu")
    planted.precompile(lib, "cpu")
    return lib


@pytest.mark.parametrize("case", planted.CASES, ids=lambda case: case.name)
def test_a_planted_fault_is_named_and_its_twin_has_no_finding(lib, case, monkeypatch):
    if case.name == "spins_for_ever":
        monkeypatch.setenv("KILNJIT_CHECK_TIMEOUT", "1")
    print(planted.assert_named(lib, case, "cpu"))
