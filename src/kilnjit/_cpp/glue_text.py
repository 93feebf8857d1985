"""Writes the small pieces that all glue is made of."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

# The glue has #line directives that make the compiler report its errors in files of these names.
FILE_PREFIX = "kilnjit "
BINDING = f"{FILE_PREFIX}binding "  # The number of the request follows this.
OPTIONAL = f"{FILE_PREFIX}option "  # A tag follows this. An optional part is left out if it does not compile.
END = "end of source"

_NEEDS_ESCAPE = r'[^ -~]|["\\?]'  # Anything but printable ASCII, and also " \ and the ? of a trigraph.


def optional_part(tag: str) -> str:
    """Return the line that starts an optional part."""
    return f'#line 1 "{OPTIONAL}{tag}"'


def under_conditions(conditions: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Put the lines under these #if, #elif and #else lines."""
    endings = ["#endif" for line in conditions if line.startswith("#if")]
    return [*conditions, *lines, *endings]


def in_namespace(scope: Sequence[str], code: str) -> str:
    opening = "".join(f"namespace {part} {{ " for part in scope)
    return opening + code + " }" * len(scope)


def literal(text: str) -> str:
    """Return any text as a C string literal."""
    escaped = re.sub(_NEEDS_ESCAPE, _octal_escapes, text)
    return f'"{escaped}"'


def _octal_escapes(match: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0]))
