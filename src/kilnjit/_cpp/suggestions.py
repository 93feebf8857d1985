"""Suggests declarations from which to take a requested function's parameter names and defaults.

`confirmation.py` copies each one into the *glue*, the code that kilnjit appends to the source. The compiler then checks
that the copy has the function's scope, name and types. That cannot prove that the original was compiled, since an #if
may have skipped it. So a declaration is suggested only if one of these two conditions holds:

- The declaration is *sure*: no #if can skip it, and no macro or #include can move it to another scope.
- The scan is known to have found every declaration of that name. The compiled one is then among them, so a detail
  that they all share, such as a parameter's name, is right.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit._cpp import defaults, scan, templates, tokens
from kilnjit._cpp.declaration import Declaration, DeclaredParameter
from kilnjit._cpp.defaults import Place
from kilnjit._cpp.glue import Binding
from kilnjit._cpp.macros import Macros
from kilnjit._cpp.tokens import identifiers

_BOUND = r"\[([^\[\]]+)\]"


class Suggestion(NamedTuple):
    """The parts of a declaration that the glue can repeat at the end of the source."""

    name: str
    scope: tuple[str, ...]  # The namespaces in which the glue repeats the text.
    # A parameter's type is empty if the type cannot be repeated. Its name is None if the name is a macro.
    parameters: tuple[DeclaredParameter, ...]
    template_parameters: str
    written_defaults: tuple[str, ...]  # The text of each parameter's default, or "".
    repeatable_defaults: tuple[int, ...]  # The positions of the defaults that keep their meaning in the glue.
    conditions: tuple[str, ...]
    is_definition: bool
    is_sure: bool
    is_whole: bool  # Every part of the declaration can be repeated.
    is_preprocessed: bool


class Search:
    def __init__(self, texts: Sequence[bytes], nearest: Sequence[bytes], is_preprocessed: bool = False) -> None:
        """Search `texts`. To save time, look up the names in default arguments only in `nearest`, a smaller set."""
        self._texts = list(dict.fromkeys(texts))
        self._nearest = nearest
        self._is_preprocessed = is_preprocessed
        self._macros = Macros(self._texts)
        self._has_scope_macro: dict[bytes, bool] = {}
        self._found: dict[tuple[str, bool, str | None], list[Suggestion]] = {}

    def suggestions(self, request: Binding) -> list[Suggestion]:
        name, bracket, _ = request.name.partition("<")
        key = (name, bool(bracket), request.overload)
        if key not in self._found:
            self._found[key] = sorted(set(self._search(*key)), key=repr)
        return self._found[key]

    def _search(self, name: str, is_variant: bool, overload: str | None) -> list[Suggestion]:
        word = name.rpartition("::")[2]
        texts = [text for text in self._texts if word.encode() in text and word in _words_of(text)]
        found = [Place(text, item) for text in texts for item in _declarations_by_word(text).get(word, ())]
        found = [each for each in found if each.declaration.template == is_variant]
        includes_in_scope = any(scan.outline(text).includes_in_scope for text in (*self._texts[:1], *texts))
        sure = {each for each in found if self._is_sure(each, includes_in_scope)}
        # C++ resolves `::name` to an anonymous namespace only if nothing outside that namespace has the name.
        exact = [each for each in found if each.declaration.name == name and not each.declaration.is_anonymous]
        if sure.intersection(exact):
            found = exact
        if overload is not None:
            same_spelling = [each for each in found if each.declaration.is_spelled_as(overload)]
            found = same_spelling if sure.intersection(same_spelling) else found
        if not sure.issuperset(found) and self._may_be_hidden(word, texts):
            found = [each for each in found if each in sure]
        suggestions = [self._suggestion(each, each in sure, is_only_overload=overload is None) for each in found]
        # If the glue cannot repeat a prototype's #if, we cannot tell whether it was compiled. Use a definition instead.
        pairs = list(zip(found, suggestions, strict=True))
        kept = [item for each, item in pairs if item.is_definition or self._conditions(each) is not None]
        if len(kept) < len(suggestions) and any(item.is_definition for item in kept):
            suggestions = [item._replace(is_whole=False) for item in kept]
        return [_with_template_defaults(item, suggestions) for item in suggestions]

    def _is_sure(self, found: Place, includes_in_scope: bool) -> bool:
        if self._is_preprocessed:
            return True
        if not found.declaration.certain or found.declaration.is_anonymous:
            return False
        if includes_in_scope and found.text != self._texts[0]:
            return False
        return not self._opens_scopes_by_macro(found.text)

    def _opens_scopes_by_macro(self, text: bytes) -> bool:
        if text not in self._has_scope_macro:
            words = self._macros.expansion_words(self._macros.used_by(_words_of(text)))
            self._has_scope_macro[text] = "namespace" in words
        return self._has_scope_macro[text]

    def _may_be_hidden(self, word: str, texts: Sequence[bytes]) -> bool:
        """Say whether a macro or a `using` could declare a function named `word`. `texts` all contain `word`."""
        if self._macros.directives(word) or any(word in scan.outline(text).unparsed_names for text in texts):
            return True
        return any(self._macros.may_paste(word, _words_of(text)) for text in self._nearest)

    def _conditions(self, found: Place) -> tuple[str, ...] | None:
        """Return the #if lines around a declaration, or None if they might evaluate differently in the glue."""
        text, declaration = found
        if declaration.certain:
            return ()
        words = identifiers(" ".join(line.partition(" ")[2] for line in declaration.conditions))
        if scan.has_guessed_condition(declaration) or not self._macros.are_settled(words, text, declaration.span[0]):
            return None
        return declaration.conditions

    def _suggestion(self, found: Place, is_sure: bool, is_only_overload: bool) -> Suggestion:
        text, declaration = found
        conditions = self._conditions(found)
        parameters = [self._repeatable(found, parameter, is_only_overload) for parameter in declaration.parameters]
        written = defaults.written_in(text, declaration)
        repeatable = [
            position
            for position, default in enumerate(written)
            if default
            and not defaults.may_name_parameter(default, position, declaration, self._macros)
            and not defaults.may_change_meaning(default, found, self._nearest, self._macros)
        ]
        is_whole = (
            conditions is not None
            and parameters == list(declaration.parameters)
            and len(repeatable) == sum(parameter.has_default for parameter in parameters)
        )
        return Suggestion(
            name=declaration.name,
            scope=declaration.scope[:-1] if declaration.member else declaration.scope,
            parameters=tuple(parameters),
            template_parameters=scan.template_parameters(text, declaration),
            written_defaults=written,
            repeatable_defaults=tuple(repeatable),
            conditions=conditions or (),
            is_definition=declaration.defined,
            is_sure=is_sure,
            is_whole=is_whole,
            is_preprocessed=self._is_preprocessed,
        )

    def _repeatable(self, found: Place, parameter: DeclaredParameter, is_only_overload: bool) -> DeclaredParameter:
        """Remove from a parameter whatever could mean something else in the glue."""
        text, declaration = found
        other_names = {other.name for other in declaration.parameters}

        def is_doubtful(code: str) -> bool:
            words = identifiers(code)
            return bool(words & other_names) or self._macros.may_change(words, text, declaration.span[0])

        type = re.sub(_BOUND, lambda bound: "[]" if is_doubtful(bound[1]) else bound[0], parameter.type)
        is_macro = bool(parameter.name and self._macros.directives(parameter.name))
        may_change = self._macros.may_change(identifiers(type), text, declaration.span[0])
        needs_its_place = declaration.member or re.search(r"\b(auto|decltype)\b|\]\[\]", type)
        # If the function is not overloaded, the test does not need the type, so a doubtful type can be dropped.
        if is_only_overload and (is_macro or may_change or needs_its_place):
            type = ""
        return DeclaredParameter(type, None if is_macro else parameter.name, parameter.has_default)


def _with_template_defaults(suggestion: Suggestion, all_suggestions: Sequence[Suggestion]) -> Suggestion:
    """Copy default template arguments from a template's prototype to its definition."""
    own = templates.parameters(suggestion.template_parameters)
    texts = tokens.split(suggestion.template_parameters)
    for other in all_suggestions:
        theirs = templates.parameters(other.template_parameters)
        if other.is_definition or not suggestion.is_definition or len(other.parameters) != len(suggestion.parameters):
            continue
        if [item.is_type for item in theirs] != [item.is_type for item in own]:
            continue
        renamed = {their.name: mine.name for their, mine in zip(theirs, own, strict=True) if their.name and mine.name}
        for position, their in enumerate(theirs):
            if their.default and "=" not in texts[position]:
                texts[position] += f" = {templates.substitute(their.default, renamed)}"
    has_changed = texts != tokens.split(suggestion.template_parameters)
    return suggestion._replace(template_parameters=", ".join(texts)) if has_changed else suggestion


@functools.lru_cache(maxsize=64)
def _words_of(text: bytes) -> frozenset[str]:
    return frozenset(identifiers(text.decode(errors="surrogateescape")))


@functools.lru_cache(maxsize=32)
def _declarations_by_word(text: bytes) -> dict[str, list[Declaration]]:
    found = collections.defaultdict(list)
    for declaration in scan.declarations(text):
        found[declaration.name.rpartition("::")[2]].append(declaration)
    return dict(found)
