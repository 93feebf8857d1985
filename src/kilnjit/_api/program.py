"""Defines Program: a library's sources under one set of options. It finds or builds the binary for each name.

A *plain* function needs no template arguments. Plain functions are built together; each template variant is built on
demand, as its own binary.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kilnjit import _devices, _toolchains
from kilnjit._api import source_capture
from kilnjit._api.binary import Binary
from kilnjit._build import make_recipe
from kilnjit._build.builder import Builder
from kilnjit._build.obtain import obtain
from kilnjit._model import template_args
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.languages import LANGUAGES
from kilnjit._model.options import Options
from kilnjit._model.queries import LAYOUT, Query
from kilnjit._model.recipe import DEVICE_CODE, Recipe
from kilnjit._model.sources import Origin, Sources
from kilnjit._system import settings, threads
from kilnjit._system.settings import Settings
from kilnjit._variables.library_state import LibraryState
from kilnjit.errors import NotPrebuiltError, ToolchainError, UnboundError

if TYPE_CHECKING:
    from kilnjit._devices.platform import Platform
    from kilnjit._model.formats.choice import Choice
    from kilnjit._toolchains.protocol import Backend

Found = tuple[Binary, EntryPoint]


class Program:
    def __init__(self, sources: Sources, options: Options, parent: Program | None = None) -> None:
        self.sources = sources
        self.options = options
        # A program made by `with_options` shares its parent's builds and global variables.
        self._builder: Builder = parent._builder if parent else Builder(sources)
        self.state: LibraryState = parent.state if parent else LibraryState(has_one_source=len(sources.origins) == 1)
        self._relatives: dict[Options, Program] = parent._relatives if parent else {}
        self._relatives.setdefault(options, self)
        self._binaries: dict[tuple[object, ...], Binary] = {}
        self._answers: dict[tuple[object, ...], tuple[Recipe, bytes]] = {}
        self._targets: dict[int | None, tuple[str, ...]] = {}
        self.choices: dict[str, Choice] = {}  # The autotuning results in use, to be saved with prebuilt binaries.

    @staticmethod
    def of(origins: Sequence[Origin], given: Mapping[str, object]) -> Program:
        defaults = Options(default_timeout=min(LANGUAGES[origin.lang].timeout for origin in origins))
        return Program(Sources(origins), defaults.updated(given))

    @property
    def backend(self) -> Backend[Any]:
        return _toolchains.get(self.sources.backend)

    @threads.cached_property
    def platform(self) -> Platform:
        target = _devices.choose_target(self.sources.backend, self.options.arch, settings.read())
        return _devices.get(self.backend.platform_for(target))

    def with_options(self, given: Mapping[str, object]) -> Program:
        options = self.options.updated(given)
        return self._relatives.get(options) or Program(self.sources, options, self)

    def binaries(self) -> list[Binary]:
        return list(dict.fromkeys(self._binaries.copy().values()))

    def shared_recipes(self) -> list[Recipe]:
        """Return the recipes used so far for plain functions and for queries about a constant or a type's layout."""
        plain = [binary.recipe for binary in self.binaries() if not binary.recipe.entries]
        return [*plain, *(recipe for recipe, _ in list(self._answers.values()))]

    def mentions(self, name: str) -> bool:
        return any(_mentions(text, name) for text in self.sources.peek())

    def only_template(self) -> str:
        from kilnjit._api import name_errors

        return name_errors.only_template(self.sources)

    def resolve(self, name: str | None, on_device: bool, device: int | None = None) -> Found:
        """Return the binary and the entry point for `name`, building if needed. `name=None` selects the only kernel."""
        if on_device and not self.backend.has_kernels:
            from kilnjit._api import name_errors

            raise name_errors.no_kernels(self.sources, name)
        binary, entry = self._find_only_kernel(device) if name is None else self._find_by_name(name, on_device, device)
        if entry.problem:
            from kilnjit._api import name_errors

            raise name_errors.unusable(entry)
        source_capture.note(self.sources, self.options)
        if binary.options.asks_for_reports or "warning" in binary.artifact.report.log:
            from kilnjit._api import reports

            reports.apply(binary, entry)
        return binary, entry

    def _find_by_name(self, name: str, on_device: bool, device: int | None) -> Found:
        base, arguments, overload = template_args.split_name(name)

        def check() -> None:  # Runs only before a compile, so that a cache hit does not scan the source.
            from kilnjit._api import name_errors

            name_errors.check(self.sources, self.options, base, bool(arguments), on_device)

        candidate_sources = self.candidate_sources(base, on_device)
        plain: list[Found] = []
        if not arguments:
            # Plain host functions share one binary across all sources, whereas kernels have one binary per source.
            entry_sources = candidate_sources if on_device else [0]
            binaries = [self.binary(on_device, entry_source, (), device, check) for entry_source in entry_sources]
            plain = [(binary, entry) for binary, entry in _entry_points(binaries) if entry.name == base]
            chosen = [(binary, entry) for binary, entry in plain if overload is None or _is_spelled_as(entry, overload)]
            if len(chosen) == 1:
                return chosen[0]
            if chosen:
                from kilnjit._api import name_errors

                # An inline function from a header appears once per source that includes it, which is not an ambiguity.
                are_alike = len({str(_parameter_types(entry)) for _, entry in chosen}) == 1
                if are_alike and not any(name_errors.defines(text, base) for text in self.sources.peek()):
                    return chosen[0]
                raise name_errors.ambiguous([entry for _, entry in chosen], on_device)

        # No plain function matches, so build a separate binary for this name.
        for entry_source in candidate_sources:
            try:
                binary = self.binary(on_device, entry_source, (name,), device, check)
                break
            except (UnboundError, NotPrebuiltError):
                if entry_source == candidate_sources[-1]:
                    raise
        entry = binary.entry(base + arguments, overload)
        # `name` may be a plain function under another spelling, such as `f(unsigned)` for `f(unsigned int)`. If so, use
        # the plain binary, since the one just built has a separate copy of the global variables.
        for plain_binary, plain_entry in plain:
            if entry.signature and _parameter_types(plain_entry) == _parameter_types(entry):
                return plain_binary, plain_entry
        return binary, entry

    def _find_only_kernel(self, device: int | None) -> Found:
        def check() -> None:
            from kilnjit._api import name_errors

            name_errors.check_unnamed(self.sources, self.options)

        entry_sources = self.candidate_sources("", on_device=True)
        binaries = [self.binary(True, entry_source, (), device, check) for entry_source in entry_sources]
        kernels = [symbol for binary in _distinct(binaries) for symbol in binary.artifact.report.kernels]
        entry_points = _entry_points(binaries)
        found = [(binary, entry) for binary, entry in entry_points if entry.symbol in kernels]
        if len(kernels) == len(found) == 1:
            return found[0]
        from kilnjit._api import name_errors

        kernels = name_errors.own_kernels(self.sources, kernels)
        found = [(binary, entry) for binary, entry in found if entry.symbol in kernels]
        if len(kernels) == len(found) == 1:
            return found[0]
        raise name_errors.not_one_kernel(self.sources, kernels, [entry for _, entry in entry_points])

    def candidate_sources(self, name: str, on_device: bool) -> list[int]:
        """Return the indices of the sources that may define `name`, the likeliest first."""
        origins = self.sources.origins
        indices = [index for index, origin in enumerate(origins) if LANGUAGES[origin.lang].has_kernels or not on_device]
        if len(indices) == 1 or not name:
            return indices
        from kilnjit._api import name_errors

        texts = self.sources.peek()
        defining = [index for index in indices if name_errors.defines(texts[index], name)]
        return defining or sorted(indices, key=lambda index: not _mentions(texts[index], name))

    def recipe(
        self,
        on_device: bool,
        entry_source: int,
        entries: tuple[str, ...],
        device: int | None,
        texts: list[bytes],
        links_device_code: bool = False,
    ) -> tuple[Recipe, Options, Settings]:
        """Return a binary's recipe (all that is needed to build it), and the options and settings for the build.

        Host code links all sources together. Kernels are built one source at a time, unless `links_device_code` is set.
        """
        environment = self._builder.environment()
        options = self.options.under(environment)
        origins = self.sources.origins
        if on_device:
            indices = self.candidate_sources("", on_device) if links_device_code else [entry_source]
            origins = tuple(origins[index] for index in indices)
            texts = [texts[index] for index in indices]
            entry_source = indices.index(entry_source) if entries else 0
        kind = DEVICE_CODE if on_device else "shared"
        recipe = make_recipe.from_sources(
            kind, origins, texts, options, environment, self._target(device), links_device_code=links_device_code
        )
        recipe = recipe._replace(entries=entries, entry_source=entry_source)
        return recipe, options, options.applied_to(environment)

    def _target(self, device: int | None) -> tuple[str, ...]:
        """Return the architectures to build for. Memoised, so that a later environment change causes no rebuild."""
        if device not in self._targets:
            arch = self.options.arch
            self._targets[device] = _devices.choose_target(self.sources.backend, arch, settings.read(), device)
        return self._targets[device]

    def binary(
        self,
        on_device: bool,
        entry_source: int,
        entries: tuple[str, ...],
        device: int | None,
        check: Callable[[], None] = lambda: None,
    ) -> Binary:
        """Return the binary for the functions named in `entries`. Empty `entries` means all the plain functions.

        `check` is called before a build, and raises an error if the requested name is sure to be wrong.
        """
        if self.backend.has_targets and not self._targets:
            try:
                self._target(device)
            except ToolchainError:
                check()  # If the function name is wrong too, report that error first.
                raise
        # Host code must keep a single copy of its globals, so its key omits the target: the first build is reused.
        key = (on_device, entry_source, entries, self._target(device) if on_device else None)
        if key not in self._binaries:
            make = functools.partial(self.recipe, on_device, entry_source, entries, device)
            binary = Binary(*self._builder.build(self.options, make, check))
            if binary.recipe.is_device_link:  # A device link puts the kernels of all sources into one binary.
                binary = self._binaries.setdefault((binary.recipe,), binary)
            self._binaries.setdefault(key, binary)
        return self._binaries[key]

    def derived_binary(self, recipe: Recipe, original: Binary) -> Binary:
        """Return the binary for `recipe`, which is a modified copy of `original.recipe`."""
        key = (recipe,)
        if key not in self._binaries:
            artifact = obtain(recipe, original.settings)
            self.sources.register_build(self.sources.read(), artifact)
            self._binaries.setdefault(key, Binary(recipe, artifact, original.options, original.settings))
        return self._binaries[key]

    def answer(self, query: Query, on_device: bool, source_index: int, target: tuple[str, ...] = ()) -> bytes:
        """Ask the compiler for a constant or a type's layout, and return JSON. `target` overrides the architectures."""
        key = (query, on_device, source_index, target)
        if key not in self._answers:
            environment = self._builder.environment()
            options = self.options.under(environment)
            texts = self.sources.read()
            origins = self.sources.origins
            kind = DEVICE_CODE if on_device else "object"
            whole = make_recipe.from_sources(kind, origins, texts, options, environment, target or self._target(None))
            recipe = whole._replace(sources=(whole.sources[source_index],), entries=(str(query),))
            recipe = _toolchains.get(recipe.backend).for_query(recipe, with_types=query.kind == LAYOUT)
            artifact = obtain(recipe, options.applied_to(environment))
            self._builder.register(texts, artifact, environment)
            self._answers[key] = recipe, artifact.binary
        _, answer = self._answers[key]
        return answer

    def dtypes_for(self, entry: EntryPoint) -> dict[str, str]:
        """Return the `dtypes` option, after checking that each key is a parameter of some function in the library."""
        dtypes = dict(self.options.dtypes)
        if unknown := [name for name in dtypes if entry.signature and name not in entry.signature.names]:
            from kilnjit._api import name_errors

            known = [other for binary in self.binaries() for other in binary.artifact.report.entries]
            name_errors.check_dtypes(self.sources, unknown, known)
        return dtypes


def _entry_points(binaries: Sequence[Binary]) -> list[Found]:
    return [(binary, entry) for binary in _distinct(binaries) for entry in binary.artifact.report.entries]


def _distinct(binaries: Sequence[Binary]) -> Sequence[Binary]:
    """Drop redundant binaries. A device-linked binary contains every source's kernels, so it replaces the others."""
    linked = [binary for binary in binaries if len(binary.recipe.sources) > 1]
    return linked[:1] or binaries


def _mentions(text: bytes, name: str) -> bool:
    unqualified = name.rpartition("::")[2].encode()
    return bool(re.search(rb"\b%s\b" % re.escape(unqualified), text))


def _parameter_types(entry: EntryPoint) -> list[str] | None:
    return [type.text for type in entry.signature.types] if entry.signature else None


def _is_spelled_as(entry: EntryPoint, overload: str) -> bool:
    """Say whether `overload` matches the entry point's parameter types, in the source's or the compiler's spelling."""
    types = _parameter_types(entry)
    spellings = [entry.overload, None if types is None else ",".join(types)]
    return any(text.replace(" ", "") == overload.replace(" ", "") for text in spellings if text is not None)
