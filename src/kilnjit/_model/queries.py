"""A query asks the compiler for a type's layout or a constant's value in a given source.

A query is built, cached and bundled like a function. `Recipe.entries` holds text such as "the layout of Foo" instead
of a function's name. The resulting Artifact holds the answer, as JSON, instead of a binary.
"""

from typing import NamedTuple

from kilnjit._model.recipe import Recipe

# These prefixes contain spaces, so they cannot be mistaken for a function's name.
LAYOUT = "the layout of "
CONSTANT = "the value of "


class Query(NamedTuple):
    kind: str  # LAYOUT or CONSTANT.
    subject: str  # A C++ type for a layout, and an expression for a constant.

    def __str__(self) -> str:
        return self.kind + self.subject


def of(recipe: Recipe) -> Query | None:
    """Return the recipe's query, or None if the recipe builds a binary."""
    entry = recipe.entries[0] if recipe.entries else ""
    for kind in (LAYOUT, CONSTANT):
        if entry.startswith(kind):
            return Query(kind, entry.removeprefix(kind))
    return None
