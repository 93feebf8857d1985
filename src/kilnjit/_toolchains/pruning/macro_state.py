"""Works out the preprocessor's state at the end of a text that g++ has preprocessed with -dD.

The state consists of the defined macros, and the `#pragma once` headers that have already been read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Set

from kilnjit._system import threads

_PROBE_START = b"kilnjit_probe"
# After `#pragma pop_macro`, -dD prints #undef even if the pop restored an earlier definition. torch's headers pop the
# macros below. To learn their real values, we append a *probe* to the source: a line that expands them.
_PROBED_MACROS = (b"_XOPEN_SOURCE", b"_POSIX_C_SOURCE")
PROBE = b" ".join([_PROBE_START, b"__COUNTER__", *_PROBED_MACROS]) + b"\n"  # Append this to the source.

_FIRST_FILE = re.compile(rb'\n# 1 "[^"\n]*" 1')  # Predefined macros and those from -D come before this marker.
_DIRECTIVE = re.compile(rb"\n(#(?:define|undef) ([^ (\n]+).*)")
_RAW_STRING = re.compile(rb'(?s)R"([^\s()\\"]{0,16})\((.*?)\)\1"')
_ONCE = re.compile(rb"^[ \t]*#[ \t]*pragma[ \t]+once\b", re.M)
_POP = re.compile(rb'pop_macro(?:\s*\(\s*\\?"(\w+))?')
_ANY_MACRO = b""  # What _POP captures if the argument is not a string literal.

# Serialises `read_pragmas`. Threads that read thousands of small files in parallel lose time contending for the GIL.
_lock = threads.Lock()


def read_pragmas(folder: str, headers: Iterable[bytes]) -> tuple[list[bytes], set[bytes]]:
    """Return the `#pragma once` headers among `headers`, and the macros that any header pops. -dD shows neither."""
    once_only = []
    popped_macros = set()
    with _lock.held():
        for path in headers:
            with open(os.path.join(os.fsencode(folder), path), "rb", buffering=0) as file:
                text = file.read()
            if b"once" in text and _ONCE.search(text):
                once_only.append(path)
            if b"pop_macro" in text:
                popped_macros.update(_POP.findall(text))
    return once_only, popped_macros


def split(preprocessed: bytes) -> tuple[bytes, list[bytes]]:
    """Return the text before the probe line, and the values that the probe line expanded to."""
    text, _, after_probe = preprocessed.rpartition(_PROBE_START)
    return text, re.sub(rb"(?m)^#.*", b"", after_probe).split()


def restoring(text: bytes, answers: list[bytes], popped_macros: Set[bytes]) -> bytes | None:
    """Return a header that sets the macros and __COUNTER__ to their values after `text`, or None if any is unknown."""
    first_file = _FIRST_FILE.search(text)
    has_false_directive = any(_DIRECTIVE.search(match[2]) for match in _RAW_STRING.finditer(text))
    if not first_file or has_false_directive or len(answers) != 1 + len(_PROBED_MACROS):
        return None
    counter, *values = answers
    predefined = {name for _, name in _DIRECTIVE.findall(text, 0, first_file.start())}
    directives = _DIRECTIVE.findall(text, first_file.start())
    last_directives = {name: line for line, name in directives}
    for name, value in zip(_PROBED_MACROS, values, strict=True):
        if value != name and name in last_directives:
            last_directives[name] = b"#define %s %s" % (name, value)

    ever_defined = predefined | {name for line, name in directives if line.startswith(b"#define")}
    undefined = {name for name in ever_defined if last_directives.get(name, b"").startswith(b"#undef")}
    if _ANY_MACRO in popped_macros or not undefined.difference(_PROBED_MACROS).isdisjoint(popped_macros):
        return None

    lines = [b"#pragma GCC system_header"]
    lines += [b"#undef " + name for name in last_directives if name in predefined]
    # The empty comment keeps a final backslash from joining a definition to the next line.
    lines += [line + b" /**/" for line in last_directives.values() if line.startswith(b"#define")]
    lines += [b"#if __COUNTER__\n#endif"] * int(counter)
    return b"\n".join(lines) + b"\n"
