"""The schema of a Recipe (a build's inputs), as stored in records (lists of builds) and captures (saved calls).

The names of these fields are in users' files, so they must not change. A new field needs a default.
"""

from __future__ import annotations

from typing import NamedTuple

from kilnjit._model.recipe import Framework, Recipe, Source


class StoredSource(NamedTuple):
    path: str
    lang: str
    text: str  # Bytes that are not UTF-8 are kept as surrogates.

    @staticmethod
    def of(source: Source) -> StoredSource:
        return StoredSource(source.path, source.lang, source.text.decode(errors="surrogateescape"))

    def to_source(self) -> Source:
        return Source(self.path, self.lang, self.text.encode(errors="surrogateescape"))


class StoredFramework(NamedTuple):
    abi: str
    anchors: tuple[tuple[str, str], ...]  # Called `links` in Framework.
    preprocessor: tuple[str, ...]
    link_flags: tuple[str, ...]


class StoredRecipe(NamedTuple):
    """A Recipe in its stored form. The fields are documented in _model/recipe.py."""

    backend: str
    kind: str
    sources: tuple[StoredSource, ...]
    entries: tuple[str, ...] | None = ()
    home: int = 0  # Called `entry_source` in Recipe.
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
    modes: tuple[str, ...] = ()

    @staticmethod
    def of(recipe: Recipe) -> StoredRecipe:
        fields = recipe._asdict()
        del fields["attachment"]
        fields["home"] = fields.pop("entry_source")
        fields["sources"] = tuple(map(StoredSource.of, recipe.sources))
        if given := recipe.framework:
            fields["framework"] = StoredFramework(given.abi, given.links, given.preprocessor, given.link_flags)
        return StoredRecipe(**fields)

    def to_recipe(self) -> Recipe:
        fields = self._asdict()
        fields["entry_source"] = fields.pop("home")
        fields["sources"] = tuple(source.to_source() for source in self.sources)
        if stored := self.framework:
            fields["framework"] = Framework(stored.abi, stored.anchors, stored.preprocessor, stored.link_flags)
        return Recipe(**fields)
