"""Decides when a torch extension is built with a precompiled `torch/extension.h`.

Precompiling the header takes nearly as long as two builds and 800 MB of cache, and then saves over half of each build.
So it pays only for a source that is being edited, and is done once that source's builds have cost about as much.
"""

from __future__ import annotations

import re
import time
from typing import Any

from kilnjit._backends.toolchain import Toolchain
from kilnjit._bindings import scan
from kilnjit._cache.layout import last_used
from kilnjit._cache.store import Key, Store, make_key
from kilnjit._recipe.recipe import TEXT_FOLDER, Recipe, Source

# A source counts as being edited once this many of its versions have been used within RECENT_SECONDS.
EDITS = 3
RECENT_SECONDS = 3600
MIN_CACHE_BYTES = 4 << 30

_HEADER_SOURCE = Source(f"{TEXT_FOLDER}/torch_extension.h", "c++", b"#include <torch/extension.h>\n")
_TORCH_INCLUDE = r"\s*#\s*include\s*<torch/extension\.h>"


def choose(recipe: Recipe, toolchain: Toolchain[Any], store: Store, key: Key) -> list[Recipe]:
    """Return a list with the recipe of the precompiled header to use for a single source, or an empty list.

    The binary is the same with or without the header, and so is its key.
    """
    if not _can_use_header(recipe, toolchain):
        return []
    # Without the extension's name, the header can be shared between extensions.
    preprocessor = tuple(flag for flag in recipe.preprocessor if not flag.startswith("-DTORCH_EXTENSION_NAME="))
    header = recipe._replace(
        kind="header", sources=(_HEADER_SOURCE,), preprocessor=preprocessor, link_flags=(), run_paths=()
    )
    recent_versions = [path for path in store.related_keys(key) if last_used(path) > time.time() - RECENT_SECONDS]
    is_worthwhile = len(recent_versions) >= EDITS and store.settings.cache_bytes >= MIN_CACHE_BYTES
    is_cached = any(store.entry_folders(make_key(header, toolchain.identity, toolchain.links)))
    return [header] if store.settings.precompile_header or is_worthwhile or is_cached else []


def _can_use_header(recipe: Recipe, toolchain: Toolchain[Any]) -> bool:
    (source,) = recipe.sources
    if not recipe.framework or recipe.entries is not None or recipe.kind == "header" or source.lang != "c++":
        return False
    # The header must come first, since any code before it could change its meaning.
    has_forced_include = any(flag in ("-include", "-imacros") for flag in (*recipe.flags, *recipe.cpp_flags))
    if has_forced_include or not re.match(_TORCH_INCLUDE, scan.code_of(source.text)):
        return False
    # Only g++ finds a precompiled header by itself.
    return toolchain.identity["compiler"].startswith("gcc")
