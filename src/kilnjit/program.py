"""A Program: a library's sources under one set of options, and the binaries that it has come to need."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kilnjit import backends, collecting, counters, log, recipes, settings, supply, templates, threads
from kilnjit.artifact import Artifact, Entry
from kilnjit.errors import ArgumentError, LoadError, NotPrebuiltError, SourceChangedError, ToolchainError, UnboundError
from kilnjit.languages import LANGUAGES
from kilnjit.options import Options
from kilnjit.recipe import Recipe
from kilnjit.settings import Settings
from kilnjit.sources import Origin, Sources

_READ_ATTEMPTS = 3


class Binary:
    """An artifact, with what it was built from, and its module once it is loaded."""

    def __init__(self, recipe: Recipe, artifact: Artifact, options: Options, settings: Settings) -> None:
        self.recipe, self.artifact, self.options, self.settings = recipe, artifact, options, settings
        self.module: Any = None
        self.reported = False  # By compile(), which says only once that it was not cached.
        self.shown = False  # Its log and dumps.

    @threads.cached_property
    def path(self) -> str:
        """A bundle's binary, or one that could not be stored, is given a file only when someone asks for one."""
        if self.artifact.path:
            return self.artifact.path
        from kilnjit.cache import extras

        return extras.somewhere(
            self.settings, self.recipe.sources[0].name, f"binary{self.artifact.suffix}", self.artifact.binary
        )

    @property
    def state(self) -> set[str]:
        return {name for name, _, writable in self.artifact.report.variables if writable}


Found = tuple[Binary, Entry]


class Program:
    def __init__(self, sources: Sources, options: Options, family: dict[Options, Program] | None = None) -> None:
        self.sources, self.options = sources, options
        self._family = {options: self} if family is None else family
        self._binaries: dict[tuple[object, ...], Binary] = {}
        self._targets: dict[int | None, tuple[str, ...]] = {}
        self._loading = threads.Lock()
        self._warned = False

    @staticmethod
    def of(origins: Sequence[Origin], given: Mapping[str, object]) -> Program:
        defaults = Options(timeout=min(LANGUAGES[origin.lang].timeout for origin in origins))
        return Program(Sources(origins), defaults.updated(given))

    def with_options(self, given: Mapping[str, object]) -> Program:
        options = self.options.updated(given)
        return self._family.setdefault(options, Program(self.sources, options, self._family))

    def binaries(self) -> list[Binary]:
        """Those that it has needed so far."""
        return list(self._binaries.values())

    def mentions(self, name: str) -> bool:
        return any(_mentions(text, name) for text in self.sources.peek())

    def only_template(self) -> str:
        from kilnjit import naming

        return naming.only_template(self.sources)

    def resolve(self, name: str | None, on_device: bool, device: int | None = None) -> Found:
        """The binary that has an entry. With no name, the only kernel."""
        if on_device and self.sources.backend != "cuda":
            call = f"lib[{name!r}](...)" if name else "lib.name(...)"
            if self.sources.backend == "ascend":
                raise ArgumentError("an Ascend kernel is launched by its host function, such as lib.call_kernel(...).")
            raise ArgumentError(
                f"{self.sources.label} is host code, so it has no kernels. Call a function as {call}, "
                "or load CUDA source with lang='cuda'."
            )
        binary, entry = self._only_kernel(device) if name is None else self._named(name, on_device, device)
        if entry.problem:
            from kilnjit import naming

            raise naming.unusable(entry)
        collecting.note(self.sources, self.options)
        options = binary.options
        if options.asks_for_reports:
            from kilnjit import reports

            reports.apply(binary, entry)
        return binary, entry

    def _named(self, name: str, on_device: bool, device: int | None) -> Found:
        base, arguments, overload = templates.split_name(name)

        def check() -> None:  # Only on the way to a build: a warm start does not scan.
            from kilnjit import naming

            naming.check(self.sources, base, bool(arguments), on_device)

        homes = self.homes(base, on_device)
        plain: list[Found] = []
        if not arguments:
            binaries = [self.binary(on_device, home, (), device, check) for home in (homes if on_device else [0])]
            plain = [
                (binary, entry) for binary in binaries for entry in binary.artifact.report.entries if entry.name == base
            ]
            chosen = [found for found in plain if overload is None or _spelled_as(found[1], overload)]
            if len(chosen) == 1:
                return chosen[0]
            if chosen:
                from kilnjit import naming

                raise naming.ambiguous([entry for _, entry in chosen], on_device)

        for home in homes:
            try:
                binary = self.binary(on_device, home, (name,), device, check)
                break
            except (UnboundError, NotPrebuiltError):
                if home == homes[-1]:
                    raise
        by_name = {(entry.name, entry.overload): entry for entry in binary.artifact.report.entries}
        if not (entry := by_name.get((base + arguments, overload))):
            raise LoadError(f"the stored binary of {binary.recipe.label} is damaged: it does not describe {name}.")
        # An overload that was spelled another way is still one of the plain functions, and shares their state.
        return next(
            (found for found in plain if entry.signature and _types(found[1]) == _types(entry)), (binary, entry)
        )

    def _only_kernel(self, device: int | None) -> Found:
        def check() -> None:
            from kilnjit import naming

            naming.check_unnamed(self.sources)

        binaries = [self.binary(True, home, (), device, check) for home in self.homes("", True)]
        kernels = [symbol for binary in binaries for symbol in binary.artifact.report.kernels]
        found = [
            (binary, entry)
            for binary in binaries
            for entry in binary.artifact.report.entries
            if entry.symbol in kernels
        ]
        if len(kernels) == 1 and found:
            return found[0]
        from kilnjit import naming

        raise naming.not_one_kernel(
            self.sources, kernels, [entry for binary in binaries for entry in binary.artifact.report.entries]
        )

    def homes(self, name: str, on_device: bool) -> list[int]:
        """The sources in which a name may be found."""
        origins = self.sources.origins
        every = [index for index, origin in enumerate(origins) if origin.lang == "cuda" or not on_device]
        if len(every) == 1 or not name:
            return every
        from kilnjit import naming

        texts = self.sources.peek()
        defining = [index for index in every if naming.defines(texts[index], name)]
        return defining or sorted(every, key=lambda index: not _mentions(texts[index], name))

    def recipe(
        self, on_device: bool, home: int, entries: tuple[str, ...], device: int | None, texts: list[bytes]
    ) -> tuple[Recipe, Options, Settings]:
        """Kernels are built a source at a time, as nvcc does without -rdc. Host code is linked as a whole."""
        environment = settings.read()
        options = self.options.under(environment)
        chosen = slice(home, home + 1) if on_device else slice(None)
        kind = "cubin" if on_device else "shared"
        recipe = recipes.prepare(
            kind, self.sources.origins[chosen], texts[chosen], options, environment, self._target(device)
        )
        return recipe._replace(entries=entries, home=0 if on_device else home), options, options.applied_to(environment)

    def _target(self, device: int | None) -> tuple[str, ...]:
        """Settled once a device, so that the plain kernels stay in one binary whatever the environment does."""
        if device not in self._targets:
            self._targets[device] = recipes.target(self.sources.origins, self.options, settings.read(), device)
        return self._targets[device]

    def binary(
        self, on_device: bool, home: int, entries: tuple[str, ...], device: int | None, check: Callable[[], None]
    ) -> Binary:
        if self.sources.backend != "host" and not self._targets:
            try:
                self._target(device)
            except ToolchainError:
                check()  # A wrong name is the likelier thing to mend first.
                raise
        # Host code has one copy of its state, so it stays with the first GPU that it was built for.
        slot = (on_device, home, entries, self._target(device) if on_device else None)
        attempts = 0
        while slot not in self._binaries:
            texts, attempts = self.sources.read(), attempts + 1
            recipe, options, environment = self.recipe(on_device, home, entries, device, texts)
            try:
                artifact = supply.obtain(recipe, environment, check)
            except SourceChangedError:  # Edited while it compiled. If nothing has the old text, take the new.
                if self.sources.in_use or attempts == _READ_ATTEMPTS:
                    raise
            else:
                self.sources.admit(texts, artifact)
                self._binaries.setdefault(slot, Binary(recipe, artifact, options, environment))
        return self._binaries[slot]

    def load(self, binary: Binary) -> Any:
        with self._loading.held():
            if binary.module is None:
                self._warn_of_split_state(binary)
                loader = backends.module(binary.recipe.backend, "loader")
                kind = loader.DeviceModule if binary.recipe.kind == "cubin" else loader.Module
                binary.module = kind(binary.artifact, binary.recipe)
                counters.loads.append(None)
        return binary.module

    def _warn_of_split_state(self, binary: Binary) -> None:
        recipe = binary.recipe
        others = [
            other
            for other in self.binaries()
            if other.module and other.recipe.target == recipe.target
            if recipe.sources[0] in other.recipe.sources or other.recipe.sources[0] in recipe.sources
        ]
        split = sorted({name for other in others for name in other.state & binary.state})
        if split and not self._warned:
            self._warned = True
            log.warn(
                f"{recipe.label} is built as a binary of its own, so it has its own copy of {', '.join(split[:5])}. "
                "Pass such state as an argument, or reach it only through plain functions of the source file itself.",
            )

    def dtypes_for(self, entry: Entry) -> dict[str, str]:
        dtypes = dict(self.options.dtypes)
        if unknown := [name for name in dtypes if entry.signature and name not in entry.signature.names]:
            from kilnjit import naming

            known = [entry for binary in self.binaries() for entry in binary.artifact.report.entries]
            naming.check_dtypes(self.sources, unknown, known)
        return dtypes


def _mentions(text: bytes, name: str) -> bool:
    return bool(re.search(rb"\b%s\b" % re.escape(name.rpartition("::")[2].encode()), text))


def _types(entry: Entry) -> list[str] | None:
    return [type.text for type in entry.signature.types] if entry.signature else None


def _spelled_as(entry: Entry, overload: str) -> bool:
    spellings = [entry.overload, None if (types := _types(entry)) is None else ",".join(types)]
    return overload.replace(" ", "") in (text.replace(" ", "") for text in spellings if text is not None)
