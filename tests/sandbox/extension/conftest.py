import pytest

from tests.sandbox.extension import sources


@pytest.fixture(scope="session")
def ext():
    return sources.host()
