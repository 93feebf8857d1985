"""When a torch extension is built on a precompiled `torch/extension.h`.

Making one costs nearly two builds and 800 MB, and then saves over half of each. So it pays only for a source
that is being edited, and is made once that source has cost about as much.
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

EDITS, RECENT_SECONDS, SMALLEST_CACHE = 3, 3600, 4 << 30
_HEAD = Source(f"{TEXT_FOLDER}/torch_extension.h", "c++", b"#include <torch/extension.h>\n")


def choose(recipe: Recipe, toolchain: Toolchain[Any], store: Store, key: Key) -> list[Recipe]:
    """The header to build a one-source recipe on, if any. The binary is the same either way, and so is its key."""
    (source,) = recipe.sources
    if not recipe.framework or recipe.entries is not None or recipe.kind == "header" or source.lang != "c++":
        return []
    # Whatever comes before the header could change its meaning. Only g++ finds such a header by itself.
    forced = any(flag in ("-include", "-imacros") for flag in (*recipe.flags, *recipe.cpp_flags))
    is_first = re.match(r"\s*#\s*include\s*<torch/extension\.h>", scan.code_of(source.text))
    if forced or not is_first or not toolchain.identity["compiler"].startswith("gcc"):
        return []
    shared = tuple(flag for flag in recipe.preprocessor if not flag.startswith("-DTORCH_EXTENSION_NAME="))
    header = recipe._replace(kind="header", sources=(_HEAD,), preprocessor=shared, link_flags=(), run_paths=())
    edits = sum(last_used(path) > time.time() - RECENT_SECONDS for path in store.related_keys(key))
    pays = edits >= EDITS and store.settings.cache_bytes >= SMALLEST_CACHE
    made = any(store.entry_folders(make_key(header, toolchain.identity, toolchain.links)))
    return [header] if store.settings.precompile_header or pays or made else []
