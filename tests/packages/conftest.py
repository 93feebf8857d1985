import functools
import os

import pytest

from tests.packages import programs


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Gives `programs.build_library` without its folder. Each library is built once."""
    shared_cache = os.environ["KILNJIT_CACHE_DIR"]

    @functools.cache
    def build(*names, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KILNJIT_CACHE_DIR", shared_cache)
            return programs.build_library(tmp_path_factory.mktemp("library"), *names, **options)

    return build


@pytest.fixture(scope="session")
def logged(tmp_path_factory):
    """The stand-in runtime, for a test that needs its log or its choice of devices."""
    folder = tmp_path_factory.mktemp("runtime")
    return programs.Runtime(folder, programs.build_stand_in(folder))


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    return programs.Runtime(tmp_path_factory.mktemp("runtime"), None)


@pytest.fixture(scope="session", params=["logged", pytest.param("real", marks=pytest.mark.gpu)])
def runtime(request):
    """The stand-in runtime, and then the real one on a GPU. Most of the programs need Hopper or later."""
    return request.getfixturevalue(request.param)
