"""Builds the error for two functions that would use different copies of one variable."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit.errors import LoadError

OTHER_OPTIONS = "their build options differ, so its definition may have different meanings"


class User(NamedTuple):
    """A function that uses a given variable. All instantiations of a template count as one function."""

    function: str  # Without template arguments.
    meaning: object  # The build options that affect how the source is parsed, such as macros.
    unit: str  # If the variable is known to be `static` in one source file, that file's id. Otherwise "".

    def expects_to_share(self, other: User) -> bool:
        """Say whether a program could expect these two functions to see each other's writes.

        Return False for two builds of one function with different macros: each needs its own tables and caches.
        """
        if self.unit and other.unit and self.unit != other.unit:
            return False
        return self.meaning == other.meaning or self.function != other.function


def refusal(variable: str, new: User, old: User, why: str) -> LoadError:
    if new.meaning != old.meaning:
        why = OTHER_OPTIONS
    other = "another build of that function" if new.function == old.function else old.function
    return LoadError(
        f"{new.function} and {other} both use the variable {variable}, but they are in different binaries, which "
        f"cannot share it: {why}. Pass the value as an argument, or use the variable only from non-template functions "
        "with the same build options. If you want a separate copy of the variable, load the source again."
    )


def function_of(entry_name: str) -> str:
    return entry_name.partition("<")[0]
