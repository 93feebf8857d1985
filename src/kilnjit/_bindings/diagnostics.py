"""Turns a compiler's output into an error that leads with the cause and the user's file and line."""

from __future__ import annotations

import os
import re
import signal
from collections.abc import Sequence

from kilnjit.errors import CompileError, InterruptedBuildError

# g++ and clang write `file:3:5: error:`, and NVIDIA's front end `file(3): error:`.
_ERROR = re.compile(r"^(.+?)(?::(\d+)(?::\d+)?|\((\d+)\)): (?:fatal |catastrophic )?error(?: #[\w-]+)?: *(.*)", re.M)
_OTHER_ERROR = re.compile(
    r"^.*(?:undefined reference|cannot find|multiple definition|No space|(?:error|fatal) *:).*", re.M
)
_KILLED = re.compile(r"Killed signal terminated|unable to execute command: Killed|^Killed$|died due to signal 9", re.M)
_CONTEXT_LINES, _MAX_LINE = 12, 400


def errors(log: str) -> list[tuple[str, str, str]]:
    """Each error's file, its message, and all that the compiler said from the last error to the next."""
    found = list(_ERROR.finditer(log))
    starts, ends = [0, *(match.end() for match in found)], [*(match.start() for match in found[1:]), len(log)]
    return [(match[1], match[4], log[start:end]) for match, start, end in zip(found, starts, ends, strict=False)]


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
        lead = f"{program} was killed by {signal.Signals(-status).name} while building {label}."
    else:
        lead = f"{program} exited with status {status} while building {label}."
    rest = (log[match.end() :] if match else log).strip("\n").splitlines()
    # g++ says where a template was asked for before the error, not after it.
    origin = re.findall(r"^.*required from here$", log[: match.start()] if match else "", re.M)[-1:]
    lines = [lead, *rest[:_CONTEXT_LINES], *origin]
    if re.search(r"unsupported (GNU|clang) version", log):
        lines.insert(1, "The host compiler is too new for this nvcc. Set CXX to an older one, or use a newer toolkit.")
    if len(rest) > _CONTEXT_LINES:
        lines.append(f"... and {len(rest) - _CONTEXT_LINES} more lines in this error's .log")
    shown = "\n".join(line if len(line) < _MAX_LINE else line[:_MAX_LINE] + " ..." for line in lines)
    return CompileError(shown, command=command, log=log)
