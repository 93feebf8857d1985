"""Implements KILNJIT_CHECK, which runs `kilnjit.check` on each distinct native call that the user's program makes."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

from kilnjit import _core
from kilnjit._cpp import templates
from kilnjit._model.formats.capture import Argument, Manifest
from kilnjit._sandbox import tally
from kilnjit._sandbox.capture import sessions
from kilnjit._sandbox.check.check import check_extension, check_staged
from kilnjit._sandbox.check.checked import Checked
from kilnjit._sandbox.extension.functions import ExtensionCall
from kilnjit._sandbox.manifests import VECTOR_BYTES, arguments_and_fields, base_name
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._system import log, settings
from kilnjit.errors import CaptureError, CheckError

__tracebackhide__ = True  # Hide this module's frames from pytest's tracebacks.


_passed: set[object] = set()
_refused: dict[object, str] = {}  # Why each of these calls could not be checked.


def start() -> None:
    sessions.guard_calls(_guard)


def _guard(call: _core.Step | ExtensionCall) -> None:
    """Check a call before it runs, and raise a CheckError if the check finds a bug."""
    environment = settings.read()
    checks_all = environment.get("KILNJIT_CHECK") == "all"
    if not (checks_all or environment.switch("KILNJIT_CHECK")):
        return
    name = call.function.name if isinstance(call, ExtensionCall) else base_name(call._describe()["signature"].name)
    identity = None
    try:
        identity, check = _prepare(call)
        if identity in _passed and not checks_all:
            tally.count_repeat()
            return
        if identity in _refused and not checks_all:
            tally.count_unchecked(name, _refused[identity])
            return
        checked = check()
    except CaptureError as error:
        reason = str(error).rstrip(".")
        if identity:
            _refused[identity] = reason
        tally.count_unchecked(name, reason)
        log.warn_once((name, reason), f"a call of {name} was not checked: {reason}.")
        return
    if checked._fails_cleanly:  # The real call should raise the same error. With other data it may not, so retry then.
        tally.count_unchecked(name, checked.findings[0].message)
        return
    tally.count_checked(name, checked.unchecked)
    if not checked:
        raise CheckError(repr(checked), findings=checked.findings)
    for text in checked.unchecked:
        log.warn_once((checked.signature, text), f"in {checked.signature}, this was not checked: {text}.")
    _passed.add(identity)


def _prepare(call: _core.Step | ExtensionCall) -> tuple[object, Callable[[], Checked]]:
    """Return a key that identifies a distinct call, and a function that checks the call."""
    if isinstance(call, ExtensionCall):
        snapshot = importlib.import_module("kilnjit._sandbox.extension.snapshot")  # It imports torch.
        return snapshot.identity_of(call), functools.partial(check_extension, call)
    staged = StagedCall(call, follows_raw_addresses=True)
    return _identity(staged.manifest), functools.partial(check_staged, staged)


def _identity(manifest: Manifest) -> object:
    """The key ignores float arguments, addresses and array contents."""
    values = tuple((item.map, item.packed if _is_discrete(item) else "") for item in arguments_and_fields(manifest))
    alignments = tuple(region.remainder % VECTOR_BYTES for region in manifest.regions)
    return manifest.binary, manifest.symbol, manifest.launch, manifest.views, values, alignments


def _is_discrete(argument: Argument) -> bool:
    return argument.kind == "value" and not templates.is_real_type(argument.type)
