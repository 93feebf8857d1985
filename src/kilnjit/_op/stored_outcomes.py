"""Stores the outcomes of an operator's candidates, as one tuning choice for each device and value of its key.

A choice's key has three parts: digests of the declaration, of the inputs' dtypes, and of the device and the sizes. So
the choices of one operator can be listed.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kilnjit._cache import choices
from kilnjit._cache.store import Store
from kilnjit._call.dtypes import dtype_name
from kilnjit._capture import arguments
from kilnjit._formats.choice import Choice, StoredCandidate
from kilnjit._op.family import Callee
from kilnjit._op.measurement import Outcome
from kilnjit._op.spec import Spec
from kilnjit._op.tune_spec import TuneSpec
from kilnjit._recipe import template_args
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.hashing import digest_of
from kilnjit._tune import choice_keys, stored
from kilnjit._tune.candidates import options_outside_recipe


class Key(NamedTuple):
    dtypes: tuple[str, ...]
    device: str
    sizes: tuple[int, ...]


class Known(NamedTuple):
    """What is known for one key."""

    outcomes: dict[str, Outcome]
    files: choice_keys.HeaderStates = ()


def value_text(value: object) -> str:
    """Return an entry of `values` as text that is the same in every process."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {value_text(item)}" for name, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return "(" + ", ".join(map(value_text, value)) + ")"
    if value is None or isinstance(value, str | bytes | int | float | complex):
        return str(value)
    if array := arguments.describe(value):
        return f"{array.dtype}{list(array.shape)}" if array.shape else str(value)
    if hasattr(value, "__index__") and not isinstance(value, type):
        return str(operator.index(value))
    has_own_text = type(value).__repr__ is not object.__repr__ and not callable(value)
    return dtype_name(value) or (str(value) if has_own_text else type(value).__name__)


def candidate_text(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value_text(values[name])}" for name in sorted(values)) or "as it is"


class Storage:
    """The stored choices of one operator. `declared` has none of a candidate's values."""

    def __init__(self, callee: Callee, declared: Spec, tuning: TuneSpec, device_index: int | None) -> None:
        self._program = program = callee.callable._program
        self._label = callee.label
        self._base_folder = choice_keys.base_folder(program)
        self.settings = stored.settings_for(program)
        on_device = callee.callable._on_device
        source = program.candidate_sources(template_args.split_name(callee.name)[0], on_device)[0]
        recipe, _, _ = program.recipe(on_device, source, (), device_index, program.sources.read())
        # The conditions only say which candidates to try, so a change to them leaves the outcomes valid.
        shapes = [(array.name, array.has_batch, array.is_const) for array in declared.arrays]
        texts = [item.text for item in declared._replace(conditions=()).expressions()]
        maps = {name: (item.array, *item.numbers, value_text(item.constants)) for name, item in declared.maps.items()}
        declaration = [shapes, texts, list(declared.launch), maps, candidate_text(declared.values), declared.zeroed]
        # These come last, and only if they are used, so that choices which were stored without them keep their keys.
        declaration += [f"mutable {array.name}" for array in declared.inputs if array.is_mutable]
        declaration += [] if declared.result is None else [f"result={declared.result}"]
        code = [callee.name, recipe._replace(target=()).portable_facts(), options_outside_recipe(program)]
        self._prefix = digest_of([code, declaration, declared.key is None, tuning.rtol, tuning.atol, tuning.timeout])

    def claim(self, key: Key) -> contextlib.AbstractContextManager[object]:
        """Claim a key, so that the ranks of one kind of device measure once, and agree."""
        return Store(self.settings).claim(f"tuning-{digest_of(self._text_of(key))}", f"the tuning of {self._label}")

    def read(self, key: Key) -> Known:
        choice = self._fullest(self._text_of(key))
        return self._use(choice) if choice else Known({})

    def nearest(self, dtypes: Sequence[str], device: str, sizes: Sequence[int]) -> Known:
        """Return the choice whose sizes are nearest by their ratios. One for this kind of device comes first."""

        def distance(choice: Choice) -> tuple[bool, float]:
            pairs = zip(choice.sizes, sizes, strict=False)
            return choice.device != device, sum(abs(math.asinh(a) - math.asinh(b)) for a, b in pairs)

        choice = min(self._all(self._dtype_prefix(dtypes)), key=distance, default=None)
        return self._use(choice) if choice else Known({})

    def use_all(self) -> None:
        """Have every stored choice of the operator travel in the next bundle."""
        for choice in self._all(self._prefix):
            self._use(choice)

    def write(self, key: Key, known: Known, failed_builds: list[tuple[Recipe, Artifact]]) -> None:
        builds = [(binary.recipe, binary.artifact) for binary in self._program.binaries()] + failed_builds
        for _, artifact in builds:
            if artifact.why_uncacheable:
                log.warn(f"the choice for {self._label} is not stored, since {artifact.why_uncacheable}.")
                return
        states = dict(known.files) | dict(choice_keys.header_states(builds, self._base_folder, self.settings))
        files = tuple(sorted(states.items()))
        times = [math.inf if outcome.seconds is None else outcome.seconds for outcome in known.outcomes.values()]
        candidates = [
            StoredCandidate(text, item.disagrees_with, item.group, item.is_faulty)
            for text, item in known.outcomes.items()
        ]
        choice = Choice(
            key=self._text_of(key),
            label=self._label,
            winner=times.index(min(times)),
            headers=digest_of(files),
            trials=tuple((outcome.seconds, outcome.problem) for outcome in known.outcomes.values()),
            files=files,
            candidates=tuple(candidates),
            device=key.device,
            sizes=key.sizes,
        )
        choices.write(self.settings, choice)
        self._use(choice)

    def _text_of(self, key: Key) -> str:
        return self._dtype_prefix(key.dtypes) + digest_of([key.device, key.sizes])[:16]

    def _dtype_prefix(self, dtypes: Sequence[str]) -> str:
        return self._prefix + digest_of(dtypes)[:16]

    def _all(self, prefix: str) -> Iterator[Choice]:
        return filter(None, map(self._fullest, stored.keys(prefix, self.settings)))

    def _fullest(self, key: str) -> Choice | None:
        """Return the valid choice with the most candidates. The cache's may have grown since a bundle was made."""
        found = stored.with_key(key, self.settings)
        valid = [
            item for item in found if item.candidates and not choice_keys.have_changed(item.files, self._base_folder)
        ]
        return max(reversed(valid), key=lambda choice: len(choice.candidates), default=None)

    def _use(self, choice: Choice) -> Known:
        stored.note_use(choice, self._program, self.settings)
        pairs = zip(choice.candidates, choice.trials, strict=True)
        outcomes = {
            item.text: Outcome(*trial, item.disagrees_with, item.group, item.is_faulty) for item, trial in pairs
        }
        return Known(outcomes, choice.files)
