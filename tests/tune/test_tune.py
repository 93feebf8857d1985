"""`tune`, on host functions that sleep for as long as their candidate says."""

import json
import sys
import threading

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._tune import reference_state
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


def test_so_is_a_reference_whose_helper_or_variable_has_changed(source):
    bump, x, module = kj.load(source).bump, np.ones(4, "float32"), {"np": np}
    exec("def reference(x, n): return np.float32([helper(i) for i in range(n)])", module)

    def tuned(change, **keywords):
        exec(change, module)
        best = kj.tune(bump, [WRONG, QUICK], x, 4, reference=module["reference"], repeat=1, **keywords)
        return best.candidate, best.cached

    assert tuned("def helper(i): return 3") == (QUICK, False)
    assert tuned("extra = [0, 0, 1, 0]\ndef helper(i): return 3 + extra[i]") == (WRONG, False)
    assert [tuned("extra[2] = 0"), tuned(""), tuned("", again=True)] == [(QUICK, False), (QUICK, True), (QUICK, False)]


MODULE = """
import enum, functools, time, torch, numpy as np
t, scale, dtype, axes, mode = time.time_ns(), np.float32(2), torch.half, {"a", "b"}, enum.Enum("Mode", "A B").A
weights = torch.rand(3)

@functools.cache
def helper(): return scale + 1

def make(big):
    if big: table = 1
    @torch.no_grad()
    def reference(x): return [x.t().to(dtype) * helper() * weights for _ in axes] if mode else table + reference(x)
    return reference
reference = make(False)
"""


def test_a_references_identity_changes_with_what_it_computes_and_nothing_else():
    def identity(text):
        exec(text, module := {"__name__": "users"})
        return json.dumps(reference_state.Reference(module["reference"], ()).code)

    assert identity(MODULE) == identity("\n\n" + MODULE)
    edits = [
        ("32(2)", "32(3)"),
        ("scale + 1", "scale - 1"),
        ("torch.half", "torch.float"),
        ('"b"', '"c"'),
        (").A", ").B"),
    ]
    assert len({identity(MODULE), *(identity(MODULE.replace(*edit)) for edit in edits)}) == 1 + len(edits)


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
    said = cli("tune", folder, "--template", 150, "--template", 0, "-D", "FAULT=0,1", "--repeat", 1).splitlines()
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


def test_a_native_references_source_and_headers_are_in_the_key(project, cache):
    fill, x = kj.inline(FILL).fill, np.zeros(1, "float32")
    source = '#include "v.h"\nvoid ref(float* x, const char*, float) { *x = V + %d; }'
    results = []
    for in_source, in_header in ((0, 1), (0, 1), (1, 1), (1, 0)):
        lib = kj.load(write(project, {"ref.cpp": source % in_source, "v.h": f"#define V {in_header}"}))
        results.append(
            [tuned(fill, x, "a", 0.0, reference=each) for each in (lib.ref, lambda *args, lib=lib: lib.ref(*args))]
        )
    assert results == [[outcome] * 2 for outcome in ((1, False), (1, True), (2, False), (1, False))]


class Setter:
    def __init__(self, value):
        self.value = value

    def run(self, x, *rest):
        x[:] = self.value

    __call__ = run


@pytest.mark.parametrize("make", [Setter, lambda value: Setter(value).run, lambda value: Setter(np.full(1, value))])
def test_the_objects_and_arrays_of_a_reference_are_in_the_key(cache, make):
    fill, x = kj.inline(FILL).fill, np.zeros(1, "float32")
    assert [tuned(fill, x, "a", 0.0, reference=make(value)) for value in (1, 2, 1)] == [
        (1, False),
        (2, False),
        (1, True),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "class C:\n    w = [VALUE]\ndef reference(x): return C.w[0]",
        "class C:\n    w = np.full(1, VALUE)\ndef reference(x): return C.w[0]",
        "class C:\n    @functools.cached_property\n    def w(self): return VALUE\ndef reference(x): return C().w",
        "class C:\n    @staticmethod\n    @functools.cache\n    def w(): return VALUE\ndef reference(x): return C.w()",
        "class E(enum.Enum):\n    A = 0\n    def w(self): return VALUE\ndef reference(x, e=E.A): return e.w()",
        "class P(typing.NamedTuple):\n    def w(self): return VALUE\ndef reference(x, p=P()): return p.w()",
        "def reference(x): return reference.w\nreference.w = VALUE",
        "w = np.vectorize(lambda v: VALUE)\ndef reference(x): return w(x)",
        "sibling.K = VALUE\ndef reference(x): return sibling.w()",
        "sibling.K = VALUE\nw = sibling.w\ndef reference(x): return w()",
    ],
)
def test_a_references_state_has_all_that_it_reaches_in_the_users_modules(project, monkeypatch, text):
    write(project, {"sibling.py": "def w(): return K"})
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "sibling", raising=False)

    def identity(value):
        imports = "import enum, functools, typing, sibling, numpy as np\n"
        exec(imports + text.replace("VALUE", value), module := {"__name__": "users"})
        found = reference_state.Reference(module["reference"], ())
        assert not found.unreadable
        return json.dumps([found.code, found.state])

    assert identity("1") == identity("1") != identity("2")


@pytest.mark.parametrize(
    ("line", "is_unreadable"), [("import tests", True), ("from . import a", True), ("import numpy", False)]
)
def test_a_reference_that_imports_the_users_code_cannot_be_compared(line, is_unreadable):
    exec(f"def reference(x):\n    {line}", module := {"__name__": "users"})
    assert bool(reference_state.Reference(module["reference"], ()).unreadable) == is_unreadable


def test_a_module_that_was_loaded_by_its_path_counts_as_the_users():
    def state(value):
        exec(f"K = {value}\ndef w(): return K", helper := {"__name__": "in_no_table_of_modules"})
        exec("def reference(x): return w()", module := {"__name__": "users", "w": helper["w"]})
        return reference_state.Reference(module["reference"], ()).state

    assert state(1) == state(1) != state(2)


def test_a_choice_is_not_stored_if_its_reference_cannot_be_compared(cache):
    reference = Setter(1)
    reference.lock = threading.Lock()
    with pytest.warns(RuntimeWarning, match="is not stored, since the reference uses a lock"):
        assert tuned(kj.inline(FILL).fill, np.zeros(1, "float32"), "a", 0.0, reference=reference) == (1, False)
    assert not (cache / "choices").exists()


def test_a_header_that_only_a_losing_candidate_reads_counts(project, cache):
    source = '#ifdef OTHER\n#include "other.h"\n#else\n#define WAIT 50000\n#endif\n#include <unistd.h>\nvoid f(float* x) { usleep(WAIT); *x = 1; }'
    candidates, winners = [{}, {"defines": {"OTHER": 1}}], []
    for text in ("#error", "#define WAIT 200000", "#define WAIT 0"):
        f = kj.load(write(project, {"f.cpp": source, "other.h": text})).f
        best = kj.tune(f, candidates, np.zeros(1, "float32"), repeat=1, quiet=True)
        winners.append((candidates.index(best.candidate), best.cached))
    assert winners == [(0, False), (0, False), (1, False)]
