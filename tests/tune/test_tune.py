"""`tune`, on host functions that sleep for as long as their candidate says."""

import json

import numpy as np
import pytest

import kilnjit as kj
from tests.helpers import cli, run, write

SOURCE = """
#include <unistd.h>
#include <cstdlib>
#include "offset.h"
#ifndef FAULT
#define FAULT 0
#endif
template <int kMilliseconds> void bump(float* x, int n) {
  static_assert(kMilliseconds >= 0);
  if (FAULT == 2) abort();
  usleep(1000 * kMilliseconds);
  for (int i = 0; i < n; ++i) x[i] = x[i] * 2 + OFFSET + (FAULT == 1 && i == 2);
}
"""
SLOW, QUICK = {"template": 150}, {"template": [0]}
WRONG = {"template": 0, "defines": {"FAULT": 1}}


@pytest.fixture
def source(project, cache):
    return write(project, {"bump.cpp": SOURCE, "offset.h": "#define OFFSET 1"})


def test_the_quickest_right_candidate_wins_and_the_arguments_are_untouched(source, capsys):
    x = np.ones(4, "float32")
    candidates = [SLOW, WRONG, {"template": -1}, {"template": 0, "defines": {"FAULT": 2}}, QUICK]
    best = kj.tune(kj.load(source).bump, candidates, x, 4, repeat=3)
    assert (best.candidate, best.cached, x.tolist()) == (QUICK, False, [1] * 4)
    assert [trial.candidate for trial in best.trials[:2]] == [QUICK, SLOW]
    for trial, cause in zip(best.trials[2:], ("x[2] is 4.0, not 3.0", "static assertion", "SIGABRT"), strict=True):
        assert trial.seconds is None and cause in trial.problem
    assert capsys.readouterr().out.splitlines()[1].endswith("1.00 x  template=[0]")
    best(x, 4)
    best.bind(x, 1)()
    assert x.tolist() == [7, 3, 3, 3]


def test_the_next_process_measures_nothing_until_the_problem_or_the_code_changes(source, project):
    code = f"""
        import numpy
        started = []
        sys.addaudithook(lambda event, _: started.append(1) if event == "os.posix_spawn" else None)
        x = numpy.ones(int(sys.argv[2]), "float32")
        best = kj.tune(kj.load(sys.argv[1]).bump, {[SLOW, QUICK]}, x, int(sys.argv[3]), repeat=1, quiet=True)
        print(best.candidate, best.cached, bool(started))
    """
    measured, stored = f"{QUICK} False True", f"{QUICK} True False"
    assert [run(code, source, *sizes) for sizes in ((4, 4), (4, 4), (4, 3), (5, 4))] == [
        measured,
        stored,
        measured,
        measured,
    ]
    write(project, {"offset.h": "#define OFFSET 2"})
    assert run(code, source, 4, 4) == measured
    cli("cache", "clear")
    assert run(code, source, 4, 4) == f"{QUICK} True True"  # It is built again, but not measured.


@pytest.mark.parametrize("reference", [SLOW, lambda x, n: x * 2 + 1, lambda x, n: np.copyto(x, x * 2 + 1)])
def test_a_reference_overrules_the_first_candidate(source, reference):
    x = np.ones(4, "float32")
    assert kj.tune(kj.load(source).bump, [WRONG, SLOW], x, 4, reference=reference, repeat=1).candidate == SLOW
    assert x.tolist() == [1] * 4


def test_another_reference_is_another_choice(source):
    bump, x = kj.load(source).bump, np.ones(4, "float32")
    for extra, winner in ((0, QUICK), (1, WRONG)):
        best = kj.tune(
            bump,
            [WRONG, QUICK],
            x,
            4,
            reference=lambda x, n, extra=extra: x * 2 + np.float32([1, 1, 1 + extra, 1]),
            repeat=1,
        )
        assert best.candidate == winner


def test_no_number_is_close_to_infinity_and_a_struct_result_is_refused(cache):
    lib = kj.inline(
        "template <int N> double f() { return N ? 1 : __builtin_inf(); }\nstruct S { int i; };\nS s() { return {}; }"
    )
    assert kj.tune(lib.f, [{"template": 0}, {"template": 1}], repeat=1).trials[1].seconds is None
    with pytest.raises(kj.ArgumentError, match="its result is a struct"):
        kj.tune(lib.s, [{}])


def test_tolerances_and_refusals(source):
    bump, x = kj.load(source).bump, np.ones(4, "float32")
    assert kj.tune(bump, [SLOW, WRONG], x, 4, atol=1, repeat=1).candidate == WRONG
    with pytest.raises(kj.LaunchError, match="no candidate is both runnable and right"):
        kj.tune(bump, [WRONG], x, 4, reference=QUICK, repeat=1)
    for arguments, keywords, match in (
        (([QUICK], x.astype("int32"), 4), {}, "needs float32"),
        (([], x, 4), {}, "at least one"),
        (([128], x, 4), {}, "a candidate is a dict"),
        (([{"blocks": 1}], x, 4), {}, "Did you mean 'block'"),
        (([{"kStep": 1}], x, 4), {}, "It takes 'template'"),
        (([QUICK], x, 4), {"repeats": 1}, "Did you mean 'repeat'"),
        (([QUICK], x, 4), {"grid": 1}, "takes no grid="),
        (([QUICK], x, 4), {"reference": lambda x, n: x[:2]}, "laid out as x"),
        (([QUICK], x, 4), {"reference": lambda x, n: [3.0] * 4}, "laid out as x"),
    ):
        with pytest.raises(kj.ArgumentError, match=match):
            kj.tune(bump, *arguments, **keywords)


def test_the_command_tunes_a_capture_and_the_program_finds_that_choice(source, tmp_path):
    bump, x = kj.load(source).bump, np.ones(4, "float32")
    with kj.capture(tmp_path / "captures") as captures:
        bump[100](x, 4)
    (folder,) = captures.folders
    options = ("--template", 150, "--template", 0, "-D", "FAULT=0,1", "--repeat", 1)
    assert "agree against it" in cli("tune", folder, *options, status=1)
    said = cli("tune", folder, *options, "--trust-first").splitlines()
    assert said[1].endswith("template=0, defines={'FAULT': '0'}") and sum("dropped" in line for line in said) == 2
    listed = write(tmp_path, {"candidates.json": "\ufeff" + json.dumps([SLOW, QUICK])})
    assert json.loads(cli("tune", folder, listed, "--repeat", 1, "--json"))["winner"] == QUICK
    assert kj.tune(bump, [SLOW, QUICK], x, 4).cached
    assert "nothing to try" in cli("tune", folder, status=2)


ONE_AND_TWO = [{"template": 1}, {"template": 2}]
FILL = "template <int N> void fill(float* x, const char* text, float scale) { *x = N + *text * scale; }"


def tuned(function, *args, candidates=ONE_AND_TWO, **keywords):
    best = kj.tune(function, candidates, *args, repeat=1, quiet=True, **keywords)
    return best.candidate.get("template"), best.cached


def test_text_and_real_arguments_are_in_the_key(cache):
    fill, x = kj.inline(FILL).fill, np.zeros(1, "float32")
    calls = [("a", 0.5), ("b", 0.5), (b"a", 0.5), (b"b", 0.5), ("a", 0.25), ("a", np.float32(0.5))]
    assert [tuned(fill, x, *rest)[1] for rest in calls] == [False] * 5 + [True]
    assert not tuned(fill, x, "a", 0.5 + 1e-12)[1]
    assert [tuned(fill, x, "a", flag)[1] for flag in (np.True_, np.False_)] == [False, False]


def test_options_outside_the_recipe_are_in_the_key(cache):
    fill, x = kj.inline(FILL).fill, np.zeros(1, "float32")
    for order in (("g++", "/usr/bin/c++"), ("/usr/bin/c++", "g++")):
        candidates = [{"template": 1, "compiler": compiler} for compiler in order]
        assert not tuned(fill, x, "a", 0.0, candidates=candidates)[1]


def test_a_reference_in_python_is_asked_again_each_time_and_the_times_are_kept(cache):
    fill, x, wanted = kj.inline(FILL).fill, np.zeros(1, "float32"), [1]
    found = []
    for wanted[0] in (1, 2, 1):
        found.append(tuned(fill, x, "a", 0.0, reference=lambda *_: np.float32(wanted))[0])
    assert found == [1, 2, 1]
    best = kj.tune(fill, ONE_AND_TWO[:1], x, "a", 0.0, reference=lambda *_: np.float32([1]), quiet=True)
    assert not best.cached
    assert tuned(fill, x, "a", 0.0, candidates=ONE_AND_TWO[:1], reference=lambda *_: np.float32([1])) == (1, True)


def test_a_header_that_only_a_losing_candidate_reads_counts(project, cache):
    source = '#ifdef OTHER\n#include "other.h"\n#else\n#define WAIT 50000\n#endif\n#include <unistd.h>\nvoid f(float* x) { usleep(WAIT); *x = 1; }'
    candidates, winners = [{}, {"defines": {"OTHER": 1}}], []
    for text in ("#error", "#define WAIT 200000", "#define WAIT 0"):
        f = kj.load(write(project, {"f.cpp": source, "other.h": text})).f
        best = kj.tune(f, candidates, np.zeros(1, "float32"), repeat=1, quiet=True)
        winners.append((candidates.index(best.candidate), best.cached))
    assert winners == [(0, False), (0, False), (1, False)]
