"""Turns a compiler's output into an error that leads with the cause and the user's file and line."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kilnjit._cpp.glue_text import BINDING
from kilnjit.errors import CompileError, InterruptedBuildError

# g++ and clang write `file:3:5: error:`, and NVIDIA's front end writes `file(3): error:`.
# The groups are: file, line number (g++ form), line number (NVIDIA form), message.
_ERROR = re.compile(r"^(.+?)(?::(\d+)(?::\d+)?|\((\d+)\)): (?:fatal |catastrophic )?error(?: #[\w-]+)?: *(.*)", re.M)
# Matches an error that names no source line, such as a linker's.
_OTHER_ERROR = re.compile(
    r"^.*(?:undefined reference|cannot find|multiple definition|No space|(?:error|fatal) *:).*", re.M
)
# Matches an error of NVIDIA's front end, including the quoted source line and the caret under it.
_QUOTED_LINE = re.compile(
    r"^(?P<message>(?P<file>.+)\((?P<line>\d+)\): error.*\n(?: {10,}\S.*\n)*?)(?P<quoted>  .*)\n *\^\n", re.M
)
_KILLED = re.compile(r"Killed signal terminated|unable to execute command: Killed|^Killed$|died due to signal 9", re.M)
_TOO_NEW_HOST_COMPILER = (
    "The host compiler is too new for this nvcc. Set CXX to an older one, or use a newer toolkit. "
    "For a torch extension, CC overrides CXX."
)
_CONTEXT_LINES = 12
_MAX_LINE_LENGTH = 400


class Diagnostic(NamedTuple):
    file: str
    message: str
    context: str  # Everything the compiler printed between the previous error and the next one.


def errors(log: str) -> list[Diagnostic]:
    """Return the errors in a compiler's output that name a file and a line."""
    matches = list(_ERROR.finditer(log))
    found = []
    for index, match in enumerate(matches):
        start = matches[index - 1].end() if index > 0 else 0
        end = matches[index + 1].start() if index + 1 < len(matches) else len(log)
        found.append(Diagnostic(match[1], match[4], log[start:end]))
    return found


def is_in_binding(error: CompileError) -> bool:
    """Say whether the first error was caused by kilnjit's generated binding code, and not by the user's source."""
    found = [] if isinstance(error, InterruptedBuildError) else errors(error.log)
    return bool(found) and BINDING in found[0].file + found[0].context


def with_source_lines(log: str, read_line: Callable[[str, int], str | None]) -> str:
    """Replace the preprocessed lines that nvcc quotes in its errors with the user's original lines.

    `read_line` takes a file and a line number. It returns None for a file that is not the user's.
    """

    def replace(match: re.Match[str]) -> str:
        line = read_line(match["file"], int(match["line"]))
        if line is None or line.strip() == match["quoted"].strip():
            return match[0]
        return f"{match['message']}  {line.strip()}\n"  # The caret would point to the wrong column, so drop it.

    return _QUOTED_LINE.sub(replace, log)


def failure(command: Sequence[str], status: int, log: str, label: str) -> CompileError:
    program = os.path.basename(command[0])
    if status in (-signal.SIGKILL, 128 + signal.SIGKILL) or _KILLED.search(log):
        message = (
            f"{program} was killed by SIGKILL while building {label}, most likely for lack of memory. "
            "Lower MAX_JOBS, or give the job more memory."
        )
        return InterruptedBuildError(message, command=command, log=log)
    if match := _ERROR.search(log):
        lead = f"{match[1]}:{match[2] or match[3]}: {match[4]}"
    elif match := _OTHER_ERROR.search(log):
        lead = f"{label}: {match[0].strip()}"
    elif status < 0:
        lead = f"{program} was killed by {_signal_name(-status)} while building {label}."
    else:
        lead = f"{program} exited with status {status} while building {label}."
    before = log[: match.start()] if match else ""
    after = log[match.end() :] if match else log
    rest = after.strip("\n").splitlines()
    lines = [lead, *rest[:_CONTEXT_LINES]]
    # g++ prints a template's point of instantiation above the error, so `rest` lacks that line. Append it.
    if instantiations := re.findall(r"^.*required from here$", before, re.M):
        lines.append(instantiations[-1])
    if re.search(r"unsupported (GNU|clang) version", log):
        lines.insert(1, _TOO_NEW_HOST_COMPILER)
    if len(rest) > _CONTEXT_LINES:
        lines.append(f"... and {len(rest) - _CONTEXT_LINES} more lines in this error's `log` attribute")
    return CompileError("\n".join(map(_truncate, lines)), command=command, log=log)


def _truncate(line: str) -> str:
    return line if len(line) < _MAX_LINE_LENGTH else line[:_MAX_LINE_LENGTH] + " ..."


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:  # Most real-time signals have no name.
        return f"signal {number}"
