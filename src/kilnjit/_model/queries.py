"""A query asks the compiler about a source: for a type's layout, or for a constant's value.

A query is built, cached and bundled like a function. It takes the place of the function's name in a recipe's entries,
and its artifact holds the answer as JSON in place of a binary.
"""

from typing import NamedTuple

from kilnjit._model.recipe import Recipe

# The spaces keep these prefixes apart from any function's name.
LAYOUT = "the layout of "
CONSTANT = "the value of "


class Query(NamedTuple):
    kind: str  # LAYOUT or CONSTANT.
    subject: str  # A C++ type for a layout, and an expression for a constant.

    def __str__(self) -> str:
        return self.kind + self.subject


def of(recipe: Recipe) -> Query | None:
    """Return the query that the recipe asks, or None if it builds a binary."""
    entry = recipe.entries[0] if recipe.entries else ""
    for kind in (LAYOUT, CONSTANT):
        if entry.startswith(kind):
            return Query(kind, entry.removeprefix(kind))
    return None
