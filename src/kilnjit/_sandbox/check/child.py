"""Entry point of the sandbox process that checks calls."""

from __future__ import annotations

from kilnjit._devices.device import Device
from kilnjit._sandbox import sandbox
from kilnjit._sandbox.check import elimination
from kilnjit._sandbox.check.examination import Examination
from kilnjit._sandbox.check.messages import CheckOutcome, CheckRequest
from kilnjit._sandbox.check.runs import Runner
from kilnjit.errors import CaptureError


def answer(request: CheckRequest, device: Device) -> CheckOutcome | CaptureError:
    try:
        runner = Runner(request, device)
        if request.faulted_with:
            return elimination.find_array(runner, request.faulted_with)
        return Examination(runner).outcome()
    except Exception as error:  # Runner handles the call's own errors, so the checked call did not cause this one.
        return CaptureError(f"{request.manifest.name} cannot be checked: {error}")


if __name__ == "__main__":
    sandbox.serve(answer)
