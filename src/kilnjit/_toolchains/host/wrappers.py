"""Reads the wrapper scripts through which a compiler is called, without running them."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kilnjit._system.settings import Settings

_MAX_SCRIPTS = 16
_MAX_SCRIPT_SIZE = 1 << 16

_SHELL_VARIABLE = r"\$\{?([A-Za-z_]\w*)\}?"  # Finds the name in "$CXX" and "${CXX}".
# Finds the name in `os.environ["CXX"]`, `getenv('CXX')`, `$ENV{CXX}` and `printenv CXX`.
_OTHER_VARIABLE = r"(?:environ(?:\.get)?|getenv|ENV|printenv)[ (\[{\"']+(\w+)"
_ALL_SHELL_ARGUMENTS = r"\$\{?[@*]"  # Matches "$@", "$*" and the start of "${@}".
_ABSOLUTE_PATH = r"(?<![\w}])/[\w.+/-]+"  # Matches "/usr/bin/g++", but not the end of "${ROOT}/g++".
_PROGRAM_NAME = r"[\w.+-]+"
_SOURCED_FILE = r"(?m)(?:^|[;&|]|\bthen|\belse|\bdo)[ \t]*(?:\.|source)[ \t]+([^;&|#\n]+)"
_OWN_FOLDER = r"\$\(dirname [^)]*\)+|`dirname [^`]*`|\$\{(0|BASH_SOURCE\S*?)%/\*\}"
_ASSIGNMENT = r"(?m)^[ \t]*(?:export )?(\w+)=(.*)"
# Matches a flag that changes the generated code, such as -DFAST or -fmad=false, but not the -f of `[ -f file ]`.
_CODE_FLAG = (
    r"(?<![\w-])(?:-[DUI] ?[^\s\"']+|-[Ofm][^\s\"']+|-G\b"
    r"|--?(?:std|include|imacros|isystem|iquote|idirafter|X[a-z]+|use_fast_math|ftz|fmad|prec-|define-macro)[^\s\"']*)"
)


class Wrappers(NamedTuple):
    """A compiler command, and the wrapper scripts that it runs before the real compiler."""

    command: Sequence[str]
    scripts: dict[str, str]  # The text of each script that runs or is sourced, by its path.
    variables: dict[str, str]  # The value of each environment variable that the scripts mention, except PATH.
    is_complete: bool  # False if a script sources a file that was not found.

    def code_flags(self) -> list[str]:
        """Return the flags that affect code generation. Search the command, the scripts and the scripts' variables."""
        texts = [" ".join(flags_of(self.command)), *map(_without_comments, self.scripts.values())]
        texts += self.variables.values()
        return [flag for text in filter(_may_have_flag, texts) for flag in re.findall(_CODE_FLAG, text)]

    def question(self, settings: Settings) -> list[object]:
        """Return the key under which this compiler's version and flags are cached. It leaves out the files' content."""
        variables = self.variables if self.is_complete else sorted(settings.env.items())
        return [self.command, list(self.scripts), variables, settings.search_path]

    def identity(self) -> list[object]:
        """Return the wrappers' part of a build's cache key, for compilers such as nvcc that cannot list their flags."""
        return [flags_of(self.command), self.variables]


def read(command: Sequence[str], settings: Settings) -> Wrappers:
    scripts: dict[str, str] = {}
    is_complete = True
    pending = [(path, False) for path in find_programs(command, settings)]
    while pending and len(scripts) < _MAX_SCRIPTS:
        path, is_sourced = pending.pop()
        text = _script_text(path, is_sourced)
        if not text or path in scripts:
            continue
        scripts[path] = text
        pending += [(program, False) for program in find_programs(_possible_programs(text), settings)]
        for sourced in _sourced_files(path, text, settings):
            if os.path.isfile(sourced):
                pending.append((sourced, True))
            else:
                is_complete = False
    names = [name for text in scripts.values() for name in _variable_names(text)]
    variables = {name: settings.get(name) for name in names if name != "PATH"}
    return Wrappers(command, scripts, variables, is_complete)


def flags_of(command: Sequence[str]) -> list[str]:
    """Return the words that follow a command's programs, such as `-D FAST` in `ccache g++ -D FAST`."""
    return list(itertools.dropwhile(lambda word: not word.startswith(("-", "@")), command))


def find_programs(names: Sequence[str], settings: Settings) -> list[str]:
    return [path for path in map(settings.which, names) if path]


def _script_text(path: str, is_sourced: bool) -> str:
    """Return a script's text, or an empty string if the file is not a script or cannot be read."""
    try:
        with open(path, "rb") as file:
            start = file.read(2)
            if start != b"#!" and not is_sourced:
                return ""
            return os.fsdecode(start + file.read(_MAX_SCRIPT_SIZE))
    except OSError:
        return ""


def _may_have_flag(text: str) -> bool:
    """Say whether any word starts with a hyphen. If none does, the caller skips the slow re.compile of _CODE_FLAG."""
    return any(not before[-1:].isalnum() for before in text.split("-")[:-1])


def _without_comments(script: str) -> str:
    return "\n".join(line for line in script.splitlines() if not line.lstrip().startswith("#"))


def _variable_names(script: str) -> list[str]:
    names = re.findall(_SHELL_VARIABLE, script) if "$" in script else []
    if "env" in script.lower():
        names += re.findall(_OTHER_VARIABLE, script)
    return names


def _possible_programs(script: str) -> list[str]:
    """Return the words of a script that could name a program that the script runs.

    Candidates are all absolute paths outside the #! line, and all words on a line that forwards "$@" or "$*".
    """
    body = script.partition("\n")[2] if script.startswith("#!") else script
    words = re.findall(_ABSOLUTE_PATH, body)
    for line in script.splitlines():
        if re.search(_ALL_SHELL_ARGUMENTS, line):
            words += re.findall(_PROGRAM_NAME, line)
    return list(dict.fromkeys(words))


def _sourced_files(path: str, script: str, settings: Settings) -> Iterator[str]:
    """Yield the path in each `.` or `source` command, or "" if it does not expand to an absolute path."""
    words = script.split()
    if "." not in words and "source" not in words:  # Skip compiling the regexes, which would slow a cache hit.
        return
    values = dict(settings.env)

    def expand(text: str) -> str:
        text = re.sub(_OWN_FOLDER, lambda _: os.path.dirname(path), text)
        text = re.sub(_SHELL_VARIABLE, lambda match: values.get(match[1], match[0]), text)
        return os.path.expanduser(re.sub("[\"']", "", text).strip())

    for name, value in re.findall(_ASSIGNMENT, script):
        values[name] = expand(value)
    for argument in re.findall(_SOURCED_FILE, script):
        sourced = expand(argument)
        yield sourced if os.path.isabs(sourced) else ""
