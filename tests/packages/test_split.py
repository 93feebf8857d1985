"""With all kernels wanted, a large source is compiled in parts. The object needs no kilnjit."""

import pytest

from kilnjit._build import job_limit
from tests.packages.programs import SM_90, hiding

pytestmark = pytest.mark.slow


def test_the_parts_hold_the_ordinary_builds_code_and_need_no_kilnjit(build, runtime, tmp_path):
    if job_limit.usable_cores() < 2:
        pytest.skip("needs two cores")
    run = runtime.run(build("many.cu", kernels="all"), "all", env=hiding(tmp_path, "kilnjit"))
    assert run.errors == ""
    if runtime.stand_in:
        ordinary = runtime.run(build("many.cu", kernels=None), "all")
        assert [use.code for use in run.launches] == [use.code for use in ordinary.launches]
        assert len(run.launches) == 50
        assert len({use.module for use in run.launches}) == 2


def test_kernels_that_share_a_variable_are_not_split(build, runtime, tmp_path):
    library = build("many.cu", flags=(*SM_90, "-DSHARES_VARIABLE"), kernels="all")
    run = runtime.run(library, "all", env=hiding(tmp_path, "kilnjit"))
    assert not runtime.stand_in or len({use.module for use in run.launches}) == 1
