"""Finds the paths inside compiler flags.

Compilers run in a folder of their own, so a relative path must be resolved first. The key must not hold an
absolute one, and a file that a flag names must be watched like a header.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit._system.paths import absolute
from kilnjit.errors import ArgumentError

# Each spelling, and the one that both nvcc and host compilers are given.
_FOLDERS = {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--library-path": "-L",
    **{flag: flag for flag in ("-isystem", "-iquote", "-idirafter", "-I", "-L")},
}
_HEADERS = {"--pre-include": "-include", "-include": "-include", "-imacros": "-imacros"}
_MACROS = {"--define-macro": "-D", "--undefine-macro": "-U", "-D": "-D", "-U": "-U"}
_KNOWN = _FOLDERS | _HEADERS | _MACROS
_TO_HOST = ("-Xcompiler", "--compiler-options")
# Flags copied from a Makefile would replace kilnjit's own list of the headers read, so they are dropped.
_DEPENDENCY_FLAGS = (
    r"-M(?:M?D|P|G)|--generate-(?:nonsystem-)?dependenc\S*|(-M[FTQ]|--dependency-(?:output|target-name))(.*)"
)
_MAX_NESTING = 8


class Word(NamedTuple):
    """One command-line word: `text`, then `path` if there is one."""

    text: str
    path: str = ""
    is_folder: bool = False
    for_host: bool = False  # It came through nvcc's -Xcompiler.


def read(flags: Sequence[str], nesting: int = 0) -> tuple[Word, ...]:
    words: list[Word] = []
    rest = iter(flags)
    for flag in rest:
        known = next((name for name in (*_KNOWN, *_TO_HOST) if flag.startswith(name)), None)
        if flag.startswith("@"):
            words += read(_response_file(flag[1:], nesting), nesting + 1)
        elif flag.startswith("-Wp,"):
            words += read(re.sub(r"^(-MM?D),[^,]*", r"\1", flag[4:]).split(","), nesting)
        elif listing := re.fullmatch(_DEPENDENCY_FLAGS, flag):
            if listing[1] and not listing[2]:
                next(rest, None)
        elif known is None or flag == "-include-pch":
            words.append(_other(flag, words[-1].text if words else ""))
        elif not (value := flag[len(known) :].removeprefix("=") or next(rest, "")):
            raise ArgumentError(f"the flag {flag} needs a value after it.")
        elif known in _TO_HOST:
            words += (word._replace(for_host=True) for word in read(_nvcc_list(value), nesting))
        elif known in _MACROS:
            words.append(Word(_KNOWN[known] + value))
        elif _KNOWN[known] in ("-I", "-L"):
            words.append(Word(_KNOWN[known], absolute(value), is_folder=True))
        elif known in _FOLDERS or os.path.isfile(value):
            words += Word(_KNOWN[known]), Word("", absolute(value), is_folder=known in _FOLDERS)
        else:  # A header that the search path will find.
            words += Word(_KNOWN[known]), Word(value)
    return tuple(words)


def _other(flag: str, previous: str) -> Word:
    """A flag may end in a file, as in `libx.a`, `-fplugin=x.so` and `-Wl,--version-script=x.map`."""
    start = max(flag.rfind("="), flag.rfind(",")) + 1 if flag.startswith("-") else 0
    text, tail = flag[:start], flag[start:]
    # A bare word such as `native` is not a path, even if the working folder has a file of that name.
    if not tail.startswith("-") and re.search(r"/|\.[A-Za-z]", tail):
        shared = re.search(r"\.so(\.\d+)*$", tail) and not text
        if os.path.isfile(tail) and not shared and not re.search(r"-ccbin|-bindir|prefix-map", previous + text):
            return Word(text, absolute(tail))
        if os.path.exists(tail):  # The binary or the compiler needs its real path.
            return Word(text + absolute(tail))
    return Word(flag)


def _nvcc_list(value: str) -> list[str]:
    import shlex

    try:
        return [word for part in re.split(r"(?<!\\),", value) for word in shlex.split(part.replace("\\,", ","))]
    except ValueError as error:
        raise ArgumentError(f"-Xcompiler {value} cannot be split into words: {error}.") from None


def _response_file(path: str, nesting: int) -> list[str]:
    import shlex

    if nesting >= _MAX_NESTING:
        raise ArgumentError(f"@{path}: response files are nested more than {_MAX_NESTING} deep.")
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
        if "\0" in text:
            raise ValueError("it has NUL bytes, as a file that is saved as UTF-16 does. Save it as UTF-8")
        return shlex.split(text)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"the flags in @{path} cannot be read: {error}.") from None
