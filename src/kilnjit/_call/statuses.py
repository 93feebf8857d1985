"""Changes a Plan (how to call a function) so that the result is a status code, and a failing status raises."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NoReturn

from kilnjit._call.plan import Plan
from kilnjit._model.signature import Signature
from kilnjit.errors import LaunchError


class _OnlySuccess(dict[int, int]):
    """A dict whose only key is the success status. Looking up success runs no Python code; any other status raises."""

    def __init__(self, success: int, make_error: Callable[[int], Exception]) -> None:
        super().__init__({success: success})
        self._make_error = make_error

    def __missing__(self, status: int) -> NoReturn:
        raise self._make_error(status)


def checking(plan: Plan, success: int) -> Plan:
    make_error = functools.partial(_failure, plan.signature, success)
    if success == 0:  # kilnjit's C++ extension can check for 0 itself, as it does for CUDA statuses.
        return plan._replace(result=plan.result._replace(kind="status"), status_error=make_error)
    return plan._replace(wrap_result=_OnlySuccess(success, make_error).__getitem__)


def _failure(signature: Signature, success: int, status: int) -> LaunchError:
    wanted = bool(success) if signature.result.dtype == "bool" else success
    return LaunchError(
        f"{signature}\n  returned {status}, but {wanted} means success. If the result is not such a status code, "
        'declare the operator with result="return", result="ignore", or the value that means success.'
    )
