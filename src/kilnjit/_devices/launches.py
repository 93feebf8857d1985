"""Defines Launches, which tells a check what a host function has launched on its device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from kilnjit._system.interception import Importer

MAX_DELAYS = 32  # In one run.


class RunWatch(NamedTuple):
    """What to observe of one run of a call."""

    stream: int  # The caller's stream.
    delay: float  # If not 0, work on any other stream starts this many seconds late.
    watched: Callable[[], int | None]  # Gives the address of a byte, to find out which kernel changes that byte.
    on_new_kernel: Callable[[], None]
    poison_scratch_memory: Callable[[], object]  # Queues work on the caller's stream, which needs the whole device.


class Launches:
    """The kernels of a call's latest run. This base class is for devices whose launches cannot be seen."""

    def __init__(self) -> None:
        self.kernels: list[str] = []  # The distinct names, in order of their first launch.
        self.uses_other_streams = False

    def watch(self, library: Importer) -> None:
        """Observe a library's launches from now on."""

    def begin(self, observation: RunWatch) -> None:
        pass

    def note_stream(self, stream: int) -> None:
        """Note that the call is about to queue work on a stream."""

    def running(self) -> str | None:
        """Return the name of the first kernel that has started, but not finished."""
        return None

    def left_running(self) -> str | None:
        """Wait for the caller's stream. Return the name of a kernel that has still not finished, if there is one."""
        return None

    def writer(self) -> str | None:
        """Return the name of the first kernel that changed the watched byte."""
        return None

    def take_ignored_error(self) -> tuple[str | None, str] | None:
        """Return an error that the call has left for later code to find: (the refused kernel, the error's text)."""
        return None
