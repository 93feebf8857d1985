"""Defines Binary: one file, such as a shared library or cubin, that was built from the user's sources."""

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
    """A compiler's output (`artifact`) and the build's inputs (`recipe`). Loading the binary sets `instance`."""

    def __init__(self, recipe: Recipe, artifact: Artifact, options: Options, settings: Settings) -> None:
        self.recipe = recipe
        self.artifact = artifact
        self.options = options
        self.settings = settings
        self.instance: Instance | None = None
        self.returned_by_compile = False  # After the first compile(), later calls report `cached=True`.
        self.reports_shown = False  # The log and the dumps that the options ask for are shown only once.

    def entry(self, name: str, overload: str | None) -> EntryPoint:
        for entry in reversed(self.artifact.report.entries):
            if (entry.name, entry.overload) == (name, overload):
                return entry
        raise LoadError(f"the stored binary of {self.recipe.label} is damaged: it has no entry for {name}.")

    @threads.cached_property
    def path(self) -> str:
        """Return the binary's path. If it has no cache file, as when it is from a prebuilt bundle, write one first."""
        if self.artifact.path:
            return self.artifact.path
        from kilnjit._cache import side_files

        return side_files.file_with_content(
            self.settings, self.recipe.sources[0].name, f"binary{self.artifact.suffix}", self.artifact.binary
        )
