"""Applies KILNJIT_COMPILE, which allows, warns of or forbids a compile, and words the message that says why."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from kilnjit._model.recipe import Recipe
from kilnjit._system import log
from kilnjit._system.settings import Settings
from kilnjit.errors import Error, NotPrebuiltError, ToolchainError


class CompilePolicy:
    """The policy as it applies to one recipe. `bundle_misses` says why each bundle could not serve that recipe."""

    def __init__(
        self, recipe: Recipe, settings: Settings, bundle_misses: Sequence[str], check_request: Callable[[], None] | None
    ) -> None:
        self._recipe = recipe
        self._mode = settings.compile_policy
        self._bundle_misses = bundle_misses
        self._check_request = check_request or (lambda: None)

    def check(self, why_missing: Callable[[], str]) -> None:
        """Warn or raise as the policy says. A mistake in the request is raised first, since no bundle would cure it."""
        self._check_request()
        if self._mode == "forbid":
            raise self._refusal(why_missing())
        if self._mode == "warn":
            log.warn(f"{self._not_prebuilt(why_missing())} It is being built now.")

    def explain_missing_compiler(self, error: ToolchainError) -> Error:
        """Return the error to raise when there is no compiler, without which even the cache cannot be searched."""
        if self._mode == "forbid":
            self._check_request()
            return self._refusal(f"the cache cannot be searched, since {error}")
        for miss in self._bundle_misses:
            error.add_note(f"It is not prebuilt either: {miss}.")
        return error

    def _refusal(self, why: str) -> NotPrebuiltError:
        return NotPrebuiltError(f"{self._not_prebuilt(why)} KILNJIT_COMPILE=forbid refuses to build it.")

    def _not_prebuilt(self, why: str) -> str:
        subject = self._recipe.label
        if self._recipe.target:
            subject += f" for {', '.join(self._recipe.target)}"
        reasons = "; ".join([*self._bundle_misses, why.rstrip(".")])
        return f"{subject} is not prebuilt: {reasons}."
