"""Scans the source for field initialisers that use other fields, such as `int end = begin + 1;`.

A caller who passes a struct as a dict must supply every such field. For an aggregate, the compiler's probes in
`initializers.py` find these fields too. For a class with a constructor, only this scan can. If the scan misses one,
the omitted field keeps its value from the default constructor, as after `T value; value.begin = 5;` in C++.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterator

from kilnjit._cpp import scan, tokens
from kilnjit._cpp.macros import Macros
from kilnjit._cpp.user_code import UserCode
from kilnjit._model.layout import Layout

# The head of the class named %s, up to its brace.
_CLASS_HEAD = r"\b(?:struct|class|union)\b[^;{}]{0,200}?\b%s\b[^;{}()]*\{"
# Captures a field's name, and the text from its initialiser to the semicolon.
_INITIALIZED_FIELD = r"(?<=[\w>*&,}])[\s*&]*\b(\w+)\s*(?:\[[^\]]*\]\s*)*(?::\s*\w+\s*)?(?=((?:=(?!=)|\{)[^;]{0,2000}))"
_NEXT_DECLARATOR = r",[\s*&]*[A-Za-z_]\w*\s*(?:[=\[{:]|,|$)"  # Matches ", b =" in "int a = 1, b = 2".
_DEFAULT_CONSTRUCTOR = r"\(\s*\)\s*(?:noexcept\s*)?:([^;]*?[)}])\s*\{"  # Captures the initialiser list.
_IN_CONSTRUCTOR = r"\b(\w+)\s*(?=([({][^;]{0,2000}))"
# Matches a member function up to its body, and captures its name.
_MEMBER_FUNCTION = re.compile(r"\b(\w+)\s*\((?:[^()]|\([^()]*\))*\)\s*(?:(?:const|noexcept|->[^;{]*)\s*)*\{")
_UNQUALIFIED_NAME = r"(?<![\w.])[A-Za-z_]\w*"


class InitializerScan:
    def __init__(self, user_code: UserCode) -> None:
        self._texts = list(user_code.read())
        self._macros = Macros(self._texts)
        self._code_of = functools.cache(tokens.code_of)

    def body_of(self, struct: Layout) -> str:
        """Return the body of every class in the user's files that has this struct's name, plus its bases' bodies."""
        name = tokens.base_name(struct.type.text)
        return " ".join(self._class_bodies(name, set()))

    def uses_other_fields(self, struct: Layout, body: str) -> dict[str, bool]:
        """Map each field that seems to have an initialiser to whether the initialiser names another member."""
        functions = _MEMBER_FUNCTION.findall(body)
        members = {"this", *functions, *(str(field.name) for field in struct.members)}
        texts = collections.defaultdict(list)
        for name, text in re.findall(_INITIALIZED_FIELD, _without_functions(body)):
            texts[name].append(_before(_NEXT_DECLARATOR, text))
        for initializers in re.findall(_DEFAULT_CONSTRUCTOR, body):
            for name, text in re.findall(_IN_CONSTRUCTOR, initializers):
                texts[name].append(_before(",", text))
        names = {field: re.findall(_UNQUALIFIED_NAME, " ".join(own)) for field, own in texts.items()}
        return {field: not members.isdisjoint(self._macros.expansion_words(used)) for field, used in names.items()}

    def _class_bodies(self, name: str, seen: set[str]) -> Iterator[str]:
        if name in seen:
            return
        seen.add(name)
        for code in [self._code_of(text) for text in self._texts if name.encode() in text]:
            for head in re.finditer(_CLASS_HEAD % re.escape(name), code):
                yield code[head.end() : scan.end_of_block(code, head.end() - 1)]
                bases = re.split(r"(?<!:):(?!:)", head[0], maxsplit=1)[1:]
                for base in re.findall(r"\w+", "".join(bases)):
                    yield from self._class_bodies(base, seen)


def _without_functions(body: str) -> str:
    parts = []
    position = 0
    while function := _MEMBER_FUNCTION.search(body, position):
        parts.append(body[position : function.start()])
        position = scan.end_of_block(body, function.end() - 1) + 1
    return ";".join([*parts, body[position:]])


def _before(separator: str, text: str) -> str:
    """Return the text before the first separator that is outside all brackets.

    `<` and `>` may be brackets or operators. If they do not pair up, return the whole text. Too much text is safe: at
    worst the caller must supply a field that could have been omitted. `tokens.split` guesses, and may cut too early.
    """
    pattern = re.compile(separator)
    depth = 0
    open_angles = 0  # Counted only outside other brackets.
    for index, character in enumerate(text):
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        elif depth != 0:
            continue
        elif character == "<":
            open_angles += 1
        elif character == ">":
            if open_angles == 0:
                break
            open_angles -= 1
        elif open_angles == 0 and pattern.match(text, index):
            return text[:index]
    return text
