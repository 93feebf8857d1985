"""Finds in the source which of a struct's fields have an initialiser that a caller can rely on.

The compiler gives each field's value in `T{}`. It cannot say whether a zero comes from an initialiser, or whether a
value was computed from other fields. A field is marked only if the source shows an initialiser that is independent.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Set

from kilnjit._bindings import scan
from kilnjit._bindings.user_code import UserCode
from kilnjit._call.layout import Layout

# This matches the head of a class, up to its brace. A name is put in place of the %s.
_CLASS_HEAD = r"\b(?:struct|class|union)\b[^;{}]{0,200}?\b%s\b[^;{}()]*\{"
# This matches a field's declaration, and captures all that follows it. A name is put in place of the %s. The type or
# the comma before the name tells it from an assignment in a member function.
_INITIALIZED_FIELD = r"(?:[\w>]\s|[*&,}])\s*\b%s\s*(?:\[[^\]]*\]\s*)*(?::\s*\w+\s*)?(?=(=(?!=)[^;]*|\{[^;]*))"
_NEXT_DECLARATOR = r",[\s*&]*[A-Za-z_]\w*\s*(?:[=\[{:]|,|$)"  # This matches ", b =" in "int a = 1, b = 2".
_IN_CONSTRUCTOR = r"\(\s*\)\s*:[^;]*\b%s\s*[({]"
_MEMBER_FUNCTION = r"\b(\w+)\s*\([^()]*\)\s*(?:const\b|noexcept\b|\{)"
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.M)


def mark(layout: Layout, user_code: UserCode) -> Layout:
    """Return the layout with the `initializer` of each of its fields set."""
    return _Marker(user_code).mark(layout, "")


class _Marker:
    def __init__(self, user_code: UserCode) -> None:
        self._texts = list(user_code.read())
        self._code_of = functools.cache(scan.code_of)

    def mark(self, layout: Layout, enclosing_body: str) -> Layout:
        if layout.shape not in ("struct", "array"):
            return layout
        body = enclosing_body  # An unnamed struct is defined within its parent.
        if layout.shape == "struct":
            name = layout.type.text.partition("<")[0].rpartition("::")[2]
            body = " ".join(self._class_bodies(name, set())) or body
        members = {"this", *re.findall(_MEMBER_FUNCTION, body), *(str(member.name) for member in layout.members)}
        marked = []
        for member in layout.members:
            initializer = self._initializer(member.name, body, members) if member.name else "none"
            marked.append(self.mark(member, body)._replace(initializer=initializer))
        return layout._replace(members=tuple(marked))

    def _initializer(self, field: str, body: str, members: Set[str]) -> str:
        texts = [_own_part(text) for text in re.findall(_INITIALIZED_FIELD % re.escape(field), body)]
        if any(not members.isdisjoint(self._names_in(text)) for text in texts):
            return "dependent"
        if texts:
            return "empty" if all(re.fullmatch(r"=?\s*\{\s*\}\s*", text) for text in texts) else "value"
        return "value" if re.search(_IN_CONSTRUCTOR % re.escape(field), body) else "none"

    def _names_in(self, text: str) -> set[str]:
        """Return the unqualified names in an expression, and those in the macros that it uses."""
        names: set[str] = set()
        pending = [text]
        while pending:
            new_names = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", pending.pop())) - names
            names |= new_names
            for name in new_names:
                pending += [
                    body for code in self._code_with(name) for macro, body in _DEFINE.findall(code) if macro == name
                ]
        return names

    def _code_with(self, name: str) -> list[str]:
        return [self._code_of(text) for text in self._texts if name.encode() in text]

    def _class_bodies(self, name: str, seen: set[str]) -> Iterator[str]:
        """Yield the body of each class of this name in the user's files, and those of its bases."""
        if name in seen:
            return
        seen.add(name)
        for code in self._code_with(name):
            for head in re.finditer(_CLASS_HEAD % re.escape(name), code):
                yield code[head.end() : scan.closing_brace(code, head.end())]
                bases = re.split(r"(?<!:):(?!:)", head[0], maxsplit=1)[1:]
                for base in re.findall(r"\w+", "".join(bases)):
                    yield from self._class_bodies(base, seen)


def _own_part(text: str) -> str:
    """Cut an initialiser off where the next field of the same declaration starts."""
    for comma in re.finditer(_NEXT_DECLARATOR, text):
        before = text[: comma.start()]
        if sum(map(before.count, "({[<")) == sum(map(before.count, ")}]>")):
            return before
    return text
