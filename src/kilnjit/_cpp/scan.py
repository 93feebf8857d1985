"""Scans a source's tokens for the names of its functions and their parameters.

The result is only a hint. Types come from the compiler, and a wrong hint costs at most another compile. The scan uses
no grammar, because real kernels are declared through macros that a grammar cannot parse. A function's *head* is the
part of its declaration before the body. The *glue* is the binding code that kilnjit appends to the source.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kilnjit._cpp.declaration import Declaration, DeclaredParameter, split_head
from kilnjit._cpp.tokens import DEFINE, TOKEN, code_of, emptied_literals, find_closing

_DIRECTIVE_OR_BRACE = re.compile(r"^[ \t]*#[^\n]*|[{}]", re.M)
_NEXT_DEFINE = re.compile(r"\s*#[ \t]*define[ \t]+(\w+)")
_IF_NOT_DEFINED = r"#if(?:ndef | ?! ?defined\W+)(\w+)\W*"  # Matches "#ifndef A" and "#if !defined(A)".
# In a macro's body, a name that follows a type and comes before a parenthesis may be a function's name.
_DECLARED_IN_MACRO = re.compile(r"(?:\b(?!return\b|else\b|do\b)\w+\s|[*&>])[\s*&]{0,16}(?=(\w+)\s*\()")
# In "static int count = 0;", this captures "int count " and "=".
_STATIC_OR_INLINE = r"\b(?:static|inline)\s([^;=(){}\[]*)(.?)"
# In "auto p = (void*)(&ns::f<float, 4>);", this captures "ns::f<float, 4>".
_ADDRESS_OF_TEMPLATE = r"[(=,]\s*&\s*((?:::)?\w+(?:::\w+)*\s*<[^;{}]{0,8000}?>)\s*\)*\s*;"
_MAX_CONDITIONS = 256  # A function under more #if and #elif lines than this gets glue only if the user names it.
# Placeholders for an #if condition that the glue cannot repeat at the end of the source.
_GUESSED_TRUE = "#if 1 == 1"
_GUESSED_FALSE = "#if 1 == 0"
_ANONYMOUS = ""  # The name of an anonymous namespace in `_Scanner.blocks`.


class Outline(NamedTuple):
    declarations: tuple[Declaration, ...]  # The functions at namespace scope.
    unparsed_names: frozenset[str]  # Names that a macro or a `using` might declare as functions.
    includes_in_scope: bool  # The file has an #include within a namespace.


@functools.lru_cache(maxsize=32)
def outline(source: bytes) -> Outline:
    scanner = _Scanner(code_of(source))
    found = tuple(scanner.run())
    return Outline(found, frozenset(scanner.unparsed_names), scanner.includes_in_scope)


def declarations(source: bytes) -> tuple[Declaration, ...]:
    return outline(source).declarations


def has_guessed_condition(declaration: Declaration) -> bool:
    """Say whether the declaration is under an #if that the glue cannot repeat."""
    return any(line in (_GUESSED_TRUE, _GUESSED_FALSE) for line in declaration.conditions)


def template_parameters(source: bytes, declaration: Declaration) -> str:
    """Return the text between the angle brackets that follow `template`."""
    if not declaration.template:
        return ""
    tokens = HeadTokens(source, declaration)
    return tokens.text(tokens.head.template_tokens()) if tokens.head else ""


def has_state(source: bytes) -> bool:
    """Say whether the source seems to define a writable static or inline variable."""
    for match in re.finditer(_STATIC_OR_INLINE, code_of(source)):
        words = match[1].rstrip()
        is_variable = match[2] in (";", "=", "[")
        if is_variable and re.search(r"\w\Z", words) and not re.search(r"\bconst", words):
            return True
    return False


def instantiations(source: bytes) -> list[str]:
    """Return the template instances whose address is taken, which is how generated sources instantiate a kernel."""
    found = re.findall(_ADDRESS_OF_TEMPLATE, code_of(source))
    return list(dict.fromkeys(" ".join(text.split()) for text in found))


@functools.lru_cache(maxsize=4)
def without_function_bodies(source: bytes) -> str:
    """Return `code_of(source)` with each function's head and body blanked out, so that offsets stay the same."""
    code = code_of(source)
    parts = []
    position = 0
    for item in declarations(source):
        start, end = item.span
        end = end_of_block(code, end) if item.defined else end
        if start >= position:
            parts += [code[position:start], " " * (end - start)]
            position = end
    return "".join(parts) + code[position:]


def end_of_block(code: str, opening: int) -> int:
    """Return the offset of a block's closing brace. Treat a block as empty if #if branches leave it unclosed."""
    closing = find_closing(code, opening)
    return closing if closing < len(code) else opening + 1


class HeadTokens:
    """The tokens of one declaration's head, with the text that they came from."""

    def __init__(self, source: bytes, declaration: Declaration) -> None:
        self._code, self._literals = _code_and_literals(source)
        matches = TOKEN.finditer(self._code, *declaration.span)
        self._matches = [match for match in matches if not match[0].lstrip().startswith("#")]
        self.head = split_head([match[0] for match in self._matches])

    def text(self, indices: range) -> str:
        """Return the text of these tokens, with the original spacing and string literals."""
        if not indices:
            return ""
        start = self._matches[indices[0]].start()
        end = self._matches[indices[-1]].end()
        literals = iter(self._literals[self._code.count('"', 0, start) // 2 :])
        return re.sub('""', lambda _: next(literals), self._code[start:end])


@functools.lru_cache(maxsize=4)
def _code_and_literals(source: bytes) -> tuple[str, list[str]]:
    return code_of(source), emptied_literals(source)


@dataclass
class _OpenIf:
    """An #if whose #endif has not come yet."""

    lines: list[str]  # The #if, and each #elif and #else so far.
    is_dead: bool  # This #if, or one that encloses it, is `#if 0`.
    is_certain: bool  # The code here is surely compiled: this #if and every enclosing #if are include guards.
    line_count: int  # The total length of `lines` in this #if and every enclosing #if.


class _Scanner:
    def __init__(self, code: str) -> None:
        self.code = code
        self.position = 0
        self.blocks: list[list[str]] = []  # The namespaces that each open brace enters.
        # The first item is a dummy #if around the whole file.
        self.open_ifs = [_OpenIf([], is_dead=False, is_certain=True, line_count=0)]
        self.macros: set[str] = set()
        self.unparsed_names: set[str] = set()
        self.includes_in_scope = False
        for name, body in re.findall(DEFINE, code):
            self.macros.add(name)
            self.unparsed_names.update(_DECLARED_IN_MACRO.findall(body))
        self.namespaces: set[str] = set()
        for nested_name in re.findall(r"\bnamespace\s+([\w:]+)", code):
            self.namespaces.update(nested_name.split("::"))
        self.classes = set(re.findall(r"\b(?:struct|class)\s+(\w+)", code))

    def run(self) -> Iterable[Declaration]:
        """Yield the functions at namespace scope."""
        head: list[str] = []  # The tokens of the current declaration so far.
        head_start = 0
        depth = 0  # Counts the open parentheses in `head`.
        has_parenthesis = False
        has_directive = False
        has_two_heads = False
        while match := TOKEN.search(self.code, self.position):
            token = match[0].strip()
            self.position = match.end()
            if token[0] == "#":
                starts_branch = self.follow_directive(token)
                if starts_branch and has_parenthesis and head[0] != "template":
                    has_two_heads = True
                if depth > 0:
                    has_directive = True
                continue
            if self.open_ifs[-1].is_dead:
                continue
            if token == "(":
                depth += 1
                has_parenthesis = True
            elif token == ")":
                depth -= 1
            if token not in ("{", "}", ";") or depth > 0:
                if not head:
                    head_start = match.start()
                head.append(token)
                continue
            if token == "}":
                del self.blocks[-1:]
            elif token == "{" and "namespace" in head:
                self.open_namespace(head)
            elif token == "{" and head[-3:] == ["extern", '"', '"']:
                self.blocks.append([])
            else:
                found = self.parse_function(head, token == "{", has_directive, (head_start, match.start()))
                self.note_unparsed_names(head, found)
                if found:
                    # If each #if branch has its own head, the real parameter names are unknown, so drop them.
                    yield _without_parameter_names(found) if has_two_heads else found
                if token == "{":
                    self.skip_body()
            head = []
            depth = 0
            has_parenthesis = False
            has_directive = False
            has_two_heads = False

    def open_namespace(self, head: list[str]) -> None:
        keyword = head.index("namespace")
        if keyword > 0 and head[keyword - 1] == "inline":
            self.blocks.append([])
        else:
            self.blocks.append([token for token in head[keyword + 1 :] if token != "::"] or [_ANONYMOUS])

    def note_unparsed_names(self, head: list[str], found: Declaration | None) -> None:
        if found:  # The apparent result type may start with a macro call that declares functions but has no semicolon.
            self.unparsed_names.update(re.findall(r"\w+", found.result))
        elif "=" not in head and head[:1] != ["template"]:
            self.unparsed_names.update(head)

    def follow_directive(self, line: str) -> bool:
        """Keep track of #if, #elif, #else and #endif. Return whether this line starts another branch."""
        line = "#" + " ".join(line[1:].split())
        if line.startswith("#if"):
            tested = re.fullmatch(_IF_NOT_DEFINED, line)
            following = _NEXT_DEFINE.match(self.code, self.position)
            is_guard = bool(tested and following and following[1] == tested[1])
            # The glue repeats each condition at the end of the source. That fails for a macro that the source defines,
            # such as an include guard, and for a condition with a string, because `code_of` empties strings.
            if '"' in line or (tested and tested[1] in self.macros):
                line = "#if 1" if is_guard else _GUESSED_TRUE
            self.open_branch([line], is_guard)
        elif line.startswith("#el") and len(self.open_ifs) > 1:
            lines = self.open_ifs.pop().lines
            if lines[0] == "#if 1":  # What looked like an include guard has another branch.
                lines[0] = _GUESSED_TRUE
            lines.append(line)
            self.open_branch(lines, is_guard=False)
            return True
        elif line.startswith("#endif") and len(self.open_ifs) > 1:
            self.open_ifs.pop()
        elif line.startswith("#include") and any(self.blocks):
            self.includes_in_scope = True
        return False

    def open_branch(self, lines: list[str], is_guard: bool) -> None:
        outer = self.open_ifs[-1]
        is_dead = outer.is_dead or lines[-1] == "#if 0"
        is_certain = outer.is_certain and is_guard
        self.open_ifs.append(_OpenIf(lines, is_dead, is_certain, outer.line_count + len(lines)))

    def conditions(self) -> tuple[str, ...]:
        if self.open_ifs[-1].line_count > _MAX_CONDITIONS:
            return (_GUESSED_FALSE,)
        return tuple(line for open_if in self.open_ifs for line in open_if.lines)

    def skip_body(self) -> None:
        """Skip to the end of the block whose opening brace was just read."""
        depth = 1
        depth_at_if: list[int] = []
        while depth > 0 and (match := _DIRECTIVE_OR_BRACE.search(self.code, self.position)):
            token = match[0].strip()
            self.position = match.end()
            if token[0] != "#":
                depth += 1 if token == "{" else -1
                continue
            ifs_before = len(self.open_ifs)
            starts_branch = self.follow_directive(token)
            if starts_branch and depth_at_if:  # Each branch may open the same brace, which must count only once.
                depth = depth_at_if[-1]
            if len(self.open_ifs) > ifs_before:
                depth_at_if.append(depth)
            elif len(self.open_ifs) < ifs_before:
                del depth_at_if[-1:]
        if depth > 0:
            self.position = len(self.code)

    def parse_function(
        self, tokens: list[str], defined: bool, has_directive: bool, span: tuple[int, int]
    ) -> Declaration | None:
        head = split_head(tokens)
        if head is None:
            return None
        enclosing_namespaces = [name for block in self.blocks for name in block if name != _ANONYMOUS]
        *qualifiers, name = head.name_parts
        scope = (*enclosing_namespaces, *qualifiers)
        return Declaration(
            name="::".join((*scope, name)),
            scope=scope,
            parameters=head.parameters(),
            result=head.result(),
            space=head.execution_space(),
            template=head.is_template,
            defined=defined,
            helper=head.is_static_or_inline,
            member=head.may_be_member(self.namespaces, self.classes),
            conditions=self.conditions(),
            certain=self.open_ifs[-1].is_certain,
            has_directive=has_directive,
            is_anonymous=[_ANONYMOUS] in self.blocks,
            span=span,
        )


def _without_parameter_names(function: Declaration) -> Declaration:
    unnamed = tuple(DeclaredParameter(parameter.type, None) for parameter in function.parameters)
    return function._replace(parameters=unnamed)
