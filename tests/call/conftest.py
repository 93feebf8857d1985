import pytest

import kilnjit as kj
from tests.call.echo import SOURCE


@pytest.fixture(scope="session")
def lib():
    return kj.inline(SOURCE, name="table")
