"""Implements `check()`, for live calls and for captures (calls that were saved to a folder)."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, cast

from kilnjit import _core, _devices
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._devices.device import Device
from kilnjit._model.formats.capture import Manifest, NoteKind
from kilnjit._sandbox import host_variables, indirect_state
from kilnjit._sandbox.capture import folder as capture_folder
from kilnjit._sandbox.capture.base_snapshot import BaseSnapshot
from kilnjit._sandbox.capture.spool import Spool
from kilnjit._sandbox.check import plain_reference, sanitizer, verdict
from kilnjit._sandbox.check.checked import Checked
from kilnjit._sandbox.check.mismatches import PythonReference
from kilnjit._sandbox.check.plain_reference import GivenCall
from kilnjit._sandbox.check.verdict import SavedCall
from kilnjit._sandbox.extension import functions
from kilnjit._sandbox.replay.replay import check_numbers
from kilnjit._sandbox.sandbox import Sandbox
from kilnjit._sandbox.staged_call import StagedCall
from kilnjit._system import log
from kilnjit.errors import ArgumentError, Error

_PROGRAM = "kilnjit._sandbox.check.child"
_EXTENSION_PROGRAM = "kilnjit._sandbox.extension.check_child"
_IDLE_SECONDS = 60
_OPTIONS = ("reference", "rtol", "atol", "timeout")


def check(callable: Callable[..., Any], /, *args: Any, **keywords: Any) -> Checked:
    """Run one call in another process, on copies of its arrays between guard pages, and report what the call did wrong.

    Pass the same arguments as for the real call. They are left unchanged. For a tuned operator, every candidate
    implementation that accepts the arguments is checked. The result is falsy if the check found a bug.

    `reference=` is a Python function of the same arguments, which gives the right outputs. `rtol=` and `atol=` are the
    tolerances for that comparison. `timeout=` is the seconds after which the call counts as hung. If the callable has a
    parameter with one of these names, the keyword goes to the callable.
    """
    try:
        function = functions.identify(callable)
        own_names = function.keywords if function else _parameter_names(callable, keywords)
        options = {name: keywords.pop(name) for name in _OPTIONS if name in keywords and name not in own_names}
        timeout = options.pop("timeout", None)
        reference = _reference(**options)
        check_numbers(timeout=timeout)
        if timeout == 0:
            raise ArgumentError("timeout needs a positive number of seconds, but got 0.")
        if isinstance(callable, _core.Forwarder):  # A `cpp_jit` stub.
            if reference:
                reference = reference._replace(function=_as_called(reference.function, callable, len(args), keywords))
            callable, args = cast(Any, callable)._resolve(args, keywords)
            keywords = {}
            function = functions.identify(callable)
        if function:
            return check_extension(function.call(args, keywords), timeout, reference)
        return _check_candidates(callable, args, keywords, timeout, reference)
    except Error as error:
        log.hide_frames(error)
        raise


def check_staged(
    staged: StagedCall, timeout: float | None = None, compare: Callable[..., Any] | None = None
) -> Checked:
    """`compare` takes the staged call and a Spool, and then the arguments of `SavedCall.compare`."""
    with _sandbox_for(staged.manifest, staged.device) as sandbox, Spool() as spool:
        variables = list(indirect_state.reached_variables(staged))
        indirect_state.note_stored_addresses(staged)
        # Snapshot has noted that no variable is saved. Here, those that can travel do.
        staged.notes = {text: kind for text, kind in staged.notes.items() if kind != NoteKind.FRESH_STATE}
        staged.device.within(lambda: host_variables.carry(staged, variables))
        manifest = _save(staged, spool)
        views = tuple(view._replace(name=staged.name_of(view.name)) for view in manifest.views)
        scratch_views = tuple(map(staged.name_of, staged.scratch_views))
        compare = compare and functools.partial(compare, staged, spool)
        call = SavedCall(manifest._replace(views=views), spool.folder, scratch_views, timeout, compare)
        checked = verdict.check_saved_call(sandbox, call)
    return sanitizer.with_offer(checked, manifest, folder=None)


def check_extension(
    call: functions.ExtensionCall, timeout: float | None = None, reference: PythonReference | None = None
) -> Checked:
    # These two modules import torch.
    snapshot = importlib.import_module("kilnjit._sandbox.extension.snapshot").ExtensionSnapshot(call)
    compare = importlib.import_module("kilnjit._sandbox.extension.reference").compare
    snapshot.prepare()
    with _sandbox_for(snapshot.manifest, snapshot.device) as sandbox, Spool() as spool:
        manifest = _save(snapshot, spool)
        compare = reference and functools.partial(compare, reference, snapshot, spool)
        checked = verdict.check_saved_call(sandbox, SavedCall(manifest, spool.folder, (), timeout, compare))
    return sanitizer.with_offer(checked, manifest, folder=None)


def check_capture(folder: str, device_index: int, timeout: float | None = None) -> Checked:
    manifest = capture_folder.read(folder)
    capture_folder.check_files(folder, manifest)
    with _sandbox_for(manifest, _devices.open_captured(manifest, device_index)) as sandbox:
        checked = verdict.check_saved_call(sandbox, SavedCall(manifest, folder, timeout=timeout))
    return sanitizer.with_offer(checked, manifest, folder)


@contextlib.contextmanager
def _sandbox_for(manifest: Manifest, device: Device) -> Iterator[Sandbox]:
    program = _EXTENSION_PROGRAM if manifest.extension else _PROGRAM
    variables = functions.WITHOUT_CACHING_ALLOCATOR if manifest.extension else {}
    refusal = None
    with Sandbox.borrow(program, device, _IDLE_SECONDS, variables) as sandbox:
        sandbox.start()  # It starts up while the arrays are saved.
        try:
            yield sandbox
        except Exception as error:  # The sandbox is between requests, so keep it. Starting one may take seconds.
            refusal = error
    if refusal:
        raise refusal


def _save(snapshot: BaseSnapshot, spool: Spool) -> Manifest:
    """Save the binary and the inputs, and return the manifest."""
    snapshot.device.within(snapshot.device.synchronize)
    manifest = snapshot.for_sandbox(spool.write(snapshot.artifact.binary))
    regions = [
        region if index in snapshot.filled_regions else region._replace(input=spool.save(snapshot.span(index)))
        for index, region in enumerate(manifest.regions)
    ]
    return manifest._replace(regions=tuple(regions))


def _parameter_names(callable: Any, keywords: Collection[str]) -> Collection[str]:
    if set(keywords).isdisjoint(_OPTIONS) or isinstance(callable, _core.Step):
        return ()
    function = getattr(callable, "function", callable)  # The result of `tune` has the parameters of its winner.
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function).parameters
    return ()


def _reference(reference: Any = None, rtol: float | None = None, atol: float | None = None) -> PythonReference | None:
    check_numbers(rtol=rtol, atol=atol)
    if reference is None and (rtol is not None or atol is not None):
        raise ArgumentError("check takes rtol= and atol= only together with reference=.")
    if reference is not None and not callable(reference):
        raise ArgumentError(f"reference= needs a Python function, but got {reference!r:.80}.")
    return None if reference is None else PythonReference(reference, rtol, atol)


def _as_called(reference: Callable[..., Any], stub: Any, count: int, keywords: Collection[str]) -> Callable[..., Any]:
    """Wrap a reference, so that it takes all of a stub's arguments by position, but gets just those that were given."""

    def call(*values: object) -> object:
        by_name = dict(zip(stub.__signature__.parameters, values, strict=False))
        return reference(*values[:count], **{name: by_name[name] for name in keywords})

    return call


def _check_candidates(
    callable: Any,
    args: Sequence[Any],
    keywords: dict[str, Any],
    timeout: float | None,
    reference: PythonReference | None,
) -> Checked:
    steps = _steps(callable, args, keywords)
    compare = None
    if reference:
        compare = functools.partial(plain_reference.compare, reference, _given_call(callable, args, keywords))
    by_candidate = {}
    for label, step in steps.items():
        if step is not None and step._fill_copies():
            by_candidate[label] = check_staged(StagedCall(step, follows_raw_addresses=True), timeout, compare)
    if not by_candidate:
        return Checked(repr(callable), unchecked=("the call has an empty array, so nothing runs",))
    not_built = [f"the candidate {label}, which does not compile" for label, step in steps.items() if step is None]
    return _joined(by_candidate, not_built)


def _steps(callable: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Mapping[str, _core.Step | None]:
    """Return each candidate's bound call (None if it does not compile) by label. An untuned call has the label "".

    Operators and other callables from higher layers supply this mapping through their `_steps_to_check` method.
    """
    if hasattr(type(callable), "_steps_to_check"):
        return dict(callable._steps_to_check(args, keywords))
    if isinstance(callable, _core.Callable):
        return {"": callable.bind(*args, **keywords)}
    if isinstance(callable, _core.Step) and not (args or keywords):
        return {"": callable}
    raise ArgumentError(
        "check needs a Function, a Kernel, an Op or a torch extension's function with its arguments, or the result of "
        f".bind(...) with no arguments, but got {callable!r}. "
        "To check the calls that Python code makes of those, set KILNJIT_CHECK=1."
    )


def _given_call(callable: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> GivenCall:
    """Return the arguments for a reference. An operator supplies them through its `_given_call` method."""
    if hasattr(type(callable), "_given_call"):
        given: GivenCall = callable._given_call(args, keywords)
        return given
    if isinstance(callable, _core.Step):
        described = callable._describe()
        if described["variant"]:
            raise ArgumentError("with reference=, pass the operator and its arguments, and not the result of .bind.")
        count = len(described["signature"].types)
        return GivenCall([value for value, _ in described["arguments"][:count]], {})
    own_names = _parameter_names(callable, _OPTIONS)
    for_launch = (*LAUNCH_KEYWORDS, "stream") if "grid" in own_names else ()
    return GivenCall(args, {name: value for name, value in keywords.items() if name not in for_launch})


def _joined(by_candidate: Mapping[str, Checked], unchecked: list[str]) -> Checked:
    findings = [
        dataclasses.replace(finding, message=f"with {label}, {finding.message}") if label else finding
        for label, checked in by_candidate.items()
        for finding in checked.findings
    ]
    parts = list(by_candidate.values())
    unchecked = [*unchecked, *(text for checked in parts for text in checked.unchecked)]
    shown = next((checked for checked in parts if not checked), parts[0])
    return Checked(
        signature=shown.signature,
        findings=tuple(findings),
        remarks=tuple(dict.fromkeys(text for checked in parts for text in checked.remarks)),
        unchecked=tuple(dict.fromkeys(unchecked)),
        advice=next((checked.advice for checked in parts if checked.advice), ""),
        log=shown.log,
    )
