"""Resolves the names in an operator's expressions, once the dtypes and the device are known."""

from __future__ import annotations

from collections.abc import Mapping

from kilnjit._api import queries
from kilnjit._api.program import Program
from kilnjit._api.prototypes import CppText
from kilnjit._cpp import templates
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._op import expressions
from kilnjit._op.expressions import INT64, MAX_ALIGNMENT, MAX_DEPTH, Expression, Node
from kilnjit._op.roles import SMS, Roles
from kilnjit._op.rules import ABSENT

_MAX_NODES = 10_000  # Maximum operations in an expression, counted after names from `values=` have been expanded.


class Resolver:
    def __init__(
        self, program: Program, roles: Roles, device: int, dtypes: Mapping[str, str], arguments: Mapping[str, str]
    ) -> None:
        """`dtypes` holds the array dtypes known so far. `arguments` holds the template arguments, as C++ text."""
        self._program = program
        self._roles = roles
        self._device = device
        self._dtypes = dtypes
        self._arguments = arguments
        self._node_count = 0

    def resolve(self, expression: Expression) -> Expression:
        self._node_count = 0
        return expression._replace(node=self._node(expression.node, expression, (), 0))

    def resolve_name(self, name: str, place: str) -> Expression:
        value = self._roles.values.get(name)
        return self.resolve(
            value if isinstance(value, Expression) else Expression(Node("name", name=name), name, place)
        )

    def needs_compiler(self, expression: Expression) -> bool:
        """Say whether an expression needs a C++ constant or an unknown output dtype, directly or through `values=`."""
        for node in self._roles.nodes_behind([expression]):
            is_cpp_text = node.operation == "name" and isinstance(self._roles.values.get(node.name), CppText)
            has_unknown_dtype = node.operation == "itemsize" and self._array_name(node) not in self._dtypes
            if node.operation == "constant" or is_cpp_text or has_unknown_dtype:
                return True
        return False

    def constant(self, text: str, expression: Expression) -> object:
        """Evaluate the C++ constant expression `text`, which may refer to template parameters."""
        parameters = self._roles.template_parameters
        for name in templates.names_in(text):
            if name in parameters and name not in self._arguments:
                raise expression.error(f"the constant uses {name}, which is not known yet. Give it in values=.")
        # Parenthesise negative values, so that "4-N" with N = -1 does not become "4--1".
        spelled = {name: f"({text})" if text[0] == "-" else text for name, text in self._arguments.items()}
        return queries.constant(self._program, templates.substitute(text, spelled))

    def _node(self, node: Node, whole: Expression, within: tuple[str, ...], depth: int) -> Node:
        """Resolve one node of `whole`. `within` lists the `values=` names being expanded, to detect a cycle."""
        self._node_count += 1
        if depth > MAX_DEPTH or self._node_count > _MAX_NODES:
            raise whole.error(f"with values= expanded, it has over {_MAX_NODES} operations or {MAX_DEPTH} levels.")
        match node.operation:
            case "name":
                return self._name(node.name, whole, within, depth)
            case "alignment" if self._dtypes.get(self._array_name(node)) == ABSENT:
                return expressions.number(MAX_ALIGNMENT)
            case "numel" | "stride" | "itemsize" if self._dtypes.get(self._array_name(node)) == ABSENT:
                return expressions.number(0)
            case "numel" | "stride" | "alignment":
                position = self._roles.spec.position_of(node.name)
                assert position is not None
                return node._replace(position=position)
            case "itemsize":
                return _named(f"itemsize({node.name})", self._itemsize(node, whole))
            case "constant":
                return _named(f"constant({node.name!r})", self._integer_constant(node.name, whole))
        return node._replace(operands=tuple(self._node(item, whole, within, depth + 1) for item in node.operands))

    def _name(self, name: str, whole: Expression, within: tuple[str, ...], depth: int) -> Node:
        if name in self._roles.slots:
            return Node("slot", name=name, position=self._roles.slots.index(name))
        if name in within:
            raise whole.error(f"the value of {name} depends on itself.")
        value = self._roles.values.get(name)
        if isinstance(value, Expression):
            return Node("named", (self._node(value.node, whole, (*within, name), depth + 1),), name=name)
        if isinstance(value, CppText):
            return _named(name, self._integer_constant(value, whole))
        assert name == SMS
        count = self._roles.green_sms or self._program.platform.multiprocessor_count(self._device)
        if count is None:
            raise whole.error("sms counts the multiprocessors of a GPU, but this operator does not run on one.")
        return _named(name, count)

    def _array_name(self, node: Node) -> str:
        position = self._roles.spec.position_of(node.name)
        assert position is not None
        return self._roles.spec.arrays[position].name

    def _itemsize(self, node: Node, whole: Expression) -> int:
        size = DTYPE_SIZES.get(self._dtypes.get(self._array_name(node), ""))
        if not size:
            raise whole.error(f"the item size of {node.name} is not known here.")
        return size

    def _integer_constant(self, text: str, whole: Expression) -> int:
        value = self.constant(text, whole)
        if not isinstance(value, int) or value not in INT64:
            raise whole.error(f"{text} is {value!r}, but expressions have only integers of 64 bits.")
        return int(value)


def _named(name: str, value: int) -> Node:
    return Node("named", (expressions.number(value),), name=name)
