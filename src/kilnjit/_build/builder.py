"""Finds or builds the binaries of one library, and ensures that they all use the same source text and compilers."""

from __future__ import annotations

import functools
from collections.abc import Callable

from kilnjit import _toolchains
from kilnjit._build.obtain import find, obtain
from kilnjit._model.artifact import Artifact
from kilnjit._model.options import Options
from kilnjit._model.recipe import Recipe
from kilnjit._model.sources import Sources
from kilnjit._system import settings
from kilnjit._system.settings import Settings
from kilnjit.errors import SourceChangedError

_MAX_READS = 3

# A partial of `Program.recipe`. Its two remaining arguments are the source texts, and whether to link device code.
MakeRecipe = Callable[[list[bytes], bool], tuple[Recipe, Options, Settings]]


class Builder:
    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        # Keyed by recipe (the build's inputs), so that options that do not affect the code share one binary.
        self._built: dict[Recipe, tuple[Recipe, Artifact]] = {}
        self._first_settings: Settings | None = None
        self._options_with_device_link: set[Options] = set()

    def environment(self) -> Settings:
        """Return the current settings, except that the compiler settings stay as they were at the first build."""
        first = self._first_settings
        return settings.read().with_toolchain_of(first) if first else settings.read()

    def register(self, texts: list[bytes], artifact: Artifact, environment: Settings) -> None:
        """Note that the library uses this artifact. Later builds must have the same sources, headers and compilers."""
        self._sources.register_build(texts, artifact)
        self._first_settings = self._first_settings or environment.with_absolute_folders()

    def build(
        self, given: Options, make_recipe: MakeRecipe, check: Callable[[], None]
    ) -> tuple[Recipe, Artifact, Options, Settings]:
        """Read the sources and obtain a binary from them. `check` is called before a compile; see `obtain`."""
        for reads_left in reversed(range(_MAX_READS)):
            texts = self._sources.read()
            wanted, options, environment = make_recipe(texts, False)
            linked = functools.partial(make_recipe, texts, True)
            try:
                recipe, artifact = self._built.get(wanted) or self._obtain(wanted, linked, given, environment, check)
                break
            except SourceChangedError:
                # A source was edited during the compile. Retry, unless an earlier binary was built from the old text.
                if self._sources.in_use or not reads_left:
                    raise
        self.register(texts, artifact, environment)
        self._built.setdefault(wanted, (recipe, artifact._replace(cached=True)))
        return recipe, artifact, options, environment

    def _obtain(
        self,
        separate: Recipe,
        make_linked: Callable[[], tuple[Recipe, Options, Settings]],
        given: Options,
        environment: Settings,
        check: Callable[[], None],
    ) -> tuple[Recipe, Artifact]:
        """Find or build the recipe `separate`. If its device code needs linking, use `make_linked`'s recipe instead."""
        backend = _toolchains.get(self._sources.backend)
        if not backend.has_kernels:
            return separate, obtain(separate, environment, check)
        must_link = given in self._options_with_device_link or separate.is_relocatable
        artifact = None if must_link else find(separate, environment)
        if artifact and not backend.needs_device_link(artifact.report.log):
            return separate, artifact
        from kilnjit._build.retries import device_link

        linked, _, _ = make_linked()
        recipe, artifact = device_link.obtain_either(separate, linked, must_link, environment, check)
        if recipe is linked:
            self._options_with_device_link.add(given)
        return recipe, artifact
