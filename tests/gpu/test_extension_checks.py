"""kj.check and captures, for torch extensions on a GPU."""

import shutil

import pytest
import torch

import kilnjit as kj
from tests.helpers import cli, finish, run, start
from tests.sandbox.check.planted import CASES as PLANTED
from tests.sandbox.extension import differential, planted, sources
from tests.sandbox.extension.sources import named
from tests.torch.extensions.cases import CASES

pytestmark = pytest.mark.gpu

LOAD = "import torch\nfrom tests.sandbox.extension import sources\next = sources.device()\n"


@pytest.fixture(scope="module")
def ext():
    return sources.device()


@pytest.fixture(scope="module")
def planted_module():
    return planted.extension("cuda")


@pytest.fixture
def x():
    return torch.randn(4096, device="cuda")


def only_finding(checked):
    assert len(checked.findings) == 1, checked
    return checked.findings[0]


@pytest.mark.parametrize("case", PLANTED, ids=lambda case: case.name)
def test_a_planted_fault_is_named_with_its_kernel_and_its_twin_has_no_finding(planted_module, case):
    checked = planted.assert_named(planted_module, case, "cuda")
    print(checked)
    assert checked.findings[0].kernel == f"{case.name}_kernel"


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_an_extension_of_the_differential_test_has_no_finding(case):
    verdicts, refusals = differential.assert_no_finding(case)
    print(len(verdicts), "checked;", set(refusals), {text for checked in verdicts for text in checked.unchecked})
    assert verdicts or case.name == "running_mean"  # Its objects cannot be sent to another process.


def test_a_finding_names_the_kernel_and_the_tensor(ext, x):
    finding = only_finding(kj.check(ext.twice, x, 1, 256))
    assert finding.message == "scale_kernel wrote past the end of the result (4,096 elements), first at element 4,096"


@pytest.mark.parametrize("uses_malloc", [False, True])
def test_the_right_one_of_two_kernels_is_named(ext, x, uses_malloc):
    assert kj.check(ext.two_steps, x, 0, 0, uses_malloc, reference=lambda x, *_: 2 * x)
    wrote = only_finding(kj.check(ext.two_steps, x, 1, 0, uses_malloc))
    assert wrote.message.startswith("scale_kernel wrote past the end of temporary buffer")
    read = only_finding(kj.check(ext.two_steps, x, 0, 1, uses_malloc))
    assert read.message.startswith("shift_kernel read past the end of temporary buffer")


def test_a_float4_tail_is_found_and_its_twin_passes(ext, x):
    finding = only_finding(kj.check(ext.copy4, x[:1001], False))
    assert (finding.kind, finding.parameter, finding.kernel) == ("overrun", "the result", "copy4_kernel")
    twin = kj.check(ext.copy4, x[:1001], True)
    assert twin, twin
    assert "unused overreads of less than 16 bytes" in twin.unchecked[0]


@pytest.mark.parametrize("way", ["pooled", "created", "torch"])
def test_work_left_on_another_stream_is_a_race(ext, x, way):
    for _ in range(10):  # Each run takes another of torch's streams.
        finding = only_finding(kj.check(ext.on_a_side_stream, x, way, False))
        assert (finding.kind, finding.kernel) == ("race", None if way == "torch" else "scale_kernel")
    assert kj.check(ext.on_a_side_stream, x, way, True, reference=lambda x, *_: 2 * x)


def test_the_default_stream_is_another_stream_if_the_caller_is_not_on_it(ext, x):
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert named(kj.check(ext.twice, x, 0, 256)) == [("race", None)]
        assert kj.check(ext.two_steps, x, 0, 0, False, reference=lambda x, *_: 2 * x)


def test_the_use_of_a_freed_tensor_is_found(ext, x):
    assert only_finding(kj.check(ext.dangling, x)).kind == "use_after_free"


def test_a_call_may_capture_and_launch_a_graph(ext, x):
    assert kj.check(ext.through_a_graph, x, reference=lambda x: 2 * x)


def test_an_ignored_launch_error_is_a_fault(ext, x):
    assert "scale_kernel could not be launched" in only_finding(kj.check(ext.twice, x, 0, 2048)).message


def test_a_failed_assertion_is_quoted_and_printf_is_kept(ext):
    assert kj.check(ext.check_rows, 8).log == "rows is 8\n"
    checked = kj.check(ext.check_rows, 9)
    assert only_finding(checked).message.startswith("assert_kernel failed the assertion `rows % 4 == 0` at device.cu:")
    assert "rows is 9" in checked.log


def test_a_hang_is_bounded(ext, x):
    assert only_finding(kj.check(ext.spin, x.abs(), timeout=0.5)).kernel == "spin_kernel"


def test_host_code_and_host_tensors_are_checked_too(ext, x):
    assert named(kj.check(ext.peek_on_the_host, x.cpu(), 4096)) == [("overrun", "x")]
    assert "SIGSEGV" in only_finding(kj.check(ext.peek_on_the_host, x, 0)).message
    assert kj.check(ext.twice, x.cpu().pin_memory(), 0, 256, reference=lambda x, *_: 2 * x)


def test_a_device_variable_travels(ext):
    ext.set_width(8)
    assert kj.check(ext.fill_width, torch.ones(8, device="cuda"))
    assert named(kj.check(ext.fill_width, torch.ones(7, device="cuda"))) == [("overrun", "y")]


def test_a_capture_is_replayed(ext, x, tmp_path):
    with kj.capture(tmp_path) as captures:
        ext.two_steps(x[1:], 0, 0, False)
    replayed = kj.replay(captures.folders[0], repeat=3)
    assert replayed and replayed.compared, replayed


def test_from_an_unmodified_program_to_the_source_line(ext, tmp_path):
    variables = {"KILNJIT_CHECK": "1", "KILNJIT_CAPTURE": tmp_path}
    _, errors = finish(start(LOAD + "ext.twice(torch.ones(10, device='cuda'), 1, 256)", env=variables), status=1)
    assert "scale_kernel wrote past the end of the result (10 elements)" in errors
    if shutil.which("compute-sanitizer"):
        assert "device.cu:20" in cli("check", tmp_path / "0000-twice", "--sanitize", status=1)


def test_the_compile_of_a_kernel_on_demand_is_no_hang():
    program = (
        LOAD + "print(kj.check(ext.twice, torch.ones(10, device='cuda'), 1, 256, timeout=0.1).findings[0].message)"
    )
    assert run(program, env={"KILNJIT_KERNELS": "on-demand"}).startswith("scale_kernel wrote past the end")
