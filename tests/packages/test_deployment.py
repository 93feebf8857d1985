"""On-demand kernels reach a machine that has no compiler through bundles and the remote cache."""

import json
import shutil

import pytest

from tests.helpers import write
from tests.packages.programs import FORBID, ON_DEMAND, SOURCES, TWO_TARGETS, hiding, importing_from, kilnjit, toolkit


@pytest.fixture
def production(tmp_path):
    """The variables of a machine with an empty cache and no toolkit."""
    return {**hiding(tmp_path, "toolkit"), **FORBID, "KILNJIT_CACHE_DIR": tmp_path / "production"}


@pytest.fixture
def library(build):
    return build("small.cu", flags=TWO_TARGETS)


@pytest.fixture
def record(library, logged, tmp_path):
    logged.run(library, "one", "one", env={"KILNJIT_RECORD": tmp_path / "run.jsonl"})
    return tmp_path / "run.jsonl"


def test_a_missing_kilnjit_is_named(library, logged, tmp_path):
    run = logged.run(library, "one", env=hiding(tmp_path, "kilnjit"), may_fail=True)
    assert f"the kernels of {library.path} are compiled at their first use, by kilnjit" in run.errors
    assert (run.failed, run.uses) == (["one"], [])


def test_a_missing_toolkit_is_named(library, logged, cache, tmp_path):
    run = logged.run(library, "one", env=hiding(tmp_path, "toolkit"), may_fail=True)
    assert f"built with CUDA {toolkit().release}, so it needs that release's nvcc, but no nvcc was found" in run.errors
    assert (run.failed, run.uses) == (["one"], [])


def test_a_forbidden_compile_raises_an_error(library, logged, cache):
    run = logged.run(library, "one", env=FORBID, may_fail=True)
    assert "KILNJIT_COMPILE" in run.errors
    assert (run.failed, run.compiled, run.uses) == (["one"], [], [])


def test_a_bundle_serves_the_recorded_kernels_and_no_others(library, record, runtime, production, tmp_path):
    (line,) = map(json.loads, record.read_text().splitlines())
    assert (line["kernel"]["source"], line["kernel"]["devices"]) == ("small.cu", ["90"])
    kilnjit("bundle", record, "-o", tmp_path / "kernels.kjb")
    moved = library._replace(path=shutil.copy(library.path, tmp_path))
    run = runtime.run(
        moved, "one", "two", env={**production, "KILNJIT_BUNDLE": tmp_path / "kernels.kjb"}, may_fail=True
    )
    assert run.failed == ["two"], run.errors
    assert "kilnjit has no code for fill" in run.errors


@pytest.mark.parametrize(("devices", "targets"), [("86", ["sm_80"]), ("90", ["sm_90"]), ("90,80", ["sm_90", "sm_80"])])
def test_a_bundle_serves_whichever_of_its_targets_fit(library, record, logged, production, tmp_path, devices, targets):
    kilnjit("bundle", record, "--arch", "80", "--arch", "90", "-o", tmp_path / "kernels.kjb")
    env = {**production, "KILNJIT_BUNDLE": tmp_path / "kernels.kjb"}
    assert [use.target for use in logged.run(library, "every_device", env=env, devices=devices).launches] == targets


@pytest.mark.slow
def test_a_bundle_holds_the_whole_source_if_a_recorded_kernel_needs_it(build, logged, production, tmp_path):
    library = build("variables.cu")
    logged.run(library, "local_static", env={"KILNJIT_RECORD": tmp_path / "run.jsonl"})
    kilnjit("bundle", tmp_path / "run.jsonl", "-o", tmp_path / "kernels.kjb")
    run = logged.run(library, "local_static", env={**production, "KILNJIT_BUNDLE": tmp_path / "kernels.kjb"})
    assert len({use.module for use in run.launches}) == 1


def test_a_bundle_of_a_package_serves_all_its_kernels(library, logged, production, tmp_path):
    metadata = {"METADATA": "Name: my-kernels\nVersion: 1\n", "RECORD": "mine/libcases.so,,\n"}
    site = write(tmp_path / "site/my_kernels-1.dist-info", metadata).parent.parent
    write(site, {"mine/libcases.so": library.path.read_bytes()})
    kilnjit("bundle", "--package", "my-kernels", "--arch", "90", "-o", tmp_path / "all.kjb", env=importing_from(site))
    assert logged.run(library, "one", "two", env={**production, "KILNJIT_BUNDLE": tmp_path / "all.kjb"}).errors == ""


@pytest.mark.parametrize(("name", "problem"), [("absent-package", "no package named"), ("pytest", "left no kernels")])
def test_a_package_without_kernels_is_refused(name, problem):
    refused = kilnjit("prebuild", "--package", name, "--arch", "90", status=None)
    assert refused.returncode != 0
    assert problem in refused.stderr


def test_a_bundle_that_is_added_after_a_first_use_serves_the_next(library, record, logged, production, tmp_path):
    kilnjit("bundle", record, "-o", tmp_path / "kernels.kjb")
    code = """if True:
        import ctypes, sys, kilnjit as kj
        case = ctypes.CDLL(sys.argv[1]).run_one
        print(case())
        kj.add_bundle(sys.argv[2])
        print(case())
    """
    assert logged.python(code, library.path, tmp_path / "kernels.kjb", env=production).out.split() == ["1", "0"]


def test_prebuild_fills_the_cache_from_a_record(library, record, logged, cache, tmp_path):
    env = {"KILNJIT_CACHE_DIR": tmp_path / "other"}
    assert json.loads(kilnjit("prebuild", record, "--json", env=env).stdout)["built"] == 1
    assert logged.run(library, "one", env={**env, **FORBID}).errors == ""


def test_the_remote_cache_serves_another_machine(library, logged, cache, tmp_path):
    remote = {"KILNJIT_REMOTE": tmp_path / "remote"}
    assert len(logged.run(library, "one", env=remote).compiled) == 1
    assert logged.run(library, "one", env={**remote, **FORBID, "KILNJIT_CACHE_DIR": tmp_path / "other"}).errors == ""


LOAD_INLINE = """
import sys
from pathlib import Path
from kilnjit.torch import load_inline
source = Path(sys.argv[1], "small.cu").read_text()
options = {"functions": ["case_one"], "extra_cuda_cflags": ["--no-compress"], "extra_include_paths": [sys.argv[1]]}
extension = load_inline("deferred", "void case_one();", source, **options)
extension.case_one()
"""


@pytest.mark.slow
def test_an_inline_extension_defers_its_kernels_and_can_be_bundled(runtime, production, tmp_path):
    env = {**ON_DEMAND, "TORCH_CUDA_ARCH_LIST": "8.0;9.0"}
    first = runtime.python(LOAD_INLINE, SOURCES, env={**env, "KILNJIT_RECORD": tmp_path / "run.jsonl"})
    assert first.compiled == ["fill of cuda.cu for sm_90a"]
    kilnjit("bundle", tmp_path / "run.jsonl", "-o", tmp_path / "kernels.kjb")
    second = runtime.python(LOAD_INLINE, SOURCES, env={**env, **production, "KILNJIT_BUNDLE": tmp_path / "kernels.kjb"})
    assert second.compiled == []
    assert not runtime.stand_in or [use.code for use in second.launches] == [first.launches[0].code]
