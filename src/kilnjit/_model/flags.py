"""Finds the paths inside compiler flags.

The compiler runs in a private working folder, so relative paths must be made absolute first. Each path is also stored
apart from its flag's text, in `Word.path`. _build/make_recipe.py then tracks such a file for changes, like a header.
It also rewrites the path to go through a symlink in the working folder, so "/home/me/x.a" becomes "_kj0/x.a". This
keeps absolute paths out of cache keys.
"""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from kilnjit._system.paths import absolute
from kilnjit.errors import ArgumentError

# The next three tables map each spelling of a flag to the spelling that both nvcc and host compilers accept.
_FOLDER_FLAGS = {
    "--include-path": "-I",
    "--system-include": "-isystem",
    "--library-path": "-L",
    "-isystem": "-isystem",
    "-iquote": "-iquote",
    "-idirafter": "-idirafter",
    "-I": "-I",
    "-L": "-L",
}
_HEADER_FLAGS = {"--pre-include": "-include", "-include": "-include", "-imacros": "-imacros"}
_MACRO_FLAGS = {"--define-macro": "-D", "--undefine-macro": "-U", "-D": "-D", "-U": "-U"}
_COMMON_SPELLING = _FOLDER_FLAGS | _HEADER_FLAGS | _MACRO_FLAGS
# nvcc passes the value of these flags on to the host compiler.
_TO_HOST_FLAGS = ("-Xcompiler", "--compiler-options")

# Matches the flags that write a dependency file, such as "-MMD", "-MF" and "-MFout.d", which users copy from Makefiles.
# These flags are dropped, because they would override the dependency file that kilnjit asks for.
_DEPENDENCY_FLAG = (
    r"-M(?:M?D|P|G)|--generate-(?:nonsystem-)?dependenc\S*"
    r"|(?P<takes_value>-M[FTQ]|--dependency-(?:output|target-name))(?P<value>.*)"
)
# Matches text that has a slash or a file suffix, such as "lib/x" or "x.map". A bare word such as "native" is not
# a path, even if the working folder has a file of that name.
_LOOKS_LIKE_PATH = r"/|\.[A-Za-z]"
# Matches the end of "libx.so" and of "libx.so.1.2".
_SHARED_LIBRARY_SUFFIX = r"\.so(\.\d+)*$"
# Matches flags whose path must not be rewritten to go through a symlink, such as "-ccbin" and "-ffile-prefix-map=".
_NEEDS_REAL_PATH = r"-ccbin|-bindir|prefix-map"
_LINKER_FLAG = r"-[lL]|-Wl,"  # Matches the start of "-lm", "-L/opt/lib" and "-Wl,--as-needed".
_LINKER_INPUT = r"^[^-].*\.(a|o|so[.\d]*)$"  # Matches "libm.a", "main.o" and "libm.so.6".
_UNESCAPED_COMMA = r"(?<!\\),"
_MAX_NESTING = 8


class Word(NamedTuple):
    """One command-line word. It is spelled as `text` followed by `path`, and either may be empty."""

    text: str
    path: str = ""
    is_folder: bool = False
    for_host: bool = False  # True if the word came through nvcc's -Xcompiler.


def read(flags: Sequence[str], nesting: int = 0) -> tuple[Word, ...]:
    """Parse flags into words. `nesting` is the number of response files (`@file`) that enclose these flags."""
    words: list[Word] = []
    remaining = iter(flags)
    for flag in remaining:
        if flag.startswith("@"):
            words += read(read_response_file(flag[1:], nesting), nesting + 1)
        elif flag.startswith("-Wp,"):
            words += read(_split_preprocessor_flags(flag), nesting)
        elif dependency := re.fullmatch(_DEPENDENCY_FLAG, flag):
            if dependency["takes_value"] and not dependency["value"]:
                next(remaining, None)  # Drop the flag's value too, which is the next word.
        elif name := _known_name(flag):
            attached_value = flag.removeprefix(name).removeprefix("=")
            value = attached_value or next(remaining, "")
            if not value:
                raise ArgumentError(f"the flag {flag} needs a value after it.")
            words += _read_known_flag(name, value, nesting)
        else:
            previous = words[-1].text if words else ""
            words.append(_read_unknown_flag(flag, previous))
    return tuple(words)


def is_for_linker(word: Word) -> bool:
    if word.for_host or word.text in ("-lineinfo", "-lto"):
        return False
    return bool(re.match(_LINKER_FLAG, word.text) or re.search(_LINKER_INPUT, word.text + word.path))


def library_file_name(flag: str) -> str:
    """Return "libm.so" for "-lm", and "libm.so.6" for "-l:libm.so.6"."""
    if flag.startswith("-l:"):
        return flag.removeprefix("-l:")
    return f"lib{flag.removeprefix('-l')}.so"


def _known_name(flag: str) -> str | None:
    """Return the name from the tables above that `flag` starts with, such as "-I" for "-Iinclude", or None."""
    if flag == "-include-pch":  # A separate flag, not -include with the value "-pch".
        return None
    for name in (*_COMMON_SPELLING, *_TO_HOST_FLAGS):
        if flag.startswith(name):
            return name
    return None


def _read_known_flag(name: str, value: str, nesting: int) -> list[Word]:
    if name in _TO_HOST_FLAGS:
        return [word._replace(for_host=True) for word in read(split_nvcc_list(value), nesting)]
    spelling = _COMMON_SPELLING[name]
    if name in _MACRO_FLAGS:
        return [Word(spelling + value)]
    if spelling in ("-I", "-L"):
        return [Word(spelling, absolute(value), is_folder=True)]
    if name in _FOLDER_FLAGS:
        return [Word(spelling), Word("", absolute(value), is_folder=True)]
    if os.path.isfile(value):
        return [Word(spelling), Word("", absolute(value))]
    # The value names a header that the compiler will look for on its search path.
    return [Word(spelling), Word(value)]


def _read_unknown_flag(flag: str, previous: str) -> Word:
    """Split off a trailing path, if any, as in `libx.a`, `-fplugin=x.so` or `-Wl,--version-script=x.map`."""
    start = 0
    if flag.startswith("-"):
        start = max(flag.rfind("="), flag.rfind(",")) + 1
    prefix, path = flag[:start], flag[start:]
    if path.startswith("-") or not re.search(_LOOKS_LIKE_PATH, path) or not os.path.exists(path):
        return Word(flag)

    is_shared_library = not prefix and re.search(_SHARED_LIBRARY_SUFFIX, path)
    if not os.path.isfile(path) or is_shared_library or re.search(_NEEDS_REAL_PATH, previous + prefix):
        # The compiler must see this absolute path, not a rewritten one like "_kj0/x". Only `Word.path` is rewritten,
        # so put the path in `Word.text`.
        return Word(prefix + absolute(path))
    return Word(prefix, absolute(path))


def _split_preprocessor_flags(flag: str) -> list[str]:
    """Split a flag such as "-Wp,-DA,-DB" into the flags that it passes on."""
    parts = flag.removeprefix("-Wp,").split(",")
    if parts[0] in ("-MD", "-MMD") and len(parts) > 1:
        del parts[1]  # In this form, the name of the dependency file follows the flag.
    return parts


def split_nvcc_list(value: str) -> list[str]:
    """Split the value of -Xcompiler at commas and spaces. A backslash escapes a comma."""
    import shlex

    words = []
    try:
        for part in re.split(_UNESCAPED_COMMA, value):
            words += shlex.split(part.replace("\\,", ","))
    except ValueError as error:
        raise ArgumentError(f"-Xcompiler {value} cannot be split into words: {error}.") from None
    return words


def read_response_file(path: str, nesting: int) -> list[str]:
    import shlex

    if nesting >= _MAX_NESTING:
        raise ArgumentError(f"@{path}: response files are nested more than {_MAX_NESTING} deep.")
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
        if "\0" in text:
            raise ValueError("a flag cannot contain a NUL byte")
        return shlex.split(text)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"the flags in @{path} cannot be read: {error}.") from None
