"""`kilnjit install` and kilnjit's BuildExtension build unmodified packages, which outlive their sources and the cache."""

import json
import shutil
import sys

import pytest

from tests import workloads
from tests.packages.programs import FORBID, SOURCES, Library, execute, hiding, importing_from, kilnjit, toolkit

pytestmark = pytest.mark.slow

USE_EXTENSION = """
import sys
sys.path.insert(0, sys.argv[1])
import torch, with_setuptools
try:
    print(with_setuptools.doubled(torch.tensor([21])).item())
except RuntimeError as error:
    print(error)
"""
ONE = "fill of small.cu for sm_90"


def copy_package(name, folder):
    source = shutil.copytree(SOURCES / name, folder / "source")
    for file in ("harness.h", "small.cu", "targets.cu", "calls.cpp"):
        shutil.copy(SOURCES / file, source)
    return source


def setuptools_variables():
    return {"CUDA_HOME": toolkit().home, "CUDART_FLAGS": json.dumps(toolkit().link_flags)}


def install(name, folder, *options, env):
    """Install a package in `folder`/site-packages, and return the messages. The sources are deleted afterwards."""
    source = copy_package(name, folder)
    env = {**env, "PIP_CACHE_DIR": folder / "pip"}
    installed = kilnjit(
        "install", "--no-index", "--no-deps", "--target", folder / "site-packages", *options, source, env=env
    )
    shutil.rmtree(source)
    return installed.stderr


@pytest.mark.parametrize("without_ninja", [None, "1"], ids=["with-ninja", "without-ninja"])
def test_a_setuptools_package_works_without_its_sources_and_the_cache(runtime, tmp_path, without_ninja):
    env = {**setuptools_variables(), "WITHOUT_NINJA": without_ninja}
    messages = install("with_setuptools", tmp_path, "--no-build-isolation", env=env)
    assert "kilnjit: the kernels of 1 source will be compiled when they are first used" in messages

    site = tmp_path / "site-packages"
    run = runtime.python(USE_EXTENSION, site, env={"KILNJIT_CACHE_DIR": tmp_path / "empty"})
    assert (run.out, run.compiled) == ("42", [ONE])
    assert not runtime.stand_in or len(run.launches) == 1

    run = runtime.python(USE_EXTENSION, site, env=hiding(tmp_path, "kilnjit"))
    assert "with_setuptools" in run.out
    assert "Install kilnjit, or build the package again without it." in run.out


def test_a_later_pip_install_does_not_reuse_the_on_demand_build(tmp_path):
    source = copy_package("with_setuptools", tmp_path)
    env = {**setuptools_variables(), "WITHOUT_NINJA": "1", "PIP_CACHE_DIR": tmp_path / "pip"}
    arguments = ["install", "--no-index", "--no-deps", "--no-build-isolation", source, "--target"]
    kilnjit(*arguments, tmp_path / "deferred", env=env)
    execute(sys.executable, "-m", "pip", *arguments, tmp_path / "ordinary", env=env)
    deferred, ordinary = (next(tmp_path.glob(f"{name}/*.so")).read_bytes() for name in ("deferred", "ordinary"))
    assert b".kilnjit_text" in deferred
    assert b".kilnjit_text" not in ordinary


@pytest.fixture(scope="module")
def cmake_site(logged, tmp_path_factory):
    """It is built in isolation, and links the stand-in in place of the static runtime."""
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    folder = tmp_path_factory.mktemp("cmake")
    options = [
        f"--find-links={workloads.build_wheels()}",
        f"--config-settings=cmake.define.CMAKE_SHARED_LINKER_FLAGS=-L{logged.stand_in.parent}",
    ]
    messages = install("with_cmake", folder, *options, env={"CUDACXX": toolkit().nvcc})
    assert messages.count("kilnjit: ") == 1, messages
    assert "kilnjit: the kernels of 2 sources will be compiled when they are first used" in messages
    return folder / "site-packages"


@pytest.fixture
def cmake_library(cmake_site):
    return Library(cmake_site / "with_cmake/libcases.so", [], "")


def test_a_cmake_package_works_without_its_sources_and_the_cache(cmake_library, logged, cache):
    assert "libcudart" not in execute("readelf", "-d", cmake_library.path).stdout
    run = logged.run(cmake_library, "one", "cudaFuncSetAttribute", env={"LD_PRELOAD": None})
    assert run.compiled == [ONE, "put of targets.cu for sm_90"]
    assert len(run.launches) == 2


def test_prebuild_compiles_all_of_a_packages_kernels(cmake_site, cmake_library, logged, cache):
    command = ["prebuild", "--package", "with-cmake", "--arch", "90", "--json"]
    assert json.loads(kilnjit(*command, env=importing_from(cmake_site)).stdout)["built"] == 2
    cases = ["one", "two", "cudaLaunchKernel", "cudaMemcpyToSymbol"]
    assert logged.run(cmake_library, *cases, env={**FORBID, "LD_PRELOAD": None}).errors == ""


def test_kilnjits_build_extension_holds_every_kernel_and_needs_no_kilnjit(runtime, tmp_path):
    source = copy_package("with_setuptools", tmp_path)
    env = {**setuptools_variables(), "WITH_KILNJITS_CLASS": "1", "KILNJIT_LOG": "info"}
    built = execute(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, env=env)
    assert "kilnjit: built small.cu" in built.stdout + built.stderr
    run = runtime.python(USE_EXTENSION, source, env=hiding(tmp_path, "kilnjit"))
    assert (run.out, run.compiled) == ("42", [])
    assert all(len(use.kernels) == 2 for use in run.uses)


def test_kilnjit_run_takes_over_a_setup_script_and_caches_its_objects(logged, tmp_path):
    source = copy_package("with_setuptools", tmp_path)

    def build():
        env = {**setuptools_variables(), "KILNJIT_LOG": "info"}
        built = kilnjit("run", "setup.py", "build_ext", "--inplace", cwd=source, env=env)
        shutil.rmtree(source / "build")
        return built.stdout + built.stderr

    assert "kilnjit: built small.cu" in build()
    assert "kilnjit: built " not in build()
    assert logged.python(USE_EXTENSION, source, env=hiding(tmp_path, "kilnjit")).out == "42"


def test_a_failed_install_gives_pips_status_and_message(tmp_path):
    failed = kilnjit("install", "--no-index", "--target", tmp_path / "site", tmp_path / "absent", status=1)
    assert "absent" in failed.stderr
    assert "kilnjit: " not in failed.stderr
