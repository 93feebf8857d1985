"""Reads a function's name, result and parameters from the tokens of its head.

A head is the part of a declaration that comes before its body or its semicolon. `scan.py` finds the heads in a source.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Set
from typing import NamedTuple

from kilnjit._cpp.tokens import find_closing, find_separator, top_level

# These words are followed by parentheses, but do not name a function.
_OPERATORS_AND_ATTRIBUTES = frozenset(
    "__attribute__ __launch_bounds__ __cluster_dims__ __maxnreg__ __block_size__ __align__ __declspec alignas decltype "
    "noexcept throw requires static_assert _Static_assert __typeof__ typeof asm __asm__ sizeof _Pragma".split()
)
_AI_CORE_SPECIFIERS = frozenset("AICORE __aicore__ aicore __tf__ PTO_INTERNAL PTO_INST".split())
_QUALIFIERS = frozenset("const volatile struct class union enum typename restrict __restrict __restrict__".split())
_TYPE_WORDS = frozenset(
    "void bool _Bool char short int long signed unsigned float double auto wchar_t _Complex".split()
)
_TYPE_ATTRIBUTES = frozenset(("vector_size", "__vector_size__", "mode", "__mode__"))  # These change a type.
_NOT_FUNCTION_NAMES = _OPERATORS_AND_ATTRIBUTES | _TYPE_WORDS
_NOT_PARAMETER_NAMES = _QUALIFIERS | _NOT_FUNCTION_NAMES
_PLAIN_RESULT_WORDS = _TYPE_WORDS | _QUALIFIERS | {"__host__", "cudaError_t"}
# Matches "at::IntArrayRef" and "Tensor", but not "c10::Half" or "Tensor<float, 2>".
_TORCH_TYPE = r"\b(torch|at|c10)::(?!Half|BFloat16|complex|Float8)|\bTensor\b(?!<)"
# Matches every space in "vector < int > &", and none in "unsigned int".
_NEEDLESS_SPACE = r"(?<=[(<\[:]) | (?=[*&,<>()\[\]:])"


class DeclaredParameter(NamedTuple):
    type: str  # The type as it is written, without the parameter's name.
    name: str | None
    has_default: bool = False


class Declaration(NamedTuple):
    name: str  # The name includes the namespaces.
    scope: tuple[str, ...]
    parameters: tuple[DeclaredParameter, ...]
    result: str
    # Where the function runs: "kernel", "device" or "host". A trailing "?" marks a guess based on a macro's name.
    space: str
    template: bool
    defined: bool
    helper: bool  # The function is static or inline.
    member: bool  # The function may belong to a class.
    conditions: tuple[str, ...]  # The #if, #elif and #else lines that lead to the declaration.
    certain: bool  # Only include guards enclose the declaration, so the preprocessor cannot skip it.
    has_directive: bool  # The parameter list contains a directive, which may change the number of parameters.
    is_anonymous: bool = False  # In an anonymous namespace, so `name` may resolve to a different function.
    span: tuple[int, int] = (0, 0)  # The offsets of the head in `tokens.code_of(source)`.

    @property
    def has_plain_result(self) -> bool:
        """Say whether the result type has only known words. An unknown word may be a macro for __global__."""
        return set(re.findall(r"\w+", self.result)) <= _PLAIN_RESULT_WORDS

    @property
    def uses_torch(self) -> bool:
        """Say whether the function takes or returns one of torch's own types, other than its number types."""
        return bool(re.search(_TORCH_TYPE, f"{self.result}, {self.types}"))

    @property
    def types(self) -> str:
        return ", ".join(parameter.type for parameter in self.parameters)

    def is_spelled_as(self, overload: str) -> bool:
        return self.types.replace(" ", "") == overload.replace(" ", "")


class Head(NamedTuple):
    specifiers: list[str]  # All the tokens before the name, including the result type.
    name_parts: list[str]  # For ns::f, these are "ns" and "f".
    parameter_tokens: list[str]  # The tokens between the parentheses.

    @property
    def is_template(self) -> bool:
        return "template" in self.specifiers or "auto" in self.parameter_tokens

    @property
    def is_static_or_inline(self) -> bool:
        return "static" in self.specifiers or "inline" in self.specifiers

    def may_be_member(self, namespaces: Set[str], classes: Set[str]) -> bool:
        """Say whether the name is qualified by a class. An unknown qualifier counts as a class unless in lower case."""
        if len(self.name_parts) < 2:
            return False
        qualifier = self.name_parts[-2]
        if qualifier in namespaces:
            return False
        return qualifier in classes or not qualifier.islower()

    def result(self) -> str:
        return _join([token for token in self.specifiers if token not in ("static", "inline", "extern", '"')])

    def parameters(self) -> tuple[DeclaredParameter, ...]:
        if self.parameter_tokens in ([], ["void"]):
            return ()
        parameters = []
        for declared, default in _split_parameters(self.parameter_tokens):
            parameter = _parse_parameter(self.parameter_tokens[declared.start : declared.stop])
            parameters.append(parameter._replace(has_default=True) if default else parameter)
        return tuple(parameters)

    def default_tokens(self) -> list[range]:
        """Return the token range of each parameter's default value, as indices into the whole head."""
        first = len(self.specifiers) + 2 * len(self.name_parts)  # Each part of the name is followed by "::" or "(".
        defaults = [default for _, default in _split_parameters(self.parameter_tokens)]
        return [range(first + default.start, first + default.stop) for default in defaults]

    def template_tokens(self) -> range:
        """Return the indices of the tokens between the angle brackets that follow `template`."""
        if "template" not in self.specifiers:
            return range(0)
        opening = self.specifiers.index("template") + 1
        if self.specifiers[opening : opening + 1] != ["<"]:  # An explicit instantiation has no parameters.
            return range(0)
        return range(opening + 1, find_closing(self.specifiers, opening))

    def execution_space(self) -> str:
        """Return the value for `Declaration.space`."""
        specifiers = self.specifiers
        if "__global__" in specifiers:
            return "kernel"
        if _AI_CORE_SPECIFIERS.intersection(specifiers):
            return "device"
        if "__device__" in specifiers and "__host__" not in specifiers:
            return "device"
        macros = " ".join(word for word in specifiers if word.isupper())
        if re.search("GLOBAL|KERNEL", macros) or "__launch_bounds__" in specifiers:
            return "kernel?"
        if "DEVICE" in macros and "HOST" not in macros:
            return "device?"
        return "host"


def split_head(tokens: list[str]) -> Head | None:
    """Return None if the tokens do not declare a function."""
    if "(" not in tokens:
        return None
    # Parse explicit specialisations too, because their parameter names may differ from the primary template's.
    if tokens[:3] == ["template", "<", ">"]:
        tokens = tokens[:3] + _without_template_arguments(tokens[3:])
    opening = _find_parameter_list(tokens)
    if opening is None or {"typedef", "using", "operator"} & set(tokens[:opening]):
        return None
    name_start = opening - 1
    while name_start >= 2 and tokens[name_start - 1] == "::":
        qualifier = tokens[name_start - 2]
        if not qualifier.isidentifier() or qualifier in _TYPE_WORDS:
            break
        name_start -= 2
    specifiers = tokens[:name_start]
    # A head with no result type belongs to a macro that takes a body, or to a constructor or destructor.
    if not specifiers or specifiers[-1] in ("~", "::"):
        return None
    if specifiers[0] == "struct" and tokens[-1] != ")":  # As in `struct ALIGN(16) S`.
        return None
    name_parts = tokens[name_start:opening:2]  # Every second token is a "::".
    return Head(specifiers, name_parts, tokens[opening + 1 : find_closing(tokens, opening)])


def _without_template_arguments(tokens: list[str]) -> list[str]:
    """Remove the template arguments that come just before a parenthesis, so that `f<int>(x)` becomes `f(x)`."""
    for before, after in itertools.pairwise(top_level(tokens, 0, ["<"])):
        if tokens[before] == "<" and tokens[after] == "(":
            return tokens[:before] + tokens[after:]
    return tokens


def _find_parameter_list(tokens: list[str]) -> int | None:
    """Return the index of the parenthesis that opens the parameter list, or None if there is no such list.

    The list follows the function's name. Apart from attributes, the name is the last identifier that precedes a "(".
    An identifier in capitals is probably a macro, so it is chosen only as a last resort.
    """
    candidates = []
    for index in top_level(tokens, 0, ("(", "<", "[[")):
        if tokens[index] == "=":  # A variable.
            return None
        if tokens[index] in (":", "->"):
            break
        if tokens[index] == "(" and index > 0:
            name = tokens[index - 1]
            if name.isidentifier() and name not in _NOT_FUNCTION_NAMES:
                candidates.append(index)
    not_macros = [opening for opening in candidates if not tokens[opening - 1].isupper()]
    return max(not_macros or candidates, default=None)


def _split_parameters(tokens: list[str]) -> list[tuple[range, range]]:
    """Return two token ranges for each parameter: its declaration and its default value."""
    parameters: list[tuple[range, range]] = []
    start = 0
    while start <= len(tokens):
        end = find_separator(tokens, start, (",", "="))
        if tokens[end : end + 1] == ["="]:
            equals = end
            end = find_separator(tokens, equals, [","], counts_angles=False)  # In a value, < may be a comparison.
            parameters.append((range(start, equals), range(equals + 1, end)))
        elif parameters and parameters[-1][1] and ">" in tokens[start:end]:
            # The last comma was among the template arguments of a default value, as in `= f<1, 2>()`.
            declared, default = parameters.pop()
            parameters.append((declared, range(default.start, end)))
        else:
            parameters.append((range(start, end), range(0)))
        start = end + 1
    return parameters


def _parse_parameter(tokens: list[str]) -> DeclaredParameter:
    tokens = _without_attributes(tokens)
    tokens = [token for token in tokens if token not in ("__grid_constant__", "register")]
    index = _name_position(tokens)
    has_name = (
        index > 0
        and tokens[index].isidentifier()
        and tokens[index] not in _NOT_PARAMETER_NAMES
        and tokens[index - 1] != "::"
        and not set(tokens[:index]) <= _QUALIFIERS
    )
    if not has_name:
        return DeclaredParameter(_join(tokens), None)
    return DeclaredParameter(_join(tokens[:index] + tokens[index + 1 :]), tokens[index])


def _without_attributes(tokens: list[str]) -> list[str]:
    """Drop attributes such as [[maybe_unused]], which would not compile where generated code repeats the type."""
    if "[[" not in tokens and "__attribute__" not in tokens:
        return tokens
    kept = []
    index = 0
    while index < len(tokens):
        if tokens[index] == "[[" and "]" in tokens[index:]:
            index = find_closing(tokens, index) + 2  # `]]` is two tokens.
        elif tokens[index : index + 2] == ["__attribute__", "("] and not _TYPE_ATTRIBUTES.intersection(tokens):
            index = find_closing(tokens, index + 1) + 1
        else:
            kept.append(tokens[index])
            index += 1
    return kept


def _name_position(tokens: list[str]) -> int:
    """Return the index where the parameter's name would be. The caller checks whether that token is a name."""
    suffixes = (index for index, token in enumerate(tokens) if token in ("[", "__attribute__"))
    last = next(suffixes, len(tokens)) - 1
    if "(" not in tokens[1:last]:
        return last
    # In float (*rows)[4] and in int (*f)(), the name is within the parentheses.
    opening = tokens.index("(", 1)
    closing = find_closing(tokens, opening)
    is_declarator = tokens[opening + 1] in ("*", "&") and tokens[closing + 1 : closing + 2] in (["("], ["["])
    if is_declarator and "<" not in tokens[:opening] and tokens[opening - 1] not in _OPERATORS_AND_ATTRIBUTES:
        return closing - 1
    return last


def _join(tokens: list[str]) -> str:
    return re.sub(_NEEDLESS_SPACE, "", " ".join(tokens))
