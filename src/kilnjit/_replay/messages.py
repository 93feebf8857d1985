"""What a process that wants a replay sends to its child process, and what it gets back."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from kilnjit._formats.capture import Launch, View


class OtherBinary(NamedTuple):
    """A binary to run in place of the captured one."""

    path: str
    symbol: str
    variables: dict[str, str]  # Each one's symbol.


class ReplayRequest(NamedTuple):
    folder: str
    device: int = 0
    rtol: float | None = 0.0  # None is the dtype's usual.
    atol: float | None = 0.0
    repeat: int = 0
    output: str | None = None
    source: str | None = None
    code: OtherBinary | None = None
    launch: Launch | None = None
    expected: str | None = None  # A folder of outputs to compare with, in place of the recorded ones; "" for none.
    returned: str | None = None  # And the result that goes with them.


class ReplayOutcome(NamedTuple):
    differences: tuple[tuple[str, int, tuple[int, ...], Any, Any], ...] = ()
    seconds: tuple[float, ...] = ()
    returned: str | None = None
    compared: bool = False
    wrote: bool = False  # Whether any output differs from its input. Only known if outputs were saved.
    rebuilt: bool = False
    error: tuple[str, str] | None = None  # Its class and text.


def output_name(view: View) -> str:
    return re.sub(r"\W", "_", view.name) + ".bin"
