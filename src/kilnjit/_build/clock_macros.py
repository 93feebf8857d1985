"""Detects __DATE__, __TIME__ and __TIMESTAMP__. A build that uses them is not cached: the time would go stale."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping

from kilnjit._cpp import include_scan
from kilnjit._cpp.tokens import DEFINE, code_of
from kilnjit._model.recipe import Recipe
from kilnjit._system import graphs
from kilnjit._system.settings import Settings

_MACROS = frozenset({"__DATE__", "__TIME__", "__TIMESTAMP__"})
_MENTION = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__")
_NAME = re.compile(r"\w+")
_END_OF_REASON = "and SOURCE_DATE_EPOCH is not set"


def why_uncacheable(recipe: Recipe, headers: Mapping[str, str], settings: Settings) -> str:
    """Return a message if the build uses a clock macro, else "". `headers` maps user headers to their digests."""
    if settings.get("SOURCE_DATE_EPOCH"):
        return ""
    flags = [flag.removeprefix("-D") for flag in (*recipe.preprocessor, *recipe.flags) if flag.startswith("-D")]
    texts = [source.text for source in recipe.sources]
    texts += [os.fsencode("#define " + flag.replace("=", " ", 1)) for flag in flags]
    if not any(map(_MENTION.search, texts)) and not any(_is_mentioned_in(*header) for header in headers.items()):
        return ""
    texts += map(include_scan.content, headers)
    code = "\n".join(map(code_of, texts))
    used = _used_names(code) & _MACROS - {name for name, _ in re.findall(DEFINE, code)}
    return f"the source uses {min(used)}, {_END_OF_REASON}" if used else ""


def is_the_reason(reason: str) -> bool:
    """Say whether `reason` came from `why_uncacheable`. A build with that reason may still be shipped prebuilt."""
    return reason.endswith(_END_OF_REASON)


@functools.lru_cache(1 << 15)
def _is_mentioned_in(path: str, state: str) -> bool:
    """Say whether a file mentions a clock macro. `state` only keys the lru_cache, so that an edit causes a reread."""
    return bool(_MENTION.search(include_scan.content(path)))


def _used_names(code: str) -> set[str]:
    """Return the identifiers in the code, including those in the expansion of each macro that the code uses."""
    expansions: dict[str, list[str]] = {}
    for name, expansion in re.findall(DEFINE, code):
        expansions.setdefault(name, []).extend(_NAME.findall(expansion))
    outside_definitions = _NAME.findall(re.sub(DEFINE, "", code))
    return graphs.reachable(outside_definitions, expansions)
