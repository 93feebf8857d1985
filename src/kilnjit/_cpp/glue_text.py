"""Helpers for writing glue, the generated code that is appended to a user's source."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

# Fake file names for the glue's #line directives. The name in a compiler error shows which part of the glue failed.
FILE_PREFIX = "kilnjit "
BINDING = f"{FILE_PREFIX}binding "  # Followed by the index of the function being bound.
OPTIONAL = f"{FILE_PREFIX}option "  # Followed by a tag. If such a part fails to compile, it is left out.
END = "end of source"

_NEEDS_ESCAPE = r'[^ -~]|["\\?]'  # Anything but printable ASCII, and also " \ and the ? of a trigraph.


def optional_part(tag: str) -> str:
    """Return the line that starts an optional part of the glue. If the part fails, the build is retried without it."""
    return f'#line 1 "{OPTIONAL}{tag}"'


def under_conditions(conditions: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Wrap `lines` in the #if, #elif and #else lines of `conditions`, and add the matching #endif lines."""
    endings = ["#endif" for line in conditions if line.startswith("#if")]
    return [*conditions, *lines, *endings]


def in_namespace(scope: Sequence[str], code: str) -> str:
    opening = "".join(f"namespace {part} {{ " for part in scope)
    return opening + code + " }" * len(scope)


def literal(text: str) -> str:
    escaped = re.sub(_NEEDS_ESCAPE, _octal_escapes, text)
    return f'"{escaped}"'


def _octal_escapes(match: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0]))
