"""Counts what KILNJIT_CHECK has checked and what it has not, and says so when the program ends."""

from __future__ import annotations

import atexit
import collections
import os
import sys

from kilnjit._sandbox.extension import loaded
from kilnjit._system import log, settings

_counts: collections.Counter[str] = collections.Counter()
_unchecked: collections.Counter[tuple[str, str]] = collections.Counter()  # By function and reason.
_partly_checked: dict[str, None] = {}


def count_checked(name: str, gaps: tuple[str, ...]) -> None:
    _arrange_workers_report()
    _counts["checked"] += 1
    if gaps:
        _partly_checked[name] = None


def count_repeat() -> None:
    _arrange_workers_report()
    _counts["repeated"] += 1


def count_unchecked(name: str, reason: str) -> None:
    _arrange_workers_report()
    _unchecked[name, reason] += 1


def _arrange_workers_report() -> None:
    """A forked worker, such as a DataLoader's, runs only multiprocessing's own exit handlers."""
    is_first_call = not (_counts or _unchecked)
    if is_first_call and "multiprocessing.util" in sys.modules and sys.modules["multiprocessing"].parent_process():
        atexit.unregister(_report)
        label = f" in the worker process {os.getpid()}"
        sys.modules["multiprocessing.util"].Finalize(None, _report, (label,), exitpriority=0)


def _calls(count: int) -> str:
    return f"{count:,} call{'' if count == 1 else 's'}"


@atexit.register
def _report(where: str = "") -> None:
    main = getattr(sys.modules.get("__main__"), "__spec__", None)
    own_programs = ("kilnjit._cli", "kilnjit._kernel_server", "kilnjit._packages.stand_in_main")
    is_own_program = (main and main.name.startswith("kilnjit.")) or any(name in sys.modules for name in own_programs)
    if is_own_program or settings.read().is_off("KILNJIT_CHECK"):
        return
    line = f"KILNJIT_CHECK checked {_calls(_counts['checked'])}{where}"
    if _counts["repeated"]:
        line += f", and skipped {_calls(_counts['repeated'])} like those"
    if _partly_checked:
        line += f". Checked only in part: {', '.join(_partly_checked)}"
    missed = [f"{_calls(count)} of {name} ({reason})" for (name, reason), count in _unchecked.items()]
    if missed := missed + loaded.unseen():
        line += f". Not checked: {'; '.join(missed)}"
    log.say(" ".join(f"{line}.".split()))


for _counter in (_counts, _unchecked, _partly_checked):
    os.register_at_fork(after_in_child=_counter.clear)
