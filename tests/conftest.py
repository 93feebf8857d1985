import os
import shutil
import subprocess
import sys

import pytest

from tests import workloads
from tests.fakes import cuda, npu
from tests.helpers import Spy

_HAS_GPU = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0))"


def pytest_addoption(parser):
    parser.addoption("--stand-in", action="store_true", help="use the stand-in driver even though there is a GPU")


def pytest_configure(config):
    # One process can have only one libcuda.
    found = subprocess.run([sys.executable, "-c", _HAS_GPU], capture_output=True).returncode == 0
    config.real_gpu = found and not config.getoption("--stand-in")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not config.real_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if "stand_in" in item.fixturenames and config.real_gpu:
            item.add_marker(pytest.mark.skip(reason="needs the stand-in driver: run with --stand-in"))


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    """Tests share one cache, unless they ask for `cache`, and see none of the user's settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("KILNJIT_", "NVCC_")) or name in ("TORCH_CUDA_ARCH_LIST", "MAX_JOBS", "CXX", "CC"):
                patch.delenv(name)
        patch.setenv("KILNJIT_CACHE_DIR", str(tmp_path_factory.mktemp("shared-cache")))
        patch.setenv("STAND_IN_DEVICES", cuda.DEVICES)
        if "libasan" in os.environ.get("LD_PRELOAD", ""):  # Only this process is sanitized: nvcc crashes under it.
            patch.delenv("LD_PRELOAD")
            patch.delenv("PYTHONPATH")
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, whose folder does not exist yet."""
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def spy(tmp_path, cache, monkeypatch):
    """Counts compiles from outside, with a wrapper script in CXX."""
    spy = Spy(tmp_path / "spy")
    monkeypatch.setenv("CXX", str(spy.path))
    return spy


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return cuda.Driver(cuda.build(tmp_path_factory.mktemp("driver")))


@pytest.fixture(scope="session", autouse=True)
def _one_driver(request, _environment):
    """The stand-in is loaded before any test can find that there is no driver."""
    if not request.config.real_gpu:
        request.getfixturevalue("stand_in")


@pytest.fixture
def driver(stand_in):
    stand_in.events()
    return stand_in


@pytest.fixture(scope="session")
def in_mounts():
    """Gives the command prefix that runs a process after some mount commands, in a namespace of its own."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare, "mount -t tmpfs none /mnt"], capture_output=True).returncode
    ):
        pytest.skip("needs mount namespaces")
    return lambda mounts: [*unshare, f'{mounts}; exec "$@"', "sh"]


@pytest.fixture
def curand(monkeypatch):
    """CUTLASS's utility headers include cuRAND's, which a toolkit may lack."""
    monkeypatch.setenv("CPLUS_INCLUDE_PATH", str(workloads.folder("curand")))


@pytest.fixture
def call_log(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "calls.log"))
    return npu.Log(tmp_path / "calls.log")


@pytest.fixture
def toolkit(tmp_path, monkeypatch, call_log):
    """A stand-in CANN toolkit, with bisheng and empty PTO headers."""
    npu.install_bisheng(tmp_path / "cann")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    return tmp_path / "cann"


@pytest.fixture
def torch_npu(monkeypatch):
    monkeypatch.setattr(npu.torch, "npu", npu.TorchNpu(), raising=False)
    return npu.torch.npu


@pytest.fixture
def acl(toolkit):
    """A process can start only one ACL, so tests that use this run in new ones."""
    npu.build_library(toolkit, "libascendcl", "-isystem", workloads.folder("acl").parent)


@pytest.fixture
def pto(monkeypatch):
    monkeypatch.setenv("PTO_LIB_PATH", str(workloads.folder("pto")))
