"""Logging and warnings. The `logging` module is used only if it is already imported, or if KILNJIT_LOG is set."""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING

from kilnjit._system import environment
from kilnjit.errors import Error

if TYPE_CHECKING:
    import logging


_warned_topics: set[object] = set()


def info(message: str) -> None:
    if logger := _logger():
        logger.info("%s", message)


def debug(message: str) -> None:
    if logger := _logger():
        logger.debug("%s", message)


def say(message: str) -> None:
    """Print a message that the user has asked to see, whatever the log level."""
    if sys.stderr:  # Given None, `print` would write to standard output.
        print(f"kilnjit: {message}", file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Issue a RuntimeWarning that points at the user's line, not at kilnjit's."""
    level = 1
    frame = sys._getframe()
    while frame.f_back:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("kilnjit", "contextlib"):
            break
        level += 1
        frame = frame.f_back
    warnings.warn(f"kilnjit: {message}", RuntimeWarning, stacklevel=level)


def warn_once(topic: object, message: str) -> None:
    if topic not in _warned_topics:
        _warned_topics.add(topic)
        warn(message)


def hide_frames(error: BaseException) -> None:
    """Unless KILNJIT_LOG is debug, remove the traceback from a kilnjit error. The message is explanation enough."""
    if not isinstance(error, Error) or environment.get("KILNJIT_LOG").lower() == "debug":
        return
    error.__traceback__ = None
    if isinstance(error.__context__, Error):  # Hide a chained kilnjit error too: the new message supersedes it.
        error.__cause__ = None


def _logger() -> logging.Logger | None:
    level = environment.get("KILNJIT_LOG").lower()
    if not level and "logging" not in sys.modules:
        return None
    import logging

    logger = logging.getLogger("kilnjit")
    if level in ("debug", "info", "warning", "error"):
        logger.setLevel(level.upper())
        if not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("kilnjit: %(message)s"))
            logger.addHandler(handler)
    elif level:
        warn_once("KILNJIT_LOG", f"KILNJIT_LOG must be info or debug, but is {level!r}.")
    return logger
