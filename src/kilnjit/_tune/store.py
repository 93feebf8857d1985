"""Reads and writes tuning results (*choices*) in the cache, in prebuilt bundles, and in the KILNJIT_RECORD file."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kilnjit._api.callables import Function, Kernel
from kilnjit._api.program import Program
from kilnjit._build import bundle_inputs, bundle_reader, record_writer
from kilnjit._cache import choices
from kilnjit._cache import store as cache_store
from kilnjit._model import template_args
from kilnjit._model.artifact import Artifact
from kilnjit._model.formats import choice as choice_format
from kilnjit._model.formats.choice import Choice, StoredCandidate
from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state, log, settings
from kilnjit._system.hashing import digest_of
from kilnjit._system.paths import resolve


class CandidateOutcome(NamedTuple):
    """What is known of one candidate. _model/formats/choice.py describes the fields."""

    seconds: float | None = None
    problem: str = ""
    disagrees_with: str = ""
    is_faulty: bool = False
    right_for: frozenset[str] = frozenset()
    wrong_for: frozenset[str] = frozenset()
    detail: str = ""  # May contain array values, so it is never stored.

    def joined(self, stored: CandidateOutcome) -> CandidateOutcome:
        """Merge in another process's outcome. If that process dropped the candidate, drop the candidate here too."""
        if stored.seconds is None and stored.problem and self.right_for:
            return stored
        return self._replace(right_for=self.right_for | stored.right_for, wrong_for=self.wrong_for | stored.wrong_for)


def outcomes_in(choice: Choice) -> dict[str, CandidateOutcome]:
    return {
        name: CandidateOutcome(*trial, disagrees_with, is_faulty, frozenset(right_for), frozenset(wrong_for))
        for (name, disagrees_with, is_faulty, right_for, wrong_for), trial in zip(
            choice.candidates, choice.trials, strict=True
        )
    }


def recipe_of(function: Function | Kernel, device: int | None) -> Recipe:
    """Return the recipe (the inputs of a build) for a function's source file, without building anything."""
    program, on_device = function._program, function._on_device
    name = template_args.split_name(function._name)[0] if function._name else ""
    source = program.candidate_sources(name, on_device)[0]
    return program.recipe(on_device, source, (), device, program.sources.read())[0]


def options_outside_recipe(program: Program) -> object:
    """Return the options that affect tuning but are not in a recipe, or None if none of them is set."""
    options = program.options.under(settings.read())
    compiler = "" if options.compiler == "auto" else os.path.basename(options.compiler)
    values = [compiler, options.forbid_spills, options.forbid_local_memory, options.dtypes]
    return values if any(values) else None


class ChoiceStore:
    """Reads and writes the choices for one set of candidates. All candidates are built from the same sources."""

    def __init__(self, programs: Iterable[Program]) -> None:
        self._programs = list(dict.fromkeys(programs))
        first = self._programs[0]
        self.settings = first.options.under(settings.read()).applied_to(settings.read())
        self._base_folder = first.sources.base_folder
        self.failed_builds: list[tuple[Recipe, Artifact]] = []  # Tracked because a header edit may fix these builds.

    def claim(self, choice: Choice) -> contextlib.AbstractContextManager[object]:
        """Lock a choice's key, so that only one process measures. Others on the same device model reuse the result."""
        cache = cache_store.Store(self.settings)
        return cache.claim(f"tuning-{digest_of(choice.key)}", f"the tuning of {choice.label}")

    def read(self, key: str) -> Choice | None:
        """Return the most complete valid choice from the cache or a bundle. The cache may be newer than the bundles."""
        found = list(choices.read(self.settings, key))
        for bundle in bundle_reader.open_all(self.settings.bundle_paths):
            with contextlib.suppress(ValueError):  # The choice is damaged, or of another format.
                found += map(choice_format.from_json, bundle.choices(key))
        return max(filter(self._has_same_headers, found), key=_knowledge, default=None)

    def read_all(self, prefix: str) -> Iterator[Choice]:
        keys = choices.keys(self.settings, prefix)
        for bundle in bundle_reader.open_all(self.settings.bundle_paths):
            keys |= bundle.choice_keys(prefix)
        return filter(None, map(self.read, sorted(keys)))

    def note_use(self, choice: Choice) -> None:
        """Add a choice to the KILNJIT_RECORD file, and to any bundle that `precompile` writes for these programs."""
        for program in self._programs:
            program.choices[choice.key] = choice
        if record := self.settings.get("KILNJIT_RECORD"):
            record_writer.add_choice(record, choice)

    def write(self, earlier: Choice, outcomes: Mapping[str, CandidateOutcome]) -> None:
        builds = [(binary.recipe, binary.artifact) for program in self._programs for binary in program.binaries()]
        states = dict(earlier.files)
        for recipe, artifact in (*builds, *self.failed_builds):
            if artifact.why_uncacheable:
                log.warn(f"the choice for {earlier.label} is not stored, since {artifact.why_uncacheable}.")
                return
            links = bundle_inputs.links_of(recipe, self.settings)
            for path, state in bundle_inputs.user_headers(recipe, artifact, self.settings).items():
                states[os.path.relpath(resolve(path, links), self._base_folder)] = state
        files = tuple(sorted(states.items()))
        times = [math.inf if outcome.seconds is None else outcome.seconds for outcome in outcomes.values()]
        choice = earlier._replace(
            winner=times.index(min(times)),
            headers=digest_of(files),
            trials=tuple((outcome.seconds, outcome.problem) for outcome in outcomes.values()),
            files=files,
            candidates=tuple(_stored(name, outcome) for name, outcome in outcomes.items()),
            has_kinds=True,
        )
        choices.write(self.settings, choice)
        self.note_use(choice)

    def _has_same_headers(self, choice: Choice) -> bool:
        """Say whether a choice's headers are unchanged. Skip missing folders: a bundle may ship without its headers."""
        states = {os.path.normpath(os.path.join(self._base_folder, path)): state for path, state in choice.files}
        shipped = {path: state for path, state in states.items() if os.path.isdir(os.path.dirname(path))}
        return file_state.first_change(shipped, {}, b"")[0] is None


def _stored(name: str, outcome: CandidateOutcome) -> StoredCandidate:
    right_for, wrong_for = tuple(sorted(outcome.right_for)), tuple(sorted(outcome.wrong_for))
    return StoredCandidate(name, outcome.disagrees_with, outcome.is_faulty, right_for, wrong_for)


def _knowledge(choice: Choice) -> tuple[int, ...]:
    dropped = sum(seconds is None for seconds, _ in choice.trials)
    kinds = sum(len(item.right_for) + len(item.wrong_for) for item in choice.candidates)
    return choice.has_kinds, len(choice.candidates), dropped, kinds
