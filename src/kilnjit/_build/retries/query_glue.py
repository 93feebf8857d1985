"""Compiles a query about a type's layout or a constant's value. `_cpp/answers.py` reads the answer from the binary."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Set
from typing import TypeVar

from kilnjit._build.retries import optional_parts
from kilnjit._cpp import answers, diagnostics, glue, glue_text, initializers
from kilnjit._cpp.glue import Binding
from kilnjit._cpp.tokens import code_of
from kilnjit._cpp.user_code import UserCode
from kilnjit._model.queries import LAYOUT, Query
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import Elf
from kilnjit._toolchains.setbacks import ignoring_errors
from kilnjit._toolchains.workspace import CompileUnit, Workspace
from kilnjit.errors import CompileError

T = TypeVar("T")

_TAGGED_NAME = r"\b(struct|class|union|enum)\s+(?:class\s+|struct\s+)?(?:\w+\s*::\s*)*(\w+)"
_QUALIFIED_NAME = r"(?<![\w:])(?:\w+::)*(\w+)\b(?![:<])"
_ONE_TYPE = r"[\w:]+\*?"


def compile_query(
    workspace: Workspace, recipe: Recipe, query: Query, compile: CompileUnit[T], as_cpp20: CompileUnit[T] | None
) -> T:
    (source,) = recipe.sources
    on_device = recipe.is_device_code
    head = glue.head(source, workspace.spell(source.path), [Binding(query.subject)], on_device)
    if query.kind != LAYOUT or source.lang == "c":
        return compile(head, glue.question(source, query))[0]

    def ask(subject: str) -> tuple[str, T, Elf | None]:
        question = glue.question(source, query._replace(subject=subject))
        return question, *compile(head, question)

    question, result, elf = _with_tags_if_hidden(ask, query.subject, workspace)
    if not elf or not answers.may_have_initializers(elf):
        return result
    layout = answers.layout(query, elf, on_device)
    if layout.shape not in ("struct", "array"):
        return result
    stored_layout = f"KILNJIT_TEXT(layout, {glue_text.literal(answers.as_json(layout))})\n"

    def probe(compile: CompileUnit[T], failed: Set[str]) -> tuple[T, Elf | None]:
        return compile(head, question + stored_layout + initializers.probes(layout, failed))

    # Recompile with constant expressions that reveal which fields have initialisers. Try C++20 first, as earlier
    # standards forbid uninitialised fields there. Fall back to the user's standard: the source may not be valid C++20.
    for attempt in filter(None, (as_cpp20, compile)):
        probed = None
        with ignoring_errors():
            result, probed = optional_parts.compile_until_none_fails(functools.partial(probe, attempt))
        if probed and answers.initial_value(probed) == answers.initial_value(elf):
            return result
    return compile(head, question)[0]


def _with_tags_if_hidden(ask: Callable[[str], T], subject: str, workspace: Workspace) -> T:
    """Call `ask(subject)`. If a function or variable hides the type's name, retry with a tag, as in `struct stat`."""
    try:
        return ask(subject)
    except CompileError as error:
        if not diagnostics.is_in_binding(error):
            raise
        for tagged in dict.fromkeys(_tagged_spellings(subject, workspace.user_code())):
            try:
                return ask(tagged)
            except CompileError as other:
                if not diagnostics.is_in_binding(other):
                    raise
        raise


def _tagged_spellings(subject: str, user_code: UserCode) -> Iterator[str]:
    """Yield `subject` with the keywords that the user's files use for it, then with `struct`, `union` and `enum`."""
    words = set(re.findall(_QUALIFIED_NAME, subject))
    texts = [code_of(text) for text in user_code.read() if any(word.encode() in text for word in words)]
    tags = {name: tag for text in texts for tag, name in re.findall(_TAGGED_NAME, text) if name in words}
    if tags:
        yield re.sub(_QUALIFIED_NAME, lambda name: f"{tags.get(name[1], '')} {name[0]}".lstrip(), subject)
    if re.fullmatch(_ONE_TYPE, subject):
        yield from (f"{tag} {subject}" for tag in ("struct", "union", "enum"))
