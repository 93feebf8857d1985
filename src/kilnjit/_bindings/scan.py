"""A quick look at a source for the names of its functions and their parameters.

All of this is a hint: types come from the compiler, and a wrong hint costs at most another compile. It is not a
grammar, because real kernels are declared through macros that grammars stumble on.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

# A comment or string that is never closed ends with the text or the line. Else each would be searched to the end.
NOISE = re.compile(
    r'//[^\n]*|/\*.*?(?:\*/|\Z)|\b(?:u8|[uUL])?R"([^()\s]{0,16})\(.*?(?:\)\1"|\Z)|"(?:\\.|[^"\\\n])*"?'
    r"|\b\d[\w']*|'(?:\\.|[^'\\\n]){1,10}'",
    re.S,
)
_TOKEN = re.compile(r"^[ \t]*#[^\n]*|\w+|::|->|\.\.\.|&&|\[\[|\S", re.M)
_BRACE = re.compile(r"^[ \t]*#[^\n]*|[{}]", re.M)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.M)
_NEXT_DEFINE = re.compile(r"\s*#[ \t]*define[ \t]+(\w+)")
# In a macro's body, a name that follows a type and comes before a parenthesis may be that of a function.
_DECLARED = re.compile(r"(?:\b(?!return\b|else\b|do\b)\w+\s|[*&>])[\s*&]{0,16}(?=(\w+)\s*\()")
_MAX_CONDITIONS = 256  # A function under more #if and #elif lines than this is bound only when it is asked for.
_NOT_NAMES = frozenset(
    "__attribute__ __launch_bounds__ __cluster_dims__ __maxnreg__ __block_size__ __align__ __declspec alignas decltype "
    "noexcept throw requires static_assert _Static_assert __typeof__ typeof asm __asm__ sizeof _Pragma".split()
)
_ON_AI_CORE = frozenset("AICORE __aicore__ aicore __tf__ PTO_INTERNAL PTO_INST".split())
_QUALIFIERS = frozenset("const volatile struct class union enum typename restrict __restrict __restrict__".split())
_TYPE_WORDS = frozenset(
    "void bool _Bool char short int long signed unsigned float double auto wchar_t _Complex".split()
)
_NOT_FUNCTIONS = _NOT_NAMES | _TYPE_WORDS


class Parameter(NamedTuple):
    type: str  # As written, without its name.
    name: str | None


class Declaration(NamedTuple):
    name: str  # With its namespaces.
    scope: tuple[str, ...]
    parameters: tuple[Parameter, ...]
    result: str
    space: str  # "kernel", "device" or "host"; with a "?" where only a macro's name suggests it.
    template: bool
    defined: bool
    helper: bool  # It is static or inline.
    member: bool  # It may belong to a class.
    conditions: tuple[str, ...]  # The #if lines that lead to it.
    certain: bool  # Only include guards enclose it.
    has_directive: bool  # A directive among its parameters may change their number.

    @property
    def has_plain_result(self) -> bool:
        """If not, a macro among its specifiers may hide __global__."""
        return set(re.findall(r"\w+", self.result)) <= _TYPE_WORDS | _QUALIFIERS | {"__host__", "cudaError_t"}

    @property
    def uses_torch(self) -> bool:
        """Whether it takes or returns torch's own types, apart from its numbers."""
        pattern = r"\b(torch|at|c10)::(?!Half|BFloat16|complex|Float8)|\bTensor\b(?!<)"
        return bool(re.search(pattern, f"{self.result}, {self.types}"))

    @property
    def types(self) -> str:
        return ", ".join(parameter.type for parameter in self.parameters)


def _blank(match: re.Match[str]) -> str:
    """Comments go, and so do strings and those characters that could be taken for code."""
    text = match[0]
    if text[0].isdigit() or (text[0] == "'" and text[1] not in "{}()#;,"):
        return text
    return " " if text[0] == "/" else '""'


def code_of(source: bytes) -> str:
    """The source without its comments and the contents of its strings."""
    text = source.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    return NOISE.sub(_blank, text.replace("\\\n", ""))


class Outline(NamedTuple):
    declarations: tuple[Declaration, ...]  # The functions at namespace scope.
    macros: frozenset[str]
    unread: frozenset[str]  # Names that a macro or a `using` may declare a function by.
    other_scopes: frozenset[str]  # The names of its classes and namespace aliases.


@functools.lru_cache(maxsize=32)
def outline(source: bytes) -> Outline:
    scanner = _Scanner(code_of(source))
    found = tuple(scanner.run())
    aliases = re.findall(r"\bnamespace\s+(\w+)\s*=", scanner.code)
    return Outline(found, frozenset(scanner.macros), frozenset(scanner.unread), frozenset({*scanner.classes, *aliases}))


def declarations(source: bytes) -> tuple[Declaration, ...]:
    return outline(source).declarations


def has_state(source: bytes) -> bool:
    """Whether it seems to define a writable static or inline variable."""
    for start in re.finditer(r"\b(?:static|inline)\s([^;=(){}\[]*)(.?)", code_of(source)):
        words, is_variable = start[1].rstrip(), start[2] in (";", "=", "[")
        if is_variable and re.search(r"\w\Z", words) and not re.search(r"\bconst", words):
            return True
    return False


def instantiations(source: bytes) -> list[str]:
    """Templates whose address is taken, as generated units do to make the compiler emit one kernel."""
    found = re.findall(r"[(=,]\s*&\s*((?:::)?\w+(?:::\w+)*\s*<[^;{}]{0,8000}?>)\s*\)*\s*;", code_of(source))
    return list(dict.fromkeys(" ".join(text.split()) for text in found))


@dataclass
class _Group:
    """An #if whose #endif has not come yet."""

    lines: list[str]  # The #if, and each #elif and #else so far.
    is_dead: bool  # It, or a group around it, is at `#if 0`.
    is_certain: bool  # It and all groups around it are include guards.
    line_count: int  # Of it and all groups around it.


class _Scanner:
    def __init__(self, code: str) -> None:
        self.code, self.at = code, 0
        self.blocks: list[list[str]] = []  # The names that each open brace adds to the scope.
        self.groups = [_Group([], False, True, 0)]  # The first stands for the whole file.
        bodies = _DEFINE.findall(code)
        self.macros = {name for name, _ in bodies}
        self.unread = {name for _, body in bodies for name in _DECLARED.findall(body)}
        self.namespaces = {name for path in re.findall(r"\bnamespace\s+([\w:]+)", code) for name in path.split("::")}
        self.classes = set(re.findall(r"\b(?:struct|class)\s+(\w+)", code))

    def run(self) -> Iterable[Declaration]:
        head: list[str] = []
        depth, has_parenthesis, has_directive, split = 0, False, False, False
        while match := _TOKEN.search(self.code, self.at):
            token, self.at = match[0].strip(), match.end()
            if token[0] == "#":
                starts_branch = self.directive(token)
                split |= starts_branch and has_parenthesis and head[0] != "template"
                has_directive |= depth > 0
                continue
            if self.groups[-1].is_dead:
                continue
            depth += (token == "(") - (token == ")")
            if token not in "{};" or depth > 0:
                head.append(token)
                has_parenthesis |= token == "("
                continue
            if token == "}":
                del self.blocks[-1:]
            elif token == "{" and "namespace" in head:
                names = [word for word in head[head.index("namespace") + 1 :] if word != "::"]
                self.blocks.append([] if head[: head.index("namespace")][-1:] == ["inline"] else names)
            elif token == "{" and head[-3:] == ["extern", '"', '"']:
                self.blocks.append([])
            else:
                found = self.function(head, token == "{", has_directive)
                self.note_unread(head, found)
                if found and split:  # If #else gives it two heads, there is no telling whose names these are.
                    yield found._replace(parameters=tuple(Parameter(item.type, None) for item in found.parameters))
                elif found:
                    yield found
                if token == "{":
                    self.skip_body()
            head, depth, has_parenthesis, has_directive, split = [], 0, False, False, False

    def note_unread(self, head: list[str], found: Declaration | None) -> None:
        if found:  # A macro that ends without a semicolon may have come before it.
            self.unread.update(re.findall(r"\w+", found.result))
        elif "=" not in head and head[:1] != ["template"]:
            self.unread.update(head)

    def directive(self, line: str) -> bool:
        """Follow #if and its kin. Returns whether this line starts another branch."""
        line = "#" + " ".join(line[1:].split())
        if line.startswith("#if"):
            tested = re.fullmatch(r"#if(?:ndef | ?! ?defined\W+)(\w+)\W*", line)
            following = _NEXT_DEFINE.match(self.code, self.at)
            is_guard = bool(tested and following and following[1] == tested[1])
            # The binding code comes after the source, where an include guard has already closed.
            if '"' in line or (tested and tested[1] in self.macros):
                line = "#if 1"
            self.open_group([line], is_guard)
        elif line.startswith("#el") and len(self.groups) > 1:
            lines = self.groups.pop().lines
            lines.append(line)
            self.open_group(lines, is_guard=False)
            return True
        elif line.startswith("#endif") and len(self.groups) > 1:
            self.groups.pop()
        return False

    def open_group(self, lines: list[str], is_guard: bool) -> None:
        outer = self.groups[-1]
        is_dead = outer.is_dead or lines[-1] == "#if 0"
        self.groups.append(_Group(lines, is_dead, outer.is_certain and is_guard, outer.line_count + len(lines)))

    def conditions(self) -> tuple[str, ...]:
        if self.groups[-1].line_count > _MAX_CONDITIONS:
            return ("#if 0",)
        return tuple(line for group in self.groups for line in group.lines)

    def skip_body(self) -> None:
        depth = 1
        depth_at_if: list[int] = []
        while depth > 0 and (match := _BRACE.search(self.code, self.at)):
            token, self.at = match[0].strip(), match.end()
            if token[0] != "#":
                depth += 1 if token == "{" else -1
                continue
            before = len(self.groups)
            if self.directive(token) and depth_at_if:  # Each branch may open the same brace.
                depth = depth_at_if[-1]
            if len(self.groups) > before:
                depth_at_if.append(depth)
            elif len(self.groups) < before:
                del depth_at_if[-1:]
        if depth > 0:
            self.at = len(self.code)

    def function(self, head: list[str], defined: bool, has_directive: bool) -> Declaration | None:
        if head[:3] == ["template", "<", ">"]:  # A specialisation, whose names may differ from its template's.
            head = head[:3] + _without_template_arguments(head[3:])
        opening = _parameter_list(head)
        if opening is None or {"typedef", "using", "operator"} & set(head[:opening]):
            return None
        start = opening - 1
        while (
            start >= 2
            and head[start - 1] == "::"
            and head[start - 2].isidentifier()
            and head[start - 2] not in _TYPE_WORDS
        ):
            start -= 2
        before, own = head[:start], head[start:opening:2]
        # With no result type, it is a macro that takes a body, or a constructor.
        if not before or before[-1] in ("~", "::") or (before[0] == "struct" and head[-1] != ")"):
            return None
        qualifier = own[-2] if len(own) > 1 and own[-2] not in self.namespaces else ""
        member = bool(qualifier) and (not qualifier.islower() or qualifier in self.classes)
        scope = (*(name for block in self.blocks for name in block), *own[:-1])
        inside = head[opening + 1 : _closing(head, opening)]
        result = [word for word in before if word not in ("static", "inline", "extern", '"')]
        return Declaration(
            "::".join((*scope, own[-1])),
            scope,
            tuple(map(_parameter, _split_commas(inside))) if inside not in ([], ["void"]) else (),
            _join(result),
            _space(before),
            "template" in before or "auto" in inside,
            defined,
            bool({"static", "inline"} & set(before)),
            member,
            self.conditions(),
            self.groups[-1].is_certain,
            has_directive,
        )


def _closing(tokens: list[str], opening: int) -> int:
    """Where the parenthesis or angle bracket at `opening` is closed. Angle brackets within parentheses do not count."""
    parentheses = angles = 0
    for at in range(opening, len(tokens)):
        token = tokens[at]
        if token in ("(", ")"):
            parentheses = max(parentheses + (1 if token == "(" else -1), 0)
        elif token in ("<", ">") and not parentheses:
            angles += 1 if token == "<" else -1
        if not (parentheses or angles):
            return at
    return len(tokens)


def _without_template_arguments(tokens: list[str]) -> list[str]:
    at = 0
    while at < len(tokens):
        end = _closing(tokens, at) + 1 if tokens[at] == "<" else at + 1
        if tokens[at] == "<" and tokens[end : end + 1] == ["("]:
            return tokens[:at] + tokens[end:]
        at = end
    return tokens


def _parameter_list(head: list[str]) -> int | None:
    """Where it opens: after the last name that is neither an attribute nor, if there is a choice, a macro."""
    found, at = [], 0
    while at < len(head) and head[at] not in ("=", ":", "->"):
        if head[at] == "[[":
            at = next((end for end in range(at, len(head)) if head[end] == "]"), len(head) - 1)
        elif head[at] == "(" and at and head[at - 1].isidentifier() and head[at - 1] not in _NOT_FUNCTIONS:
            found.append(at)
        at = (_closing(head, at) if head[at] in "(<" else at) + 1
    if at < len(head) and head[at] == "=":
        return None
    return max([at for at in found if not head[at - 1].isupper()] or found, default=None)


def _split_commas(tokens: list[str]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    depth, in_default = 0, False
    for token in tokens:
        if token == "," and depth == 0:
            groups.append([])
            in_default = False
            continue
        in_default |= token == "=" and depth == 0
        brackets = "({[" if in_default else "({[<", ")}]" if in_default else ")}]>"
        depth += 2 * (token == "[[") + (token in brackets[0]) - (token in brackets[1])
        if not in_default:
            groups[-1].append(token)
    return groups


def _parameter(tokens: list[str]) -> Parameter:
    if tokens[:1] == ["[["] and "]" in tokens:
        tokens = tokens[tokens.index("]") + 2 :]
    tokens = [token for token in tokens if token not in ("__grid_constant__", "register")]
    at = next((index for index, token in enumerate(tokens) if token in ("[", "__attribute__")), len(tokens)) - 1
    if "(" in tokens[1:at]:
        opening = tokens.index("(", 1)
        closing = _closing(tokens, opening)
        is_declarator = tokens[opening + 1] in ("*", "&") and tokens[closing + 1 : closing + 2] in (["("], ["["])
        if is_declarator and "<" not in tokens[:opening] and tokens[opening - 1] not in _NOT_NAMES:
            at = closing - 1  # The name is within the parentheses of float (*rows)[4] and of int (*f)().
    named = (
        at > 0
        and tokens[at].isidentifier()
        and tokens[at] not in _QUALIFIERS | _NOT_FUNCTIONS
        and tokens[at - 1] != "::"
        and not set(tokens[:at]) <= _QUALIFIERS
    )
    return Parameter(_join(tokens[:at] + tokens[at + 1 :]), tokens[at]) if named else Parameter(_join(tokens), None)


def _join(tokens: list[str]) -> str:
    return re.sub(r"(?<=[(<\[:]) | (?=[*&,<>()\[\]:])", "", " ".join(tokens))


def _space(specifiers: list[str]) -> str:
    if "__global__" in specifiers:
        return "kernel"
    if _ON_AI_CORE.intersection(specifiers):
        return "device"
    if "__device__" in specifiers and "__host__" not in specifiers:
        return "device"
    macros = " ".join(word for word in specifiers if word.isupper())
    if re.search("GLOBAL|KERNEL", macros) or "__launch_bounds__" in specifiers:
        return "kernel?"
    return "device?" if "DEVICE" in macros and "HOST" not in macros else "host"
