"""The brackets and lists that every scan of C++ relies on."""

import pytest

from kilnjit._cpp import tokens


@pytest.mark.parametrize("group", ["(a, (b), c < d)", "{ { ( } }", "[i[0]]", "<a<b>, (1 > 2), x[1 < 2]>"])
def test_a_bracket_finds_its_partner_in_both_directions(group):
    code = f"f{group} + g{group}"
    assert tokens.find_closing(code, 1) == len(group)
    assert tokens.find_closing(list(code), 1) == len(group)
    assert tokens.find_opening(code, len(code) - 1) == len(code) - len(group)


@pytest.mark.parametrize("code", ["((a)", "<a, (b>)", "{"])
def test_an_unclosed_bracket_runs_to_the_end(code):
    assert tokens.find_closing(code, 0) == len(code)


@pytest.mark.parametrize(
    ("text", "items"),
    [
        (" ", []),
        ("a,", ["a", ""]),
        ("pair<a, b>, f(1, 2), {3, 4}", ["pair<a, b>", "f(1, 2)", "{3, 4}"]),
        ("1 << 2, p->x, a <= b, (a > b)", ["1 << 2", "p->x", "a <= b", "(a > b)"]),
        ("a, b), c", ["a", "b), c"]),
    ],
)
def test_a_list_is_split_only_outside_brackets(text, items):
    assert tokens.split(text) == items


def test_angle_brackets_can_be_read_as_comparisons():
    assert tokens.split("a < b, c > d", counts_angles=False) == ["a < b", "c > d"]


def test_masking_keeps_offsets_and_lines():
    assert tokens.masked("f(\"(\", /*\n*/ 1'000, ')')") == "f(   ,   \n   1'000,    )"
