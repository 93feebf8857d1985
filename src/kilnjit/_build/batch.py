"""Builds several template variants of one source in a single compile, so that the headers are parsed only once."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kilnjit._build import lookup
from kilnjit._build.compilation import Compilation
from kilnjit._cache.store import Store
from kilnjit._model.recipe import Recipe
from kilnjit._system import parallel
from kilnjit._system.settings import Settings
from kilnjit.errors import CompileError, Error


def build_by_halves(recipes: Sequence[Recipe], settings: Settings) -> list[Recipe]:
    """Compile the variants together, cache them, and return the recipes that were built.

    If the compile fails, each half is retried separately, so that one broken variant blocks few others. Batching is
    only an optimisation: `obtain` later builds each remaining variant, or reports its error.
    """
    if len(recipes) < 2:
        return []
    try:
        return _build_together(recipes, Store(settings))
    except CompileError:
        parallel.check_cancelled()
        middle = len(recipes) // 2
        return build_by_halves(recipes[:middle], settings) + build_by_halves(recipes[middle:], settings)
    except Error:
        return []


def _build_together(recipes: Sequence[Recipe], store: Store) -> list[Recipe]:
    variants = {recipe: lookup.key_as_built(recipe, store) for recipe in recipes}
    # A batch has one compiler. Keep only the variants whose compiler is the same as the first variant's.
    compiler = variants[recipes[0]].recipe.compiler
    variants = {recipe: keyed for recipe, keyed in variants.items() if keyed.recipe.compiler == compiler}
    with contextlib.ExitStack() as claims:
        # Every process locks the cache keys in the same order, to avoid deadlock.
        for keyed in sorted(variants.values(), key=lambda keyed: keyed.key.name):
            claims.enter_context(store.claim(keyed.key.name, keyed.recipe.label))
        missing = {recipe: keyed for recipe, keyed in variants.items() if not store.find(keyed.key)}
        if missing:
            compilation = Compilation(list(missing.values()), store)
            compilation.run(store.settings)
            compilation.publish()
    return list(missing)
