"""NVRTC's precompiled header in the cache, and the variables that are dropped from a variant."""

import re

import pytest

import kilnjit as kj
from kilnjit._system import settings, workers
from kilnjit._toolchains.cuda.nvrtc import stored_pch, unused_variables, worker_pool
from tests.helpers import script, write

CONSTANTS = "".join(f"static constexpr int k{number} = {number};" for number in range(300))
HEADER = f"""
template <class T> struct Limits {{ {CONSTANTS} }};
template struct Limits<int>;
using Element = int;
__device__ int never_used = 5;
namespace mine {{ __constant__ float table[4]; }}
namespace cutlass {{ __device__ int counter; }}
"""
SOURCE = '#include "k.h"\ntemplate <int N> __global__ void k(Element* x) { *x = N + cutlass::counter++; }'


@pytest.fixture
def build(project, cache, caplog, monkeypatch):
    """Builds a variant as a new process would, and says what it did with a precompiled header."""
    monkeypatch.setattr(stored_pch, "_MIN_BYTES", 0)
    caplog.set_level("DEBUG", "kilnjit")
    write(project, {"a.cu": SOURCE, "k.h": HEADER})

    def build(number):
        workers.end_all()
        caplog.clear()
        built = kj.load(project / "a.cu", arch=90, compiler="nvrtc").kernel()[number].compile()
        return built, re.findall(r"(made|reused) a precompiled header", caplog.text)

    return build


@pytest.fixture
def attachments(build, cache):
    build(0)
    if not list(cache.rglob("attachment")):
        pytest.skip("needs addresses that are not randomised")
    return lambda: list(cache.rglob("attachment"))


def test_a_new_worker_starts_from_the_stored_header_and_builds_the_same_code(build, attachments, tmp_path, monkeypatch):
    built, uses = build(1)
    assert uses == ["reused"]
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "other"))
    afresh, uses = build(1)
    assert uses == ["made", "reused"]
    assert built.path.read_bytes() == afresh.path.read_bytes()


def test_an_edit_is_seen_by_the_header_and_by_variants_built_from_it(build, attachments, project):
    build(1)
    write(project, {"k.h": HEADER.replace("Element = int", "Element = char")})
    built, uses = build(1)
    assert (built.signature.parameters[0].type, uses) == ("char*", ["made", "reused"])


def test_a_header_that_nvrtc_ignores_is_replaced(build, attachments, monkeypatch):
    start, describe = worker_pool.processes.Process, worker_pool.Worker.describe
    address = describe(next(iter(workers._started)), [], "", settings.read())["fixed_address"]

    def start_at_random_addresses(command, folder, variables, streams):
        return start(command, folder, {k: v for k, v in variables.items() if k != "KILNJIT_FIXED_ADDRESSES"}, streams)

    with monkeypatch.context() as patch:
        patch.setattr(worker_pool.processes, "Process", start_at_random_addresses)
        patch.setattr(worker_pool.Worker, "describe", lambda *args: describe(*args) | {"fixed_address": address})
        assert build(1)[1] == []
    assert [build(number)[1] for number in (2, 3)] == [["made", "reused"], ["reused"]]


def test_a_damaged_header_is_made_again(build, attachments):
    (path,) = attachments()
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")
    with pytest.warns(RuntimeWarning, match="attachment fails its checksum"):
        assert build(1)[1] == ["made", "reused"]


def test_edits_do_not_fill_the_cache(build, attachments, project):
    for number in range(4):
        write(project, {"a.cu": f"{SOURCE} // {number}"})
        build(0)
    assert len(attachments()) == 3


def test_unused_variables_go_and_the_users_variables_stay(build, tmp_path, monkeypatch):
    def describe(built):
        variables = built._binary.artifact.report.variables
        return [name for name, _, _ in variables], built.resources

    trimmed, _ = build(1)
    if "Limits" in trimmed.ptx:
        pytest.skip("needs a ptxas of NVRTC's release")
    monkeypatch.setenv("KILNJIT_CACHE_DIR", str(tmp_path / "other"))
    failing = script(tmp_path / "ptxas", "exit 1")
    monkeypatch.setattr(unused_variables, "find_ptxas", lambda *_: str(failing))
    whole, _ = build(1)
    assert "Limits" in whole.ptx
    assert trimmed.path.stat().st_size < whole.path.stat().st_size / 3
    assert describe(trimmed) == describe(whole)
    assert sorted(describe(trimmed)[0]) == ["mine::table", "never_used"]
    assert "counter" in trimmed.ptx


def test_a_small_header_is_made_outside_the_claim_once_it_is_known_to_be_small(
    build, attachments, project, monkeypatch
):
    monkeypatch.setattr(stored_pch, "_MIN_BYTES", 1 << 30)
    write(project, {"k.h": HEADER + "// edited"})
    stored = []
    store = stored_pch.store
    monkeypatch.setattr(stored_pch, "store", lambda *args: stored.append(store(*args)))
    assert [build(number)[1] for number in (1, 2)] == [["made", "reused"]] * 2
    assert len(stored) == 1
    assert min(path.stat().st_size for path in attachments()) < 100
