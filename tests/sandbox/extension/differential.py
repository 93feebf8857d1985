"""Checks each call that a case of the differential test makes."""

import kilnjit.torch
from kilnjit._sandbox.check.check import check_extension
from kilnjit._sandbox.extension import watching
from kilnjit.errors import CaptureError


def assert_no_finding(case):
    """A call that really raises may have that error as its finding. Return the checked and the refused calls."""
    loaded = case.load(kilnjit.torch)
    verdicts, refusals = [], []

    def check_and_run(call):
        try:
            checked = check_extension(call)
        except CaptureError as error:
            refusals.append(f"{call.function.name}: {error}")
            return call._run()
        verdicts.append(checked)
        try:
            return call._run()
        except Exception:
            if checked._fails_cleanly:
                verdicts.pop()
            raise

    watching.observe(check_and_run)
    try:
        case.observe(loaded)
    finally:
        watching.observe(None)
    assert [checked for checked in verdicts if not checked] == []
    return verdicts, refusals
