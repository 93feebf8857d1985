"""What a stand-in runs. It is `kilnjit cc`, without the time that importing the other commands would take."""

from __future__ import annotations

import signal
import sys
from collections.abc import Sequence

from kilnjit._packages import launcher
from kilnjit.errors import Error


def main(words: Sequence[str]) -> None:
    try:
        launcher.launch(words)
    except Error as error:
        sys.exit(f"kilnjit: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
