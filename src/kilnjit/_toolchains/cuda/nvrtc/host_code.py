"""Finds host code that NVRTC is sure to reject, so that compiler="auto" can go straight to nvcc."""

from __future__ import annotations

import re

from kilnjit._cpp import tokens

# Standard headers that are unavailable under NVRTC.
_HOST_HEADER = re.compile(
    r"#[ \t]*include[ \t]*<(algorithm|chrono|[fs]stream|iomanip|iostream|map|memory|random|stdexcept|string|vector"
    r"|ctime|time\.h|unistd\.h|sys/\w+\.h)>"
)


def find(source: bytes) -> str:
    """Describe the first kernel launch or host-only #include outside any #if, or return "" if there is none."""
    code = tokens.code_of(source)
    depth = 0
    position = 0
    for directive in re.finditer(tokens.DIRECTIVE, code + "\n#"):  # The extra "#" covers code after the last directive.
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
