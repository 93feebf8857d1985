"""The schema of a Recipe, as records and captures hold it.

The names of these fields are in users' files, so they must not change. A new field needs a default.
"""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._model.recipe import Framework, Recipe, Source


class StoredSource(NamedTuple):
    path: str
    lang: str
    text: bytes


class StoredFramework(NamedTuple):
    abi: str
    anchors: tuple[tuple[str, str], ...]  # This is Framework.links.
    preprocessor: tuple[str, ...]
    link_flags: tuple[str, ...]


class StoredRecipe(NamedTuple):
    """A Recipe in its stored form. The fields are documented in _model/recipe.py."""

    backend: str
    kind: str
    sources: tuple[StoredSource, ...]
    entries: tuple[str, ...] | None = ()
    home: int = 0  # This is Recipe.entry_source.
    roots: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    host_flags: tuple[str, ...] = ()
    cpp_flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()
    preprocessor: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    std: str = ""
    target: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    compiler: str = "auto"
    framework: StoredFramework | None = None

    @staticmethod
    def of(recipe: Recipe) -> StoredRecipe:
        framework = None
        if given := recipe.framework:
            framework = StoredFramework(given.abi, given.links, given.preprocessor, given.link_flags)
        return StoredRecipe(
            backend=recipe.backend,
            kind=recipe.kind,
            sources=tuple(StoredSource(source.path, source.lang, source.text) for source in recipe.sources),
            entries=recipe.entries,
            home=recipe.entry_source,
            roots=recipe.roots,
            flags=recipe.flags,
            host_flags=recipe.host_flags,
            cpp_flags=recipe.cpp_flags,
            link_flags=recipe.link_flags,
            run_paths=recipe.run_paths,
            preprocessor=recipe.preprocessor,
            files=recipe.files,
            std=recipe.std,
            target=recipe.target,
            features=recipe.features,
            compiler=recipe.compiler,
            framework=framework,
        )

    def to_recipe(self) -> Recipe:
        framework = None
        if stored := self.framework:
            framework = Framework(stored.abi, stored.anchors, stored.preprocessor, stored.link_flags)
        return Recipe(
            backend=self.backend,
            kind=self.kind,
            sources=tuple(Source(source.path, source.lang, source.text) for source in self.sources),
            entries=self.entries,
            entry_source=self.home,
            roots=self.roots,
            flags=self.flags,
            host_flags=self.host_flags,
            cpp_flags=self.cpp_flags,
            link_flags=self.link_flags,
            run_paths=self.run_paths,
            preprocessor=self.preprocessor,
            files=self.files,
            std=self.std,
            target=self.target,
            features=self.features,
            compiler=self.compiler,
            framework=framework,
        )
