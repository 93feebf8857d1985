"""Libraries share their kernels within a process, and can still be unloaded."""

import shutil

import pytest

from tests.packages.programs import SM_90

pytestmark = pytest.mark.slow

RELOAD = """
import _ctypes, ctypes, os, sys
path, rebuilt, case = sys.argv[1:]
library = ctypes.CDLL(path)
assert library["run_" + case]() == 0
_ctypes.dlclose(library._handle)
assert path not in open("/proc/self/maps").read()
os.replace(rebuilt, path)
assert ctypes.CDLL(path).run_two() == 0
"""
PASS_KERNEL = """
import ctypes, sys
owner, launcher = map(ctypes.CDLL, sys.argv[1:])
owner.address_of_fill.restype = ctypes.c_void_p
assert launcher.launch_given(ctypes.c_void_p(owner.address_of_fill())) == 0
"""


@pytest.mark.parametrize(("source", "case", "kernels"), [("small.cu", "one", "on-demand"), ("many.cu", "all", "all")])
def test_a_library_that_is_closed_and_replaced_runs_the_new_code(build, runtime, tmp_path, source, case, kernels):
    path = shutil.copy(build(source, kernels=kernels).path, tmp_path / "library.so")
    rebuilt = shutil.copy(build("small.cu", flags=(*SM_90, "-DOFFSET=40")).path, tmp_path / "rebuilt.so")
    run = runtime.python(RELOAD, path, rebuilt, case)
    assert not runtime.stand_in or run.launches[-1].symbol == "_Z4fillILi42EEvPi"


def test_a_privately_loaded_library_launches_anothers_kernel(build, runtime, cache):
    run = runtime.python(PASS_KERNEL, build("small.cu").path, build("given.cpp").path)
    assert run.compiled == ["fill of small.cu for sm_90"]
    assert not runtime.stand_in or len(run.launches) == 1
