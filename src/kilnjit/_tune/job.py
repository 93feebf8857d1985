"""Finds the stored choice for one call of `tune`, or else measures the candidates and stores a new choice."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._cache import choices
from kilnjit._cache.store import Store
from kilnjit._formats.choice import Choice
from kilnjit._recipe.artifact import Artifact
from kilnjit._recipe.recipe import Recipe
from kilnjit._replay.messages import ReplayRequest
from kilnjit._replay.replay import sandbox_for
from kilnjit._system import log, scratch, settings
from kilnjit._system.hashing import digest_of
from kilnjit._tune import choice_keys, stored
from kilnjit._tune.candidates import PreparedCandidate
from kilnjit._tune.choice_keys import Problem
from kilnjit._tune.measure import Benchmark, Trials
from kilnjit._tune.reference_state import Reference


class TuningJob:
    """The checked arguments of one call of `tune`, and the keys that they give."""

    def __init__(
        self,
        function: Function | Kernel,
        candidates: list[PreparedCandidate],
        reference: PreparedCandidate | Callable[..., Any] | None,
        problem: Problem,
        *,
        args: Sequence[Any],
        capture: str | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._function = function
        self._candidates = candidates
        self._reference_candidate = reference if isinstance(reference, PreparedCandidate) else None
        self._reference_function = None if isinstance(reference, PreparedCandidate) else reference
        self._candidates_and_reference = list(candidates)
        if self._reference_candidate:
            self._candidates_and_reference.append(self._reference_candidate)
        self._problem = problem
        self._args = args
        self._capture = capture
        self._rtol = rtol
        self._atol = atol
        self._device_index = problem.device.index_to_build_for
        self._fingerprint = Reference(self._reference_function, args)
        self._key, *self._older_keys = self._make_keys()
        self._base_folder = choice_keys.base_folder(function._program)
        self._environment = stored.settings_for(function._program)

    def choose(self, repeat: int, timeout: float, again: bool) -> tuple[Choice, bool]:
        """Return the choice, and whether it was stored earlier. With `again`, a stored choice is ignored."""
        may_reuse = not again and not self._fingerprint.unreadable
        choice = self._find_stored() if may_reuse else None
        was_stored = True
        if choice is None:
            # The claim makes ranks that tune the same thing measure it once, and agree on the choice.
            with Store(self._environment).claim(f"tuning-{self._key}", f"the tuning of {self._function!r}"):
                choice = self._find_stored() if may_reuse else None  # Another rank may have stored it meanwhile.
                if choice is None:
                    was_stored = False
                    choice, why_uncacheable = self._measure(repeat, timeout)
                    if why_uncacheable:
                        log.warn(f"the choice for {self._function!r} is not stored, since {why_uncacheable}.")
                        return choice, was_stored
                    choices.write(self._environment, choice)
        stored.note_use(choice, self._function._program, self._environment)
        return choice, was_stored

    def _make_keys(self) -> list[str]:
        """Return the key to store a choice under, followed by any older key that it may be found under.

        Earlier releases stored every choice under the basic key. Such a choice is still valid if all that this key
        leaves out is real numbers, or options that every candidate shares.
        """
        problem = self._problem
        if self._reference_candidate:
            reference_facts = self._reference_candidate.key_facts(self._device_index)
        else:
            reference_facts = self._fingerprint.code
        candidate_facts = [candidate.key_facts(self._device_index) for candidate in self._candidates]
        basic_key = digest_of(
            [candidate_facts, problem.device.name(), problem.layout, reference_facts, self._rtol, self._atol]
        )

        options = [candidate.options_outside_recipe() for candidate in self._candidates_and_reference]
        reference_state = self._fingerprint.state
        if not (problem.numbers or problem.contents or any(options) or reference_state):
            return [basic_key]
        full_key = digest_of([basic_key, problem.numbers, problem.contents, options, reference_state])
        options_are_shared = all(each == options[0] for each in options)
        if options_are_shared and not problem.contents and not reference_state:
            return [full_key, basic_key]
        return [full_key]

    def _find_stored(self) -> Choice | None:
        for key in (self._key, *self._older_keys):
            for choice in stored.with_key(key, self._environment):
                if self._is_valid(choice):
                    return choice
        return None

    def _is_valid(self, choice: Choice) -> bool:
        """Say whether a stored choice fits these candidates, and was made with the headers as they are now."""
        count = len(self._candidates)
        if len(choice.trials) != count or not 0 <= choice.winner < count:
            return False
        winner_seconds, _ = choice.trials[choice.winner]
        if winner_seconds is None or choice_keys.have_changed(choice.files, self._base_folder):
            return False
        return choice.headers == self._headers_digest(choice.winner, choice.trials)

    def _headers_digest(self, winner: int, trials: Trials) -> str:
        """Return a digest of the headers of the winner, and of the candidate that gave the expected outputs."""
        candidates = [self._candidates[winner]]
        if self._reference_candidate:
            candidates.append(self._reference_candidate)
        elif not self._reference_function:
            first_that_ran = min(_seconds_by_index(trials))
            candidates.append(self._candidates[first_that_ran])
        return digest_of([candidate.header_digests(self._device_index, self._environment) for candidate in candidates])

    def _measure(self, repeat: int, timeout: float) -> tuple[Choice, str]:
        """Measure the candidates. Return the choice, and the reason why it cannot be stored, if there is one."""
        device = self._problem.device
        parents = settings.read().temp_folders
        with scratch.temporary_folder(parents) as folder, sandbox_for(device.target, device.index) as sandbox:
            sandbox.start()
            request = ReplayRequest(
                folder=self._capture or f"{folder}/call",
                rtol=self._rtol,
                atol=self._atol,
                repeat=max(repeat, 1),
            )
            benchmark = Benchmark(request, timeout, folder, device, sandbox)
            args = None if self._capture else self._args
            trials = benchmark.run(self._candidates, self._reference_candidate, self._reference_function, args)
        seconds = _seconds_by_index(trials)
        winner = min(seconds, key=lambda index: seconds[index])
        builds = self._builds(benchmark)
        files = choice_keys.header_states(builds, self._base_folder, self._environment)
        choice = Choice(self._key, repr(self._function), winner, self._headers_digest(winner, trials), trials, files)
        return choice, self._why_uncacheable(builds)

    def _builds(self, benchmark: Benchmark) -> list[tuple[Recipe, Artifact]]:
        """Return the builds of the candidates and the reference, including those that failed."""
        programs = [candidate.function._program for candidate in self._candidates_and_reference]
        programs += self._fingerprint.programs
        builds = [(binary.recipe, binary.artifact) for program in programs for binary in program.binaries()]
        for candidate, error in benchmark.failed_builds:
            builds.append((candidate.recipe(self._device_index), Artifact.of_failed_build(error._inputs)))
        return builds

    def _why_uncacheable(self, builds: list[tuple[Recipe, Artifact]]) -> str:
        if self._fingerprint.unreadable:
            return f"the reference uses a {self._fingerprint.unreadable}, whose state cannot be compared"
        for _, artifact in builds:
            if artifact.why_uncacheable:
                return artifact.why_uncacheable
        return ""


def _seconds_by_index(trials: Trials) -> dict[int, float]:
    """Return the time of each candidate that was not dropped, by the candidate's index."""
    return {index: seconds for index, (seconds, _) in enumerate(trials) if seconds is not None}
