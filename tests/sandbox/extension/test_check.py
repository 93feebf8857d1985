"""kj.check of an extension's functions, on the host."""

import json
import shutil

import numpy as np
import pytest
import torch

import kilnjit as kj
from tests.helpers import run, write
from tests.sandbox.extension import sources
from tests.sandbox.extension.sources import named


def test_an_overrun_of_the_result_is_named_and_the_arguments_stay(ext):
    x = torch.ones(4096)
    (finding,) = kj.check(ext.twice, x, 1).findings
    assert finding.message == "twice wrote past the end of the result (4,096 elements), first at element 4,096"
    assert kj.check(ext.twice_in_place, x)
    assert x.sum() == 4096


def test_a_right_call_leaves_nothing_unchecked(ext):
    assert repr(kj.check(ext.twice, torch.ones(3, 5), 0)) == "twice(x, extra)\n  no findings"


def test_a_new_tensor_is_poisoned(ext):
    (finding,) = kj.check(ext.twice, torch.zeros(10), -1).findings
    assert (finding.kind, finding.element) == ("unwritten", 9)


def test_an_operator_is_checked_by_its_name_or_by_an_overload(ext):
    twice, x = torch.ops.checked_host.twice, torch.ones(5)
    assert kj.check(twice, x)
    assert named(kj.check(twice, x, extra=1)) == [("overrun", "the result")]
    assert named(kj.check(twice.out, x, torch.ones(4), 5)) == [("overrun", "out")]


def test_a_function_of_a_submodule(ext):
    assert named(kj.check(ext.inner.doubled, torch.ones(5), 1)) == [("overrun", "the result")]


def test_tensors_in_lists_and_optionals_have_guards(ext):
    long, short = torch.ones(5), torch.ones(4)
    assert named(kj.check(ext.fill_each, [long, short], None, 5)) == [("overrun", "tensors[1]")]
    assert named(kj.check(ext.fill_each, (long,), short, 5)) == [("overrun", "last")]


def test_a_long_list_of_tensors(ext):
    tensors = [*torch.ones(1500, 2), torch.ones(1)]
    assert named(kj.check(ext.fill_each, tensors, None, 2)) == [("overrun", "tensors[1500]")]


def test_views_keep_their_bounds_strides_and_overlaps(ext):
    base = torch.arange(20.0)
    assert named(kj.check(ext.twice_into, base[:8], base[10:14], 5)) == [("overrun", "out")]
    assert "between the elements of 'x'" in kj.check(ext.twice, base[::2], 0).findings[0].message

    def shift(x, out, count):
        for index in range(count):
            out[index] = 2 * x[index]

    assert kj.check(ext.twice_into, base[1:9], base[2:10], 8, reference=shift)


@pytest.mark.parametrize(
    "x",
    [torch.ones(0, 3), torch.tensor(2.0), torch.ones(1).expand(4), torch.ones(3, 4).T, torch.ones(3, dtype=torch.bfloat16),
     torch.tensor([1j]).conj(), torch.nn.Parameter(torch.ones(3)), torch.ones(3, device="meta"), torch.ones(3, dtype=torch.int8)],
)  # fmt: skip
def test_each_kind_of_tensor_arrives_as_it_was(ext, x):
    assert kj.check(ext.many_temporaries, x, 1, reference=lambda x_, count: x + 1)


def test_a_tensor_with_a_history_may_be_changed_in_place_but_a_leaf_may_not(ext):
    leaf = torch.ones(3, requires_grad=True)
    assert kj.check(ext.twice_in_place, leaf + 1)
    assert "leaf Variable" in kj.check(ext.twice_in_place, leaf).findings[0].message
    with torch.no_grad():
        assert kj.check(ext.twice_in_place, leaf)


def test_an_argument_may_be_resized(ext):
    assert kj.check(ext.resized, torch.ones(9), torch.ones(2), 0)
    assert named(kj.check(ext.resized, torch.ones(9), torch.empty(0), 1)) == [("overrun", "out")]


def test_a_temporary_has_guards_and_poison(ext):
    x = torch.full((3,), 0.5)
    assert kj.check(ext.with_scratch, x, 8, 8)
    assert (
        "wrote past the end of temporary buffer 1 (32 bytes)" in kj.check(ext.with_scratch, x, 9, 8).findings[0].message
    )
    assert "read past the end of temporary buffer 1" in kj.check(ext.with_scratch, x, 8, 9).findings[0].message
    assert (
        "read temporary buffer 1 (32 bytes) before writing" in kj.check(ext.with_scratch, x, 7, 8).findings[0].message
    )


@pytest.mark.parametrize(("is_in_place", "name"), [(True, "x"), (False, "the result")])
def test_a_vectorised_tail_is_found(ext, is_in_place, name):
    assert named(kj.check(ext.in_fours, torch.ones(1001), is_in_place)) == [("overrun", name)]
    assert kj.check(ext.in_fours, torch.ones(1000), is_in_place)


def test_what_has_no_guards_is_listed(ext):
    assert "other threads" in kj.check(ext.on_a_thread, torch.ones(3)).unchecked[-1]
    assert "guards at most 1,024" in kj.check(ext.many_temporaries, torch.ones(3), 1100).unchecked[-1]


def test_a_backward_pass_in_cpp_is_checked(ext):
    x = torch.ones(5, requires_grad=True)
    assert kj.check(ext.square, x, reference=lambda x: x * x)
    assert named(kj.check(ext.square, x, extra=1)) == [("overrun", "the gradient of 'x'")]


def test_a_failed_assertion_is_quoted_and_one_runs_output_is_kept(ext):
    line = sources.FOLDER.joinpath("host.cpp").read_text().partition("assert(rows")[0].count("\n") + 1
    checked = kj.check(ext.misbehave, "assert", 9)
    assert checked.findings[0].message == f"misbehave failed the assertion `rows % 4 == 0` at host.cpp:{line}"
    assert checked.findings[0].location == f"host.cpp:{line}"
    assert checked.log.startswith("rows is 9\n")
    assert kj.check(ext.misbehave, "assert", 8).log == "rows is 8\n"


def test_an_exception_and_a_hang_are_faults(ext):
    assert kj.check(ext.misbehave, "throw", 1).findings[0].message == "misbehave failed: raised RuntimeError: no thanks"
    assert "had not finished after 0.2 s" in kj.check(ext.misbehave, "hang", 1, timeout=0.2).findings[0].message


def test_a_loop_that_allocates_for_ever_is_a_hang(ext):
    checked = kj.check(ext.many_temporaries, torch.ones(3), 1 << 60, timeout=0.5)
    assert "had not finished after 0.5 s" in checked.findings[0].message


def test_a_parameter_keeps_a_name_that_check_has_too(ext):
    assert kj.check(ext.echo, timeout=-7, reference=lambda timeout: -7)


def test_the_verdict_as_json(ext):
    verdict = json.loads(kj.check(ext.twice, torch.ones(2), 1).json())
    assert verdict.keys() == {"ok", "signature", "findings", "remarks", "unchecked", "advice", "log"}
    assert verdict["ok"] is False
    assert verdict["findings"][0].keys() == {"kind", "parameter", "message", "element", "kernel", "location"}


def test_an_argument_that_cannot_travel_is_refused(ext):
    x = torch.ones(3)
    assert kj.check(ext.with_sign, x, ext.Sign.MINUS, None, reference=lambda x, sign, then: -x)
    with pytest.raises(kj.CaptureError, match="'then' cannot be sent to another process"):
        kj.check(ext.with_sign, x, ext.Sign.PLUS, lambda x: x)
    with pytest.raises(kj.CaptureError, match="'self' cannot be sent to another process"):
        kj.check(ext.Counter().add, x)
    with pytest.raises(kj.CaptureError, match="'x' is not a plain strided tensor"):
        kj.check(ext.twice, x.to_sparse(), 0)


def test_torchs_own_functions_are_refused():
    for function in (torch.ops.aten.relu, torch.relu):
        with pytest.raises(kj.ArgumentError, match="a torch extension's function"):
            kj.check(function, torch.ones(3))


def test_a_mismatch_has_the_place_and_both_values(ext):
    x = torch.arange(6.0).reshape(2, 3)
    (finding,) = kj.check(ext.twice, x, 0, reference=lambda x, extra: (2 * x).clamp(max=7)).findings
    assert (finding.kind, finding.parameter, finding.element) == ("mismatch", "the result", 4)
    assert finding.message.endswith("in 2 of its elements: element [1, 1] is 8.0, not 7.0")


@pytest.mark.parametrize(
    ("reference", "options", "passes"),
    [
        (lambda x, _: 2 * x.double(), {}, True),
        (lambda x, _: 2 * x.numpy(), {}, True),
        (lambda x, _: [2 * x], {}, True),
        (lambda x, _: 2.01 * x, {}, False),
        (lambda x, _: 2.01 * x, {"rtol": 0.01}, True),
        (lambda x, _: 2.01 * x, {"rtol": 0, "atol": 0.1}, True),
        (lambda x, _: 2 * x[None], {}, False),
        (lambda x, _: 2 * x.int(), {}, False),
        (lambda x, _: x * torch.nan, {}, False),
        (lambda x, _: (2 * x, x), {}, False),
        (lambda x, _: None, {}, False),
    ],
)
def test_what_agrees_with_a_reference(ext, reference, options, passes):
    assert bool(kj.check(ext.twice, torch.arange(4.0), 0, reference=reference, **options)) == passes


def test_an_underflow_is_no_mismatch(ext):
    assert kj.check(ext.twice, torch.tensor([0, -1e-45]), 0, reference=lambda x, _: torch.zeros(2))


def test_numbers_among_the_results_are_compared(ext):
    checked = kj.check(ext.with_scratch, torch.ones(3), 8, 8, reference=lambda x, *_: (x + 1, x * 8, np.float32(7)))
    assert checked.findings[0].message == "the result[2] is 8.0, but the reference gives 7.0"


def test_an_input_may_change_only_as_the_reference_changes_it(ext):
    x = torch.ones(3)
    assert kj.check(ext.twice_in_place, x, reference=lambda x: x.mul_(2))
    assert named(kj.check(ext.twice_in_place, x, reference=lambda x: x * 2)) == [("const_written", "x")]
    assert named(kj.check(ext.twice_in_place, x * 0, reference=lambda x: x * 2)) == [("const_written", "x")]
    assert x.sum() == 3


def test_a_reference_may_return_what_the_call_writes_into_an_argument(ext):
    x, out = torch.ones(3), torch.zeros(3)
    assert kj.check(ext.twice_into, x, out, 3, reference=lambda x, out, count: 2 * x)
    assert named(kj.check(ext.twice_into, x, out, 2, reference=lambda x, out, count: 2 * x)) == [("mismatch", "out")]


def test_the_call_and_the_reference_get_the_callers_random_numbers(ext):
    x = torch.ones(100)
    state = torch.get_rng_state()
    assert kj.check(ext.noisy, x, reference=lambda x: torch.dropout(x, 0.5, True))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_plain_variable_travels():
    ext = sources.with_state("plain_state")
    ext.next_id()
    ext.set_width(8)
    assert kj.check(ext.fill_width, torch.ones(8))
    assert named(kj.check(ext.fill_width, torch.ones(7))) == [("overrun", "y")]


def test_a_variable_that_cannot_travel_hides_only_the_findings_that_depend_on_it():
    ext = sources.with_state("heap_state")
    ext.add_width(4)
    assert named(kj.check(ext.fill_extra, torch.ones(4), 1)) == [("overrun", "y")]
    assert "widths" in kj.check(ext.fill_extra, torch.ones(4), 0).unchecked[0]
    with pytest.raises(kj.CaptureError, match="start afresh"):
        kj.check(ext.fill_first, torch.ones(4))


def test_a_variable_in_torchs_namespace_travels():
    ext = sources.with_state("native_state")
    ext.set_depth(8)
    assert kj.check(ext.fill_depth, torch.ones(8))


def test_a_global_travels_even_if_a_const_local_has_its_name():
    ext = sources.with_state("shadowed_state")
    ext.set_height(8)
    assert kj.check(ext.fill_height, torch.ones(8))


def test_a_mismatch_that_depends_on_a_functions_own_static_is_refused():
    ext = sources.with_state("local_state")
    ext.set_gain(3)
    with pytest.raises(kj.CaptureError, match="start afresh"):
        kj.check(ext.amplified, torch.ones(2), reference=lambda x: 3 * x)


def test_a_call_that_keeps_a_tensor_vouches_for_no_later_call():
    checked = kj.check(sources.with_state("kept_state").remembered, torch.ones(2), reference=lambda x: 2 * x)
    assert checked.unchecked[-1].startswith("later calls, which may use what this one has kept in remembered")


@pytest.mark.parametrize("returns_it", [False, True])
def test_the_use_of_a_freed_tensor_is_found(ext, returns_it):
    assert [finding.kind for finding in kj.check(ext.dangling, torch.ones(8), returns_it).findings] == [
        "use_after_free"
    ]


def test_a_result_in_other_memory_is_listed(ext):
    assert kj.check(ext.foreign_memory).unchecked == ("the memory of the result, which had no guards",)


def test_an_arguments_gradient_travels_and_has_guards(ext):
    parameter = torch.ones(3, requires_grad=True)
    parameter.grad = torch.ones(3)
    assert kj.check(ext.step, parameter, 0)
    assert named(kj.check(ext.step, parameter, 1)) == [("overrun", "parameter.grad")]


def test_a_result_in_the_wrong_argument_is_found(ext):
    checked = kj.check(ext.into_the_wrong_one, torch.ones(3), torch.ones(3), reference=lambda x, out: 2 * x)
    assert named(checked) == [("const_written", "x"), ("mismatch", "out")]


def test_the_call_has_the_callers_threads_modes_and_offsets(ext):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with torch.inference_mode():
            assert kj.check(ext.surroundings, torch.ones(9)[4:], reference=lambda x: [3, 1, 1, 4])
    finally:
        torch.set_num_threads(threads)
    assert kj.check(ext.surroundings, torch.ones(9)[4:], reference=ext.surroundings)


def test_a_call_that_widens_a_view_is_refused(ext):
    with pytest.raises(kj.CaptureError, match="setStorage"):
        kj.check(ext.with_halo, torch.ones(7)[1:-1])


def test_objects_that_make_tensors_when_they_are_pickled(ext):
    assert kj.check(ext.Table([1.0] * 100_000).total, torch.ones(2), reference=lambda table, x: 200_000.0)
    assert kj.check(ext.drawn, torch.Generator(), reference=lambda generator: torch.rand(3, generator=generator))


@pytest.mark.parametrize("wrong", [np.array(8.0), np.array([7.0]), np.False_, object(), "7", None, float("nan")])
def test_a_number_matches_only_a_number(ext, wrong):
    assert named(kj.check(ext.echo, 7, reference=lambda timeout: wrong)) == [("mismatch", "the result")]


def test_an_installed_extension(ext, tmp_path):
    shutil.copy(ext.__file__, tmp_path / "checked_host.so")
    program = """
        import torch, checked_host
        for function in (checked_host.twice, torch.ops.checked_host.twice):
            print(kj.check(function, torch.ones(2), 1).findings[0].kind)
    """
    assert run(program, cwd=tmp_path).split() == ["overrun", "overrun"]


def test_a_stub_of_cpp_jit(tmp_path):
    files = {
        "stubs.py": "from kilnjit import cpp_jit\n@cpp_jit()\ndef fill(y, extra=0): ...",
        "fill.cpp": "#include <torch/types.h>\nvoid fill(torch::Tensor y, int extra) { std::fill_n(y.data_ptr<float>(), y.numel() + extra, 1); }",
    }
    write(tmp_path, files)
    program = """
        import torch, stubs
        print(bool(kj.check(stubs.fill, torch.zeros(2), reference=lambda y: y + 1)))
        print(kj.check(stubs.fill, torch.zeros(2), extra=1).findings[0].parameter)
    """
    assert run(program, cwd=tmp_path).split() == ["True", "y"]
