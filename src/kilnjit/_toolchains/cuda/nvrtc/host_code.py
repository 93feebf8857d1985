"""Finds the host code that NVRTC is sure to refuse, so that `auto` need not wait for that refusal."""

from __future__ import annotations

import re

from kilnjit._cpp import scan

_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*).*", re.M)
# NVRTC has no stand-in for these headers.
_HOST_HEADER = re.compile(
    r"#[ \t]*include[ \t]*<(algorithm|chrono|[fs]stream|iomanip|iostream|map|memory|random|stdexcept|string|vector"
    r"|ctime|time\.h|unistd\.h|sys/\w+\.h)>"
)


def find(source: bytes) -> str:
    """Return a launch or a host header that no #if encloses, or "" if the source has none."""
    code = scan.code_of(source)
    depth = 0
    position = 0
    for directive in _DIRECTIVE.finditer(code + "\n#"):
        if depth == 0:
            if "<<<" in code[position : directive.start()]:
                return "a launch"
            if header := _HOST_HEADER.search(directive[0]):
                return f"<{header[1]}>"
        if directive[1].startswith("if"):
            depth += 1
        elif directive[1] == "endif":
            depth -= 1
        position = directive.end()
    return ""
