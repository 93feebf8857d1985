"""The program of the sandbox that checks calls."""

from __future__ import annotations

from typing import Any

from kilnjit._devices.device import Device
from kilnjit._model.formats import json_codec
from kilnjit._sandbox import sandbox
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import elimination
from kilnjit._sandbox.check.examination import Examination
from kilnjit._sandbox.check.messages import Outcome, Request
from kilnjit._sandbox.check.runs import Ending, Runner
from kilnjit._sandbox.replay.messages import Failure


def answer(data: Any, device: Device) -> object:
    request = json_codec.load(Request, data)
    try:
        runner = Runner(request, device)
        with Spool() as spool:
            outcome = elimination.outcome(runner) if request.faulted_stage else Examination(runner, spool).outcome()
    except Exception as error:  # The call's own errors never get here, so this must not look like its crash.
        outcome = Outcome(failure=Failure("CaptureError", f"{request.manifest.name} cannot be checked: {error}"))
    return json_codec.dump(outcome)


if __name__ == "__main__":
    json_codec.prepare(Request)
    json_codec.prepare(Ending)
    sandbox.serve(answer)
