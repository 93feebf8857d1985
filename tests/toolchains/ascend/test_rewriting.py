"""The simulator's two passes over text, which need no headers."""

import pytest

import kilnjit as kj
from kilnjit._toolchains.ascend.simulator import guards, launches


@pytest.mark.parametrize(
    ("before", "callee"),
    [
        ("", "k"),
        ("else ", "::ns::k<a<b>, (1 > 2)>"),
        ("if (a < b) ", "k<'>'> "),
        ("if (a) ", "(*pointer)"),
        ("; ", "self->table[i + 1]"),
    ],
)
def test_the_whole_callee_and_nothing_more_is_wrapped(before, callee):
    rewritten = launches.rewrite(f'{before}{callee}<<<f(n >> 1),\n nullptr, s>>>\n(x, ">>>(");')
    head = f"{before}::kilnjit_simulator::launch([&](auto... kj_arguments) {{ {callee}(kj_arguments...); }}, "
    assert rewritten == head + '::kilnjit_simulator::Blocks(f(n >> 1),\n nullptr, s), \nx, ">>>(");'


def test_what_only_looks_like_a_launch_is_left():
    text = 'friend S& operator<<<T>(S&); const char* s = R"(k<<<1>>>())";\n# 3 "a<<<b"\n'
    assert launches.rewrite(text) == text
    with pytest.raises(kj.CompileError, match="not of the form"):
        launches.rewrite("k<<<1, 2; f();")


def choose(text, *dead_lines):
    every = range(1, text.count("\n") + 2)
    return guards.choose(
        {"k.cpp": text}, [{("k.cpp", line): "" for line in every if line not in dead} for dead in dead_lines]
    )


def test_a_placeholder_for_the_host_pass_is_no_kernel():
    text = (
        "#if __CCE_AICORE__ == 310\n__global__ void k(int* x) { run(x); }\n#else\n__global__ void k(int* x) {}\n#endif"
    )
    with pytest.raises(kj.CompileError, match=r"k\.cpp:2: its #if conditions leave k nothing"):
        choose(text, {2})
    assert choose(text, {4}) == 0


def test_extras_for_other_chips_and_other_conditions_are_fine():
    assert choose("void k() {\n#ifdef __DAV_C310__\nextra();\n#endif\nrun();\n}", {3}) == 0
    assert choose("void fence() {\n#ifdef __DAV_C310__\nmem_bar();\n#else\npipe_barrier(0);\n#endif\n}", {3}) == 0
    assert choose("void log() {\n#ifdef DEBUG\nprint();\n#endif\n}", {3}) == 0
    assert choose("#ifdef __DAV_C310__\nvoid other() { run(); }\n#endif", {2}) == 0


def test_an_early_return_for_this_chip_is_refused():
    with pytest.raises(kj.CompileError, match="nothing to do"):
        choose("void k() {\n#if __CCE_AICORE__ != 310\nreturn;\n#endif\nrun();\n}", set())
