"""Finds the #define and #undef lines of the user's files.

Generated bindings copy parts of declarations to the end of a source, where a macro in them may have been redefined.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from kilnjit._cpp.tokens import DIRECTIVE, code_of, identifiers

_NAMED_IN_DIRECTIVE = re.compile(rb"#[ \t]*(?:define|undef)[ \t]+(\w+)")


class Directive(NamedTuple):
    text: bytes  # The content of the file that contains the directive.
    offset: int  # The directive's offset in `code_of(text)`.
    body: str | None  # None for an #undef.


class Macros:
    def __init__(self, texts: Sequence[bytes]) -> None:
        self._texts_by_name: dict[str, list[bytes]] = collections.defaultdict(list)
        for text in texts:
            for name in set(_NAMED_IN_DIRECTIVE.findall(text)):
                self._texts_by_name[name.decode()].append(text)

    def directives(self, name: str) -> list[Directive]:
        return [found for text in self._texts_by_name.get(name, ()) for found in _directives_in(text).get(name, ())]

    def used_by(self, words: Iterable[str]) -> set[str]:
        """Return the macros among `words`, plus every macro that their expansions use."""
        used = set()
        pending = list(self._texts_by_name.keys() & words)
        while pending:
            name = pending.pop()
            if name not in used and (directives := self.directives(name)):
                used.add(name)
                pending += [word for directive in directives for word in identifiers(directive.body or "")]
        return used

    def expansion_words(self, words: Iterable[str]) -> set[str]:
        """Return these words, and every word that may appear in their expansion."""
        words = set(words)
        return words | identifiers(self._bodies(words))

    def _bodies(self, words: Iterable[str]) -> str:
        return " ".join(directive.body or "" for name in self.used_by(words) for directive in self.directives(name))

    def may_paste(self, word: str, words: Set[str]) -> bool:
        """Say whether the macros among these words could form `word` with ##."""
        if "##" not in self._bodies(words):
            return False
        pieces = self.expansion_words(words)
        ends = {0}  # The lengths of the prefixes of `word` that ## can build from `pieces` and numbers.
        for end in range(1, len(word) + 1):
            parts = {word[start:end] for start in ends} - {word}
            if any(part in pieces or part[0].isdigit() for part in parts):
                ends.add(end)
        return len(word) in ends

    def may_change(self, words: Iterable[str], text: bytes, offset: int) -> bool:
        """Say whether `words` may expand differently at the end of the source than at `offset` in `text`."""
        for name in self.used_by(words):
            directives = self.directives(name)
            if any(item.body is None or (item.text == text and item.offset > offset) for item in directives):
                return True
            if len({item.text for item in directives}) > 1 and len({item.body for item in directives}) > 1:
                return True
        return False

    def are_settled(self, words: Iterable[str], text: bytes, offset: int) -> bool:
        """Say whether every #define and #undef that affects these words precedes this offset of `text`."""
        directives = [item for name in self.used_by(words) for item in self.directives(name)]
        return all(item.text == text and item.offset < offset for item in directives)


@functools.lru_cache(maxsize=32)
def _directives_in(text: bytes) -> dict[str, list[Directive]]:
    found = collections.defaultdict(list)
    for line in re.finditer(DIRECTIVE, code_of(text)):
        if line[1] in ("define", "undef") and (macro := re.match(r"[ \t]+(\w+)(.*)", line[2])):
            found[macro[1]].append(Directive(text, line.start(), macro[2].strip() if line[1] == "define" else None))
    return dict(found)
