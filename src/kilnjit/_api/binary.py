"""A built binary as a Program holds it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.options import Options
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import threads
from kilnjit._system.settings import Settings

if TYPE_CHECKING:
    from kilnjit._backends.protocol import LoadedKernels, LoadedLibrary


class Binary:
    """An artifact, with what it was built from, and its module once it is loaded."""

    def __init__(self, recipe: Recipe, artifact: Artifact, options: Options, settings: Settings) -> None:
        self.recipe, self.artifact, self.options, self.settings = recipe, artifact, options, settings
        self.library: LoadedLibrary | None = None
        self.kernels: LoadedKernels | None = None
        self.reported = False  # By compile(), which says only once that it was not cached.
        self.shown = False  # Its log and dumps.

    @threads.cached_property
    def path(self) -> str:
        """A bundle's binary, or one that could not be stored, is given a file only when someone asks for one."""
        if self.artifact.path:
            return self.artifact.path
        from kilnjit._cache import side_files

        return side_files.file_with_content(
            self.settings, self.recipe.sources[0].name, f"binary{self.artifact.suffix}", self.artifact.binary
        )

    @property
    def is_loaded(self) -> bool:
        return self.library is not None or self.kernels is not None

    @property
    def state(self) -> set[str]:
        return {name for name, _, writable in self.artifact.report.variables if writable}
