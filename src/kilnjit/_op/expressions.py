"""Parses an operator's integer expressions, such as "cdiv(n, 256)", into trees of Nodes. `eval` is never used."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import NamedTuple, NoReturn

from kilnjit.errors import ArgumentError, suggestion

INT64 = range(-(2**63), 2**63)
MAX_LENGTH = 1000  # In characters.
MAX_DEPTH = 100  # Maximum nesting of operations, counted after names from `values=` have been expanded.
MAX_ALIGNMENT = 256
OF_ARRAY = ("numel", "itemsize", "stride", "alignment")  # These operations take an array's name.

_BINARY: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
}
# How each function is called, for error messages.
_FUNCTIONS = {
    "cdiv": "cdiv(a, b)",
    "min": "min(a, b, ...)",
    "max": "max(a, b, ...)",
    "bucket": "bucket(n)",
    "numel": "numel(x), with an array's name",
    "itemsize": "itemsize(x), with an array's name",
    "stride": "stride(x, 0), with an array's name and the number of an axis",
    "aligned": f"aligned(x, 16), with an array's name and a power of two up to {MAX_ALIGNMENT}",
    "constant": 'constant("kTile"), with C++ in quotes',
}


class Node(NamedTuple):
    """One operation of an expression.

    `operation` is a binary operator, "==", "<", "and", "or", "if", "cdiv", "min", "max", "bucket", or a leaf:

    - "number": a literal, stored in `number`.
    - Any of OF_ARRAY: a property of the array `name`. For "stride", `number` is the axis. "alignment" is in bytes.
    - "constant": a C++ constant expression, stored in `name`.
    - "name": any other identifier.

    resolver.py later replaces each "itemsize" and "constant" by a number, and sets `position` to each array's index.
    It turns a "name" into a "slot" (a per-call value at `position`), or a "named" node whose operand defines it.
    """

    operation: str
    operands: tuple[Node, ...] = ()
    number: int = 0
    name: str = ""
    position: int = 0

    def walk(self) -> Iterator[Node]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


class Expression(NamedTuple):
    node: Node
    text: str
    place: str  # For messages: the argument of `kilnjit.op` that holds the expression, such as "grid=".

    @property
    def depends_on_call(self) -> bool:
        """Say whether a resolved expression uses the arrays or the integers of a call."""
        return any(node.operation in ("slot", "numel", "stride", "alignment") for node in self.node.walk())

    def error(self, problem: str) -> ArgumentError:
        return ArgumentError(f"in {self.place} {self.text!r}: {problem}")


def number(value: int) -> Node:
    return Node("number", number=value)


def parse(text: str, place: str) -> Expression:
    parsed = parse_each(text, place)
    if not isinstance(parsed, Expression):
        raise ArgumentError(f"in {place} {text!r}: one number is needed here, but this is a tuple.")
    return parsed


def parse_each(text: str, place: str) -> Expression | list[Expression]:
    """Parse one expression, or a list if the text is a tuple."""
    if len(text) > MAX_LENGTH:
        raise ArgumentError(f"in {place}: an expression may have {MAX_LENGTH} characters, but one has {len(text)}.")
    whole = Expression(number(0), text, place)
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        advice = " Write Python's operators, such as `and` for &&." if {"&&", "||", "?"} & set(text.split()) else ""
        raise whole.error(f"this is not an expression: {getattr(error, 'msg', error)}.{advice}") from None
    parser = _Parser(whole)
    if isinstance(tree, ast.Tuple) and tree.elts:
        return [Expression(parser.node(item, 0), ast.unparse(item), place) for item in tree.elts]
    return whole._replace(node=parser.node(tree, 0))


def _negated(node: Node) -> Node:
    return Node("==", (node, number(0)))


def _folded(operation: str, operands: list[Node]) -> Node:
    return functools.reduce(lambda left, right: Node(operation, (left, right)), operands)


class _Parser:
    def __init__(self, whole: Expression) -> None:
        self._whole = whole

    def node(self, tree: ast.expr, depth: int) -> Node:
        if depth > MAX_DEPTH:
            raise self._whole.error(f"its operations are nested more than {MAX_DEPTH} deep.")
        inner = functools.partial(self.node, depth=depth + 1)
        match tree:
            case ast.Constant(value=int(value)):
                if value not in INT64:
                    raise self._whole.error(f"{value} does not fit in 64 bits.")
                return number(int(value))
            case ast.Name(id=name):
                return Node("name", name=name)
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _BINARY:
                return Node(_BINARY[type(operator)], (inner(left), inner(right)))
            case ast.BinOp(op=ast.Div()):
                raise self._whole.error("expressions have only integers. Use // or cdiv(a, b) to divide.")
            case ast.UnaryOp(op=operator, operand=operand):
                return self._unary(operator, inner(operand))
            case ast.BoolOp(op=operator, values=values):
                return _folded("and" if isinstance(operator, ast.And) else "or", list(map(inner, values)))
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                return Node("if", (inner(test), inner(body), inner(otherwise)))
            case ast.Compare(left=left, ops=operators, comparators=others):
                links = zip([left, *others], operators, others, strict=False)
                return _folded("and", [self._comparison(*link, depth + 1) for link in links])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]):
                return self._call(name, arguments, depth + 1)
        self._refuse(tree)

    def _refuse(self, tree: ast.AST) -> NoReturn:
        raise self._whole.error(f"{ast.unparse(tree)} is not integer arithmetic on names and numbers.")

    def _unary(self, operator: ast.unaryop, operand: Node) -> Node:
        if isinstance(operator, ast.Not):
            return _negated(operand)
        if isinstance(operator, ast.Invert):
            return Node("^", (operand, number(-1)))
        return Node("-", (number(0), operand)) if isinstance(operator, ast.USub) else operand

    def _comparison(self, left_tree: ast.expr, operator: ast.cmpop, right_tree: ast.expr, depth: int) -> Node:
        left = self.node(left_tree, depth)
        if isinstance(operator, ast.In | ast.NotIn) and isinstance(right_tree, ast.Tuple | ast.List | ast.Set):
            matches = [Node("==", (left, self.node(item, depth))) for item in right_tree.elts]
            is_among = _folded("or", matches or [number(0)])
            return is_among if isinstance(operator, ast.In) else _negated(is_among)
        right = self.node(right_tree, depth)
        match operator:
            case ast.Eq():
                return Node("==", (left, right))
            case ast.NotEq():
                return _negated(Node("==", (left, right)))
            case ast.Lt():
                return Node("<", (left, right))
            case ast.Gt():
                return Node("<", (right, left))
            case ast.LtE():
                return _negated(Node("<", (right, left)))
            case ast.GtE():
                return _negated(Node("<", (left, right)))
        self._refuse(ast.Compare(left_tree, [operator], [right_tree]))

    def _call(self, function: str, arguments: list[ast.expr], depth: int) -> Node:
        if function not in _FUNCTIONS:
            advice = suggestion(function, _FUNCTIONS) or f" The functions are {', '.join(_FUNCTIONS)}."
            raise self._whole.error(f"there is no function {function!r}.{advice}")
        match function, arguments:
            case ("cdiv", [_, _]) | ("bucket", [_]):
                return Node(function, tuple(self.node(argument, depth) for argument in arguments))
            case "min" | "max", [_, _, *_]:
                return _folded(function, [self.node(argument, depth) for argument in arguments])
            case "numel" | "itemsize", [ast.Name(id=name)]:
                return Node(function, name=name)
            case "stride", [ast.Name(id=name), ast.Constant(value=int(axis))]:
                return Node(function, name=name, number=axis)
            case "stride", [ast.Name(id=name), ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(axis)))]:
                return Node(function, name=name, number=-axis)
            case "aligned", [_, ast.Constant(value=int(size))] if not size or MAX_ALIGNMENT % size:
                pass  # The size is not a power of two up to MAX_ALIGNMENT, so raise the usage error below.
            case "aligned", [ast.Name(id=name), size_tree]:
                remainder = Node("%", (Node("alignment", name=name), self.node(size_tree, depth)))
                return Node("==", (remainder, number(0)))
            case "constant", [ast.Constant(value=str(text))]:
                return Node(function, name=text)
        raise self._whole.error(f"{function} is called as {_FUNCTIONS[function]}.")
