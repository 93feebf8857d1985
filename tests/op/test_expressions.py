"""An operator's expressions mean what they mean in Python, in the call core and in Python's own evaluator alike."""

import ast
import random

import numpy as np
import pytest

import kilnjit as kj
from kilnjit._op.evaluation import Operand

LOW, HIGH = -(2**63), 2**63 - 1
EDGES = [0, 1, -1, 2, -2, 3, -7, 7, 62, 63, 64, 65, 2**31, -(2**31), 2**32 + 1, 2**62, -(2**62), HIGH, HIGH - 1, LOW]
BINARY = "+ - * // % ** << >> & | ^ == != < <= > >= and or".split()
FORMS = ["-{}", "+{}", "~{}", "not {}", "cdiv({}, {})", "min({}, {})", "max({}, {}, {})", "bucket({})"]
FORMS += ["{} if {} else {}", "{} < {} <= {}", "{} in ({}, {})", "{} not in ({},)"]


@pytest.fixture(scope="module")
def echo():
    return kj.inline("long echo(const char* x, long value, long a, long b, long c) { return value; }").echo


def random_expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["a", "b", "c", "a", "b", str(rng.randrange(70))])
    form = f"{{}} {rng.choice(BINARY)} {{}}" if rng.random() < 0.7 else rng.choice(FORMS)
    return "(" + form.format(*(random_expression(rng, depth - 1) for _ in range(3))) + ")"


def in_range(value):
    if not isinstance(value, int) or not LOW <= value <= HIGH:
        raise OverflowError
    return value


def small(count, base):
    """Spare Python a huge power or shift, which would overflow anyway."""
    if count > 200 and base not in (0, 1, -1):
        raise OverflowError
    return count


class CheckEachStep(ast.NodeTransformer):
    def visit_BinOp(self, node):
        left, right = (ast.unparse(self.visit(side)) for side in (node.left, node.right))
        text = (
            f"power({left}, {right})"
            if isinstance(node.op, ast.Pow)
            else ast.unparse(self.with_sides(node, left, right))
        )
        text = f"shift({left}, {right})" if isinstance(node.op, ast.LShift) else text
        return ast.parse(f"in_range({text})", mode="eval").body

    def with_sides(self, node, *sides):
        left, right = (ast.parse(side, mode="eval").body for side in sides)
        return ast.BinOp(left, node.op, right)

    def visit_UnaryOp(self, node):
        return ast.Call(ast.Name("in_range", ast.Load()), [self.generic_visit(node)], [])


FUNCTIONS = {
    "in_range": in_range,
    "power": lambda base, exponent: base ** small(exponent, base) if exponent >= 0 else None,
    "shift": lambda value, count: value << small(count, 2 * value) if value or count < 0 else 0,
    "cdiv": lambda a, b: in_range(-(-a // b)),
    "bucket": lambda n: in_range(1 << max(n - 1, 0).bit_length()),
}


def in_python(text, names):
    """Python's own answer, or None if it fails or a step leaves 64 bits."""
    code = ast.unparse(CheckEachStep().visit(ast.parse(text, mode="eval")))
    try:
        return int(eval(code, FUNCTIONS, names))
    except (ArithmeticError, ValueError):
        return None


def test_random_expressions_agree_with_python(echo):
    rng = random.Random(17)
    x = np.zeros(1, "int8")
    refusals = 0
    for _ in range(400):
        text = random_expression(rng, rng.randrange(1, 4))
        op = kj.op(echo, "x[1]", values={"value": text}, where=["1 or a or b or c"])
        family = op._family(("int8",), -1)
        rule = family.variant(()).arguments[1]
        for _ in range(12):
            names = {name: rng.choice(EDGES) if rng.random() < 0.5 else rng.randrange(-9, 10) for name in "abc"}
            wanted = in_python(text, names)
            if wanted is None:
                refusals += 1
                with pytest.raises(kj.ArgumentError, match=r"overflows 64 bits|divides by zero|negative"):
                    op(x, **names)
            else:
                assert op(x, **names) == wanted, (text, names)
                assert family.bind_shapes([Operand((1,))], list(names.values())).evaluate(rule.expression) == wanted
    assert 200 < refusals < 2400


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("-7 // 2", -4),
        ("-7 % 2", 1),
        ("7 % -2", -1),
        ("cdiv(-7, 2)", -3),
        ("bucket(5)", 8),
        ("bucket(8)", 8),
        ("0 and 1 // 0", 0),
    ],
)
def test_known_values(echo, text, wanted):
    assert kj.op(echo, "x[1]", values={"value": text})(b"x", 0, 0, 0) == wanted


def test_arrays_give_their_counts_strides_and_item_sizes(echo):
    x = np.zeros((4, 6), "int16")[:, :3]
    for text, wanted in (
        ("numel(x)", 12),
        ("itemsize(x)", 2),
        ("stride(x, 0)", 6),
        ("stride(x, -2) + stride(x, 1)", 7),
    ):
        assert kj.op(echo, "x[..., n]", values={"value": text})(x, 0, 0, 0) == wanted


def test_a_refusal_names_the_expression_and_its_values(echo):
    op = kj.op(echo, "x[n]", values={"value": "n // (a - 1)"})
    with pytest.raises(kj.ArgumentError) as error:
        op(b"abc", 1, 0, 0)
    assert str(error.value).endswith(
        "values['value'] 'n // (a - 1)' divides by zero, where n is 3, from x, and a is 1."
    )
