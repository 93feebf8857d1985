"""Implements KILNJIT_CHECK, which runs `kilnjit.check` on each distinct native call that the user's program makes."""

from __future__ import annotations

from kilnjit import _core
from kilnjit._cpp import templates
from kilnjit._model.formats.capture import Argument, Manifest
from kilnjit._sandbox.capture import sessions
from kilnjit._sandbox.check.check import check_staged
from kilnjit._sandbox.manifests import arguments_and_fields
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._system import log, settings
from kilnjit.errors import CaptureError, CheckError

__tracebackhide__ = True  # Hide this module's frames from pytest's tracebacks.

_VECTOR_BYTES = 16  # Kernels often take a vectorised path if an address is a multiple of this.

_passed: set[object] = set()


def start() -> None:
    sessions.guard_calls(_guard)


def _guard(step: _core.Step) -> None:
    """Check a call before it runs, and raise a CheckError if the check finds a bug."""
    environment = settings.read()
    checks_all = environment.get("KILNJIT_CHECK") == "all"
    if not (checks_all or environment.switch("KILNJIT_CHECK")):
        return
    identity = None
    try:
        staged = StagedCall(step, follows_raw_addresses=True)
        identity = _identity(staged.manifest)
        if identity in _passed and not checks_all:
            return
        checked = check_staged(staged)
    except CaptureError as error:
        log.warn_once((repr(step), str(error)), f"a call of {step._describe()['signature']} was not checked: {error}")
    else:
        if not checked and checked._fails_cleanly:
            return  # The real call will raise the same error. Check again next time: other data may not raise it.
        if not checked:
            raise CheckError(repr(checked), findings=checked.findings)
        for text in checked.unchecked:
            log.warn_once((checked.signature, text), f"in {checked.signature}, this was not checked: {text}.")
    _passed.add(identity)


def _identity(manifest: Manifest) -> object:
    """Return a key that identifies a distinct call. The key ignores float arguments, addresses and array contents."""
    values = tuple((item.map, item.packed if _is_discrete(item) else "") for item in arguments_and_fields(manifest))
    alignments = tuple(region.remainder % _VECTOR_BYTES for region in manifest.regions)
    return manifest.binary, manifest.symbol, manifest.launch, manifest.views, values, alignments


def _is_discrete(argument: Argument) -> bool:
    return argument.kind == "value" and not templates.is_real_type(argument.type)
