import pytest

from tests.sandbox.extension import differential
from tests.torch.extensions.cases import BY_NAME


@pytest.mark.slow
@pytest.mark.parametrize("name", ["factories", "errors", "expressions", "library_cube"])
def test_a_right_extension_has_no_finding(name):
    verdicts, refusals = differential.assert_no_finding(BY_NAME[name])
    assert verdicts
    assert refusals == []
