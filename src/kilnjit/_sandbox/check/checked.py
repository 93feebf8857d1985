"""Defines Checked, the result of `kilnjit.check`."""

from __future__ import annotations

import dataclasses
import json

from kilnjit._sandbox.check.messages import Finding

_SHOWN_LINES = 10  # Of each end of the log.


@dataclasses.dataclass(frozen=True)
class Checked:
    """The outcome of a check. The object is falsy if there are `findings`, which are the bugs that the check found.

    `remarks` are observations that need not be bugs. `unchecked` lists what the check could not cover. `log` is what
    one run of the call printed.
    """

    signature: str
    findings: tuple[Finding, ...] = ()
    remarks: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    advice: str = ""
    log: str = ""
    _fails_cleanly: bool = False  # The only finding is an error that the real call would raise anyway.

    def __bool__(self) -> bool:
        return not self.findings

    def __repr__(self) -> str:
        lines = [*map(str, self.findings)] or ["no findings"]
        lines += [f"remark: {text}" for text in self.remarks]
        lines += [f"not checked: {text}" for text in self.unchecked]
        printed = self.log.splitlines()
        if len(printed) > 2 * _SHOWN_LINES:
            printed[_SHOWN_LINES:-_SHOWN_LINES] = ["... (the rest is in .log)"]
        lines += [f"printed: {text}" for text in printed]
        return "\n  ".join([self.signature, *lines, *filter(None, [self.advice])])

    def json(self) -> str:
        """Return the whole verdict as one line of JSON. It has each attribute, and "ok"."""
        public = {name: value for name, value in dataclasses.asdict(self).items() if not name.startswith("_")}
        return json.dumps({"ok": bool(self), **public})
