"""Captures, replays and KILNJIT_CHECK, for programs that call an extension on the host."""

import json
import shutil

import pytest
import torch

import kilnjit as kj
from tests.helpers import ROOT, cli, finish, run, start, write
from tests.sandbox.extension import sources
from tests.sandbox.extension.sources import LOAD_HOST

CHECKING = {"KILNJIT_CHECK": "1"}


def closing_line(program, status=0, **options):
    return finish(start(program, env=CHECKING, **options), status)[1].splitlines()[-1]


@pytest.fixture
def capture(ext, tmp_path):
    with kj.capture(tmp_path / "calls") as captures:
        ext.twice(torch.arange(9.0)[1:], 0)
    return captures.folders[0]


def test_a_reference_taken_before_the_capture_is_seen_and_is_the_same_afterwards(ext, tmp_path):
    twice, operator, x = ext.twice, torch.ops.checked_host.twice.default, torch.ones(3)
    table = {twice: "found"}
    with kj.capture(tmp_path) as captures:
        assert table[twice] == "found"
        assert twice(x, 0).tolist() == operator(x).tolist() == [2, 2, 2]
    twice(x, 0)
    assert [folder.name for folder in captures.folders] == ["0000-twice", "0001-checked_host_twice"]
    assert all(map(kj.replay, captures.folders))


def test_a_replay_saves_and_times_the_results(capture, tmp_path):
    replayed = kj.replay(capture, output=tmp_path / "out", repeat=2)
    assert replayed and replayed.compared and len(replayed.seconds) == 2
    assert (tmp_path / "out/result.bin").read_bytes() == (2 * torch.arange(1.0, 9)).numpy().tobytes()


@pytest.mark.slow
def test_a_replay_of_an_edited_source_names_the_difference(capture, tmp_path):
    edited = (sources.FOLDER / "host.cpp").read_text().replace("floats(y)[i] = 2 *", "floats(y)[i] = 3 *")
    (difference,) = kj.replay(capture, source=write(tmp_path, {"edited.cpp": edited})).differences
    assert str(difference) == "the result[0] is 3.0, not 2.0; 8 of its elements differ"


def test_the_other_commands_show_or_refuse_a_capture(capture, tmp_path):
    assert "float32 [8]" in cli("inspect", capture)
    assert "cannot be exported" in cli("export", capture, tmp_path / "program", status=1)
    assert "cannot be tuned" in cli("tune", capture, "-D", "A=1,2", status=1)


def test_a_damaged_capture_is_refused(capture):
    manifest = json.loads((capture / "manifest.json").read_text())
    manifest["extension"]["outputs"][0]["shape"] = [99]
    (capture / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(kj.CaptureError, match="is damaged"):
        kj.replay(capture)


def test_a_capture_keeps_random_numbers_variables_and_errors(ext, tmp_path):
    with_state = sources.with_state("captured_state")
    with_state.set_width(3)
    with kj.capture(tmp_path) as captures:
        ext.noisy(torch.ones(100))
        with_state.fill_width(torch.zeros(4))
        with pytest.raises(RuntimeError, match="no thanks"):
            ext.misbehave("throw", 1)
    assert [kj.replay(folder).error for folder in captures.folders] == [None, None, "raised RuntimeError: no thanks"]
    assert all(map(kj.replay, captures.folders[:2]))


def test_a_call_that_cannot_be_captured_still_runs(ext, tmp_path):
    with pytest.warns(RuntimeWarning, match="with_sign was not captured"), kj.capture(tmp_path):
        assert ext.with_sign(torch.ones(1), ext.Sign.MINUS, lambda x: x * 3).item() == -3


def test_a_program_stops_at_a_finding_whose_capture_can_be_checked(ext, tmp_path):
    program = LOAD_HOST + "ext.twice(torch.ones(3), 0); torch.ops.checked_host.twice(torch.ones(3), 1); print('ran')"
    printed, errors = finish(start(program, env=CHECKING | {"KILNJIT_CAPTURE": tmp_path}), status=1)
    assert not printed
    assert "CheckError: checked_host::twice(x, extra)" in errors
    report = json.loads(cli("check", tmp_path / "0001-checked_host_twice", "--json", status=1))
    assert report["findings"][0]["parameter"] == "the result"


def test_a_program_ends_with_what_was_checked_and_what_was_not(ext):
    program = LOAD_HOST + "for size in (3, 3, 4): ext.twice(torch.ones(size), 0)\next.Counter().add(torch.ones(1))"
    line = closing_line(program)
    assert line.startswith("kilnjit: KILNJIT_CHECK checked 2 calls, and skipped 1 call like those. Not checked: ")
    assert "1 call of Counter.add ('self' cannot be sent" in line


def test_a_constructor_runs_unchecked(ext):
    line = closing_line(LOAD_HOST + "assert ext.Table([1.0] * 9).total(torch.ones(1)) == 9")
    assert line.endswith("checked 1 call. Not checked: 1 call of Table.__init__ (it constructs an object).")


def test_calls_from_torchscript_are_named(ext):
    program = (
        LOAD_HOST + "f = torch.jit.trace(lambda x: torch.ops.checked_host.twice(x), torch.ones(2)); f(torch.ones(2))"
    )
    line = closing_line(program)
    assert "(torch.jit.trace is recording it)" in line
    assert line.endswith("the calls of checked_host::twice from TorchScript.")


def test_a_data_loaders_worker_has_its_own_line(ext):
    program = (
        LOAD_HOST
        + "list(torch.utils.data.DataLoader([1.0], num_workers=1, multiprocessing_context='fork', collate_fn=lambda x: ext.twice(torch.tensor(x), 0)))"
    )
    assert "checked 1 call in the worker process" in finish(start(program, env=CHECKING))[1]


def test_a_program_without_calls_says_so():
    assert closing_line("") == "kilnjit: KILNJIT_CHECK checked 0 calls."
    assert finish(start("", env={"KILNJIT_CHECK": "0"}))[1] == ""


def test_an_extension_that_kilnjit_did_not_load_is_named(ext, tmp_path):
    shutil.copy(ext.__file__, tmp_path / "checked_host.so")
    line = closing_line("import torch, checked_host", cwd=tmp_path)
    assert line.endswith("Not checked: checked_host.so, which kilnjit did not load.")


def test_an_unmodified_program_under_kilnjit_run(ext, tmp_path):
    program = f"""import torch
from torch.utils.cpp_extension import load
load("checked_host", [{str(sources.FOLDER / "host.cpp")!r}]).twice(torch.ones(3), 1)"""
    variables = CHECKING | {"TORCH_EXTENSIONS_DIR": tmp_path}
    said = cli("run", write(tmp_path, {"train.py": program}), env=variables, status=1)
    assert "overrun: twice wrote past the end of the result" in said
    assert said.splitlines()[-1] == "kilnjit: KILNJIT_CHECK checked 1 call."


@pytest.mark.slow
def test_a_compiled_functions_operators_are_checked_when_they_run(ext):
    program = LOAD_HOST + (
        "f = torch.compile(lambda x: torch.ops.checked_host.twice(x) + ext.twice(x, 0), backend='aot_eager')\n"
        "assert f(torch.ones(3)).sum() == 12"
    )
    line = closing_line(program)
    assert line.startswith("kilnjit: KILNJIT_CHECK checked 2 calls")
    assert "Not checked" not in line


@pytest.mark.slow
def test_the_judge_prints_a_verdict_for_each_source():
    program = "import runpy; runpy.run_path(sys.argv.pop(1))"
    lines = run(program, ROOT / "examples/judge.py", ROOT / "examples/softmax_entries").splitlines()
    verdicts = dict(line.split(": ", 1) for line in lines)
    assert verdicts["right.cpp"].startswith("passed, ")
    assert verdicts["overruns.cpp"].startswith("overrun: forward wrote past the end of the result")
    assert verdicts["unstable.cpp"].startswith("mismatch: ")
