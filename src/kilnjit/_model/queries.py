"""Defines the Query, which is a question that a compiler answers about a source.

A query is built, cached and bundled as a function is. It takes the place of the function's name in a recipe's entries,
and its artifact holds the answer as JSON in place of a binary.
"""

from typing import NamedTuple

from kilnjit._model.recipe import Recipe

# No function's name starts with one of these.
LAYOUT = "the layout of "
CONSTANT = "the value of "


class Query(NamedTuple):
    kind: str  # This is LAYOUT or CONSTANT.
    subject: str  # This is a C++ type for a layout, and an expression for a constant.

    def __str__(self) -> str:
        return self.kind + self.subject


def of(recipe: Recipe) -> Query | None:
    """Return the query that the recipe asks, or None if it builds a binary."""
    entry = recipe.entries[0] if recipe.entries else ""
    for kind in (LAYOUT, CONSTANT):
        if entry.startswith(kind):
            return Query(kind, entry.removeprefix(kind))
    return None
