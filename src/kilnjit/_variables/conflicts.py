"""Refuses a use of a variable that would not see another binary's use of it."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit.errors import LoadError

OTHER_OPTIONS = "their options may give it different meanings"
_TO_KEEP_APART = "For a separate copy, load the source again."


class User(NamedTuple):
    """A function that uses a variable of a certain name. Variants that use the same copy count as one."""

    function: str  # The name has no template arguments.
    meaning: object
    unit: str  # The source that defines the variable, if it is static there and that is known.

    def may_mean_the_same(self, other: User) -> bool:
        """Say whether a program could expect these two to see each other's writes.

        One function that is built with two sets of macros is two functions, each with its own table or cached value.
        """
        if self.unit and other.unit and self.unit != other.unit:
            return False
        return self.meaning == other.meaning or self.function != other.function


def refusal(variable: str, new: User, old: User, why: str) -> LoadError:
    if new.meaning != old.meaning:
        why = OTHER_OPTIONS
    other = "another build of it" if new.function == old.function else old.function
    return LoadError(
        f"{new.function} and {other} both use the variable {variable}, but they are in different binaries, which "
        f"cannot share it: {why}. Pass the value as an argument, or use it only from plain functions with the same "
        f"options. {_TO_KEEP_APART}"
    )


def function_of(entry_name: str) -> str:
    return entry_name.partition("<")[0]
