"""A Binary is one thing that a Program has built."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._model.artifact import Artifact, EntryPoint
from kilnjit._model.options import Options
from kilnjit._model.recipe import Recipe
from kilnjit._system import threads
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError

if TYPE_CHECKING:
    from kilnjit._variables.instance import Instance


class Binary:
    """An artifact, together with what it was built from and, once it is loaded, its instance."""

    def __init__(self, recipe: Recipe, artifact: Artifact, options: Options, settings: Settings) -> None:
        self.recipe = recipe
        self.artifact = artifact
        self.options = options
        self.settings = settings
        self.instance: Instance | None = None
        self.returned_by_compile = False  # Only the first call of compile() may say that the binary was not cached.
        self.reports_shown = False  # The log and the dumps that the options ask for are shown only once.

    def entry(self, name: str, overload: str | None) -> EntryPoint:
        for entry in reversed(self.artifact.report.entries):
            if (entry.name, entry.overload) == (name, overload):
                return entry
        raise LoadError(f"the stored binary of {self.recipe.label} is damaged: it does not describe {name}.")

    @threads.cached_property
    def path(self) -> str:
        """Return the binary's path. One that is in a bundle, or could not be stored, is first written to a file."""
        if self.artifact.path:
            return self.artifact.path
        from kilnjit._cache import side_files

        return side_files.file_with_content(
            self.settings, self.recipe.sources[0].name, f"binary{self.artifact.suffix}", self.artifact.binary
        )
