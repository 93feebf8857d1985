"""kilnjit's build of each extension has the same kernels, host code and behaviour as torch's own build.

torch takes about a minute for each. To reuse the benchmark's builds, give both the same EXTENSION_BUILDS_DIR.
"""

import pytest

from tests.torch.extensions import differential, runner
from tests.torch.extensions.cases import CASES
from tests.torch.extensions.real import REAL

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def temporary(tmp_path_factory):
    return tmp_path_factory.mktemp("extensions")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_extension_is_the_same_program_as_torchs_build(case, temporary):
    folder = runner.builds_folder("sources", temporary)
    theirs = runner.build(case, "torch", folder, observe=True)
    ours = runner.build(case, "kilnjit", folder, observe=True)
    differential.assert_same_program(case, theirs, ours)


@pytest.mark.parametrize(
    "case", [case for case in CASES if runner.asks_for_optimisation(case)], ids=lambda case: case.name
)
def test_an_optimised_extension_has_the_same_host_code_without_optimisation(case, temporary):
    folder = runner.builds_folder("unoptimised", temporary)
    theirs = runner.build(case, "torch", folder, optimise=False)
    ours = runner.build(case, "kilnjit", folder, optimise=False)
    assert not theirs.optimised
    differential.assert_same_program(case, theirs, ours)


@pytest.mark.workload
@pytest.mark.parametrize("case", REAL, ids=lambda case: case.name)
def test_a_real_extension_is_the_same_program_as_torchs_build(case, temporary):
    folder = runner.builds_folder("real", temporary)
    theirs = runner.build(case, "torch", folder, observe=True)
    ours = runner.build(case, "kilnjit", folder, observe=True)
    if theirs.error:
        assert ours.error, f"kilnjit built what torch refuses:\n{theirs.error}"
        causes = [line for line in theirs.error.splitlines() if "error" in line.split() or "error:" in line.split()]
        pytest.skip(f"this torch cannot build it: {(causes or [theirs.error])[0][:300]}")
    differential.assert_same_program(case, theirs, ours)
