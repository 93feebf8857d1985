"""A Program: a library's sources under one set of options, and the binaries that it has come to need."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kilnjit import _backends
from kilnjit._api import source_capture
from kilnjit._api.binary import Binary
from kilnjit._build import make_recipe
from kilnjit._build.obtain import obtain
from kilnjit._recipe import template_args
from kilnjit._recipe.artifact import EntryPoint
from kilnjit._recipe.languages import LANGUAGES
from kilnjit._recipe.options import Options
from kilnjit._recipe.recipe import Recipe
from kilnjit._recipe.sources import Origin, Sources
from kilnjit._system import counters, log, settings, threads
from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError, NotPrebuiltError, SourceChangedError, ToolchainError, UnboundError

if TYPE_CHECKING:
    from kilnjit._backends.protocol import Backend, LoadedKernels, LoadedLibrary

_READ_ATTEMPTS = 3


Found = tuple[Binary, EntryPoint]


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

    @property
    def backend(self) -> Backend[Any]:
        return _backends.get(self.sources.backend)

    def with_options(self, given: Mapping[str, object]) -> Program:
        options = self.options.updated(given)
        return self._family.setdefault(options, Program(self.sources, options, self._family))

    def binaries(self) -> list[Binary]:
        """Those that it has needed so far."""
        return list(self._binaries.values())

    def mentions(self, name: str) -> bool:
        return any(_mentions(text, name) for text in self.sources.peek())

    def only_template(self) -> str:
        from kilnjit._api import name_errors

        return name_errors.only_template(self.sources)

    def resolve(self, name: str | None, on_device: bool, device: int | None = None) -> Found:
        """The binary that has an entry. With no name, the only kernel."""
        if on_device and not self.backend.has_kernels:
            from kilnjit._api import name_errors

            raise name_errors.no_kernels(self.sources, name)
        binary, entry = self._only_kernel(device) if name is None else self._named(name, on_device, device)
        if entry.problem:
            from kilnjit._api import name_errors

            raise name_errors.unusable(entry)
        source_capture.note(self.sources, self.options)
        options = binary.options
        if options.asks_for_reports:
            from kilnjit._api import reports

            reports.apply(binary, entry)
        return binary, entry

    def _named(self, name: str, on_device: bool, device: int | None) -> Found:
        base, arguments, overload = template_args.split_name(name)

        def check() -> None:  # Only on the way to a build: a warm start does not scan.
            from kilnjit._api import name_errors

            name_errors.check(self.sources, base, bool(arguments), on_device)

        candidate_sources = self.candidate_sources(base, on_device)
        plain: list[Found] = []
        if not arguments:
            binaries = [
                self.binary(on_device, entry_source, (), device, check)
                for entry_source in (candidate_sources if on_device else [0])
            ]
            plain = [
                (binary, entry) for binary in binaries for entry in binary.artifact.report.entries if entry.name == base
            ]
            chosen = [found for found in plain if overload is None or _spelled_as(found[1], overload)]
            if len(chosen) == 1:
                return chosen[0]
            if chosen:
                from kilnjit._api import name_errors

                raise name_errors.ambiguous([entry for _, entry in chosen], on_device)

        for entry_source in candidate_sources:
            try:
                binary = self.binary(on_device, entry_source, (name,), device, check)
                break
            except (UnboundError, NotPrebuiltError):
                if entry_source == candidate_sources[-1]:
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
            from kilnjit._api import name_errors

            name_errors.check_unnamed(self.sources)

        binaries = [
            self.binary(True, entry_source, (), device, check) for entry_source in self.candidate_sources("", True)
        ]
        kernels = [symbol for binary in binaries for symbol in binary.artifact.report.kernels]
        found = [
            (binary, entry)
            for binary in binaries
            for entry in binary.artifact.report.entries
            if entry.symbol in kernels
        ]
        if len(kernels) == 1 and found:
            return found[0]
        from kilnjit._api import name_errors

        raise name_errors.not_one_kernel(
            self.sources, kernels, [entry for binary in binaries for entry in binary.artifact.report.entries]
        )

    def candidate_sources(self, name: str, on_device: bool) -> list[int]:
        """The sources in which a name may be found."""
        origins = self.sources.origins
        every = [index for index, origin in enumerate(origins) if LANGUAGES[origin.lang].has_kernels or not on_device]
        if len(every) == 1 or not name:
            return every
        from kilnjit._api import name_errors

        texts = self.sources.peek()
        defining = [index for index in every if name_errors.defines(texts[index], name)]
        return defining or sorted(every, key=lambda index: not _mentions(texts[index], name))

    def recipe(
        self, on_device: bool, entry_source: int, entries: tuple[str, ...], device: int | None, texts: list[bytes]
    ) -> tuple[Recipe, Options, Settings]:
        """Kernels are built a source at a time, as nvcc does without -rdc. Host code is linked as a whole."""
        environment = settings.read()
        options = self.options.under(environment)
        chosen = slice(entry_source, entry_source + 1) if on_device else slice(None)
        kind = "cubin" if on_device else "shared"
        recipe = make_recipe.prepare(
            kind, self.sources.origins[chosen], texts[chosen], options, environment, self._target(device)
        )
        return (
            recipe._replace(entries=entries, entry_source=0 if on_device else entry_source),
            options,
            options.applied_to(environment),
        )

    def _target(self, device: int | None) -> tuple[str, ...]:
        """Settled once a device, so that the plain kernels stay in one binary whatever the environment does."""
        if device not in self._targets:
            self._targets[device] = make_recipe.target(self.sources.origins, self.options, settings.read(), device)
        return self._targets[device]

    def binary(
        self,
        on_device: bool,
        entry_source: int,
        entries: tuple[str, ...],
        device: int | None,
        check: Callable[[], None],
    ) -> Binary:
        if self.backend.has_targets and not self._targets:
            try:
                self._target(device)
            except ToolchainError:
                check()  # A wrong name is the likelier thing to mend first.
                raise
        # Host code has one copy of its state, so it stays with the first GPU that it was built for.
        slot = (on_device, entry_source, entries, self._target(device) if on_device else None)
        attempts = 0
        while slot not in self._binaries:
            texts, attempts = self.sources.read(), attempts + 1
            recipe, options, environment = self.recipe(on_device, entry_source, entries, device, texts)
            try:
                artifact = obtain(recipe, environment, check)
            except SourceChangedError:  # Edited while it compiled. If nothing has the old text, take the new.
                if self.sources.in_use or attempts == _READ_ATTEMPTS:
                    raise
            else:
                self.sources.register_build(texts, artifact)
                self._binaries.setdefault(slot, Binary(recipe, artifact, options, environment))
        return self._binaries[slot]

    def load_library(self, binary: Binary) -> LoadedLibrary:
        with self._loading.held():
            if binary.library is None:
                self._warn_of_split_state(binary)
                binary.library = _backends.get(binary.recipe.backend).load_library(binary.artifact, binary.recipe)
                counters.loads.append(None)
        return binary.library

    def load_kernels(self, binary: Binary) -> LoadedKernels:
        with self._loading.held():
            if binary.kernels is None:
                self._warn_of_split_state(binary)
                binary.kernels = _backends.get(binary.recipe.backend).load_kernels(binary.artifact, binary.recipe)
                counters.loads.append(None)
        return binary.kernels

    def _warn_of_split_state(self, binary: Binary) -> None:
        recipe = binary.recipe
        others = [
            other
            for other in self.binaries()
            if other.is_loaded and other.recipe.target == recipe.target
            if recipe.sources[0] in other.recipe.sources or other.recipe.sources[0] in recipe.sources
        ]
        split = sorted({name for other in others for name in other.state & binary.state})
        if split and not self._warned:
            self._warned = True
            log.warn(
                f"{recipe.label} is built as a binary of its own, so it has its own copy of {', '.join(split[:5])}. "
                "Pass such state as an argument, or reach it only through plain functions of the source file itself.",
            )

    def dtypes_for(self, entry: EntryPoint) -> dict[str, str]:
        dtypes = dict(self.options.dtypes)
        if unknown := [name for name in dtypes if entry.signature and name not in entry.signature.names]:
            from kilnjit._api import name_errors

            known = [entry for binary in self.binaries() for entry in binary.artifact.report.entries]
            name_errors.check_dtypes(self.sources, unknown, known)
        return dtypes


def _mentions(text: bytes, name: str) -> bool:
    return bool(re.search(rb"\b%s\b" % re.escape(name.rpartition("::")[2].encode()), text))


def _types(entry: EntryPoint) -> list[str] | None:
    return [type.text for type in entry.signature.types] if entry.signature else None


def _spelled_as(entry: EntryPoint, overload: str) -> bool:
    spellings = [entry.overload, None if (types := _types(entry)) is None else ",".join(types)]
    return overload.replace(" ", "") in (text.replace(" ", "") for text in spellings if text is not None)
