import pytest

from tests.sandbox.check.planted import CASES
from tests.sandbox.extension import planted


@pytest.fixture(scope="module")
def module():
    return planted.extension("cpu")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_planted_fault_is_named_and_its_twin_has_no_finding(module, case):
    print(planted.assert_named(module, case, "cpu"))
