"""Compiles glue (generated bindings), dropping any optional parts that fail, such as an invalid default argument."""

from __future__ import annotations

import re
from collections.abc import Callable, Set
from typing import TypeVar

from kilnjit._cpp import diagnostics, glue_text
from kilnjit.errors import CompileError

T = TypeVar("T")


def compile_until_none_fails(compile_without: Callable[[Set[str]], T]) -> T:
    """Compile repeatedly, omitting the parts that have failed. `compile_without` takes the tags (ids) to omit."""
    failed: set[str] = set()
    while True:
        try:
            return compile_without(failed)
        except CompileError as error:
            newly_failed = _failed_in(error) - failed
            if not newly_failed:
                raise
            failed |= newly_failed


def _failed_in(error: CompileError) -> set[str]:
    """Return the tags of the optional parts that failed. Stop at the first error outside an optional part."""
    failed = set()
    for file, _, context in diagnostics.errors(error.log):
        # For an error in a template, look at the line that instantiated it.
        is_in_glue = file.startswith(glue_text.FILE_PREFIX)
        place = file if is_in_glue or glue_text.BINDING in context else context
        tag = re.search(rf"{glue_text.OPTIONAL}(\w+)", place)
        if not tag:
            break
        failed.add(tag[1])
    return failed
