"""The program of the sandbox that checks calls."""

from __future__ import annotations

from kilnjit._devices.device import Device
from kilnjit._sandbox import sandbox
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import elimination
from kilnjit._sandbox.check.examination import Examination
from kilnjit._sandbox.check.messages import Outcome, Request
from kilnjit._sandbox.check.runs import Runner
from kilnjit._sandbox.replay.messages import Failure


def answer(request: Request, device: Device) -> object:
    try:
        runner = Runner(request, device)
        with Spool() as spool:
            outcome = elimination.outcome(runner) if request.faulted_stage else Examination(runner, spool).outcome()
    except Exception as error:  # The call's own errors never get here, so this must not look like its crash.
        outcome = Outcome(failure=Failure("CaptureError", f"{request.manifest.name} cannot be checked: {error}"))
    return outcome


if __name__ == "__main__":
    sandbox.serve(answer)
