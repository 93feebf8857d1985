"""Compiles a source together with its glue, the generated C++ that binds the requested functions.

Parameter names and defaults come from *suggestions*: declarations that a token scan finds, and that tests in the glue
verify. The first compile guesses which headers to scan. If the guess was wrong, the source is compiled once more.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Generic, TypeVar

from kilnjit._build.retries import optional_parts
from kilnjit._cpp import confirmation, glue, include_scan, symbols
from kilnjit._cpp.glue import Binding
from kilnjit._cpp.suggestions import Search, Suggestion
from kilnjit._cpp.user_code import UserCode
from kilnjit._model.recipe import TEXT_FOLDER, Recipe
from kilnjit._system.elf import Elf
from kilnjit._toolchains.setbacks import ignoring_errors
from kilnjit._toolchains.workspace import CompileUnit, Preprocess, Workspace

T = TypeVar("T")

_LINE_MARKER = re.compile(rb'^# \d+ "((?:\\.|[^"\\])*)".*\n', re.M)  # An example is `# 12 "kernel.cpp" 2`.


class Binder(Generic[T]):
    def __init__(
        self, workspace: Workspace, recipe: Recipe, compile: CompileUnit[T], preprocess: Preprocess | None
    ) -> None:
        (self._source,) = recipe.sources
        self._recipe = recipe
        self._path = workspace.spell(self._source.path)
        self._compile = compile
        self._user_code = workspace.user_code
        self._preprocess = preprocess
        self._nearest = tuple(include_scan.nearest_texts(recipe, self._source))

    def attempt(self, requests: Sequence[Binding]) -> tuple[T, Elf | None]:
        """Compile with guessed suggestions. Recompile if the first compile shows that the guess was wrong."""
        head = glue.head(self._source, self._path, requests, self._recipe.is_device_code)
        guessed = self._suggestions(requests, self._likely_search(requests), needs_preprocessing=set())
        result, elf = self._compile_with(head, requests, guessed)
        unnamed = symbols.without_names(elf, self._source, len(requests)) if elf else set()
        known = self._suggestions(requests, _search_of(self._user_code(), self._nearest), unnamed)
        # A suggestion from the preprocessor's output does not depend on the guessed headers, so keep it.
        known = [old if old and old[0].is_preprocessed else new for old, new in zip(guessed, known, strict=True)]
        tests = functools.partial(confirmation.bindings, self._source, requests, failed=())
        if tests(known) == tests(guessed):
            return result, elf
        return self._compile_with(head, requests, known)

    def _likely_search(self, requests: Sequence[Binding]) -> Search:
        """Return a Search over the files that the compiler will probably read."""
        search = _search_in(self._nearest, self._nearest)
        missing = {request.word for request in requests if not search.suggestions(request)}
        if missing and not self._preprocess and len(self._nearest) > include_scan.NEAREST_HEADERS:
            further = include_scan.texts_with(missing, self._recipe, self._source)
            return _search_in((*self._nearest, *further), self._nearest)
        return search

    def _suggestions(
        self, requests: Sequence[Binding], search: Search, needs_preprocessing: set[int]
    ) -> list[list[Suggestion]]:
        """Return each request's suggestions. If `search` finds none or only parts, scan the preprocessed text."""
        chosen: list[list[Suggestion]] = []
        for number, request in enumerate(requests):
            if request.problem or glue.is_for_pybind(request, self._recipe):
                chosen.append([])
                continue
            found = search.suggestions(request)
            is_clear = found and all(item.is_whole for item in found) and number not in needs_preprocessing
            if not is_clear and self._preprocessed_search:
                found = self._preprocessed_search.suggestions(request)
            if self._recipe.framework:  # torch's bindings ignore C++ default arguments, so ignore them here too.
                found = [item._replace(repeatable_defaults=()) for item in found]
            chosen.append(found)
        return chosen

    @functools.cached_property
    def _preprocessed_search(self) -> Search | None:
        if self._preprocess:
            with ignoring_errors():  # If the source has an error, the compile will report it.
                output = self._preprocess(glue.head(self._source, self._path, [], self._recipe.is_device_code))
                texts = [_users_part(output, self._recipe)]
                return Search(texts, texts, is_preprocessed=True)
        return None

    def _compile_with(
        self, head: str, requests: Sequence[Binding], suggestions: list[list[Suggestion]]
    ) -> tuple[T, Elf | None]:
        bindings = glue.bindings(self._source, requests, self._recipe)
        tests = functools.partial(confirmation.bindings, self._source, requests, suggestions)
        return optional_parts.compile_until_none_fails(lambda failed: self._compile(head, bindings + tests(failed)))


# Cache both searches: they are the same for every variant of a source, and scanning CUTLASS's headers is slow.
@functools.lru_cache(maxsize=2)
def _search_in(texts: tuple[bytes, ...], nearest: tuple[bytes, ...]) -> Search:
    return Search(texts, nearest)


@functools.lru_cache(maxsize=2)
def _search_of(user_code: UserCode, nearest: tuple[bytes, ...]) -> Search:
    return _search_in(nearest, nearest) if (texts := tuple(user_code.read())) == nearest else Search(texts, nearest)


def _users_part(preprocessed: bytes, recipe: Recipe) -> bytes:
    """Return the preprocessor's output without its line markers, and without the system's headers."""
    folders = tuple(f"{folder}/" for folder in (TEXT_FOLDER, *recipe.links, *recipe.roots))
    _, *pieces = _LINE_MARKER.split(preprocessed)
    paths = [path.decode(errors="surrogateescape").removeprefix("./") for path in pieces[::2]]
    return b"".join(text for path, text in zip(paths, pieces[1::2], strict=True) if path.startswith(folders))
