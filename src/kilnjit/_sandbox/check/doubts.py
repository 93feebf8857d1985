"""Decides whether a finding may be due only to something that the sandbox lacks. Then the check is refused."""

from __future__ import annotations

from collections.abc import Callable

from kilnjit._devices.device import Fault
from kilnjit._model.formats.capture import Manifest, NoteKind
from kilnjit._sandbox.capture.snapshot import RAW_PREFIX
from kilnjit._sandbox.check.checked import Checked
from kilnjit._sandbox.manifests import notes_of
from kilnjit.errors import CaptureError

_OTHER_STATES = ("7b", "00")  # Bytes to fill the unsaved variables with.


def refuse_if_in_doubt(
    manifest: Manifest, checked: Checked, fault: Fault | None, check_again: Callable[[Manifest], Checked]
) -> None:
    if any((finding.parameter or "").startswith(RAW_PREFIX) for finding in checked.findings):
        raise CaptureError("the call cannot be checked: it reads or writes too far from a raw address. Pass the array.")

    def has_same_findings(changed: Manifest) -> bool:
        return _essence(check_again(changed)) == _essence(checked)

    doubts = missing_data(manifest) if fault else []
    doubts = doubts or _about_unsaved_variables(manifest, fault, has_same_findings)
    doubts = doubts or _about_saved_variables(manifest, fault, has_same_findings)
    if doubts:
        message = checked.findings[0].message.rstrip(".")
        raise CaptureError(f"the call cannot be checked. In a separate process, {message}, but {doubts[0]}.")


def missing_data(manifest: Manifest) -> list[str]:
    """List the arguments' data that the sandbox lacks. Missing data could make a correct call fail in the sandbox."""
    notes = [text for text in notes_of(manifest, NoteKind.INCOMPARABLE) if not text.startswith("its result")]
    notes += notes_of(manifest, NoteKind.UNFOLLOWED)
    names = [view.name.removeprefix(RAW_PREFIX) for view in manifest.views if view.name.startswith(RAW_PREFIX)]
    notes += [f"{name!r} is a raw address, whose extent is not known. Pass the array itself" for name in names]
    return [text.rstrip(".") for text in notes]


def missing_variables(manifest: Manifest) -> list[str]:
    return [text.rstrip(".") for text in notes_of(manifest, NoteKind.FRESH_STATE)]


def _about_unsaved_variables(
    manifest: Manifest, fault: Fault | None, has_same_findings: Callable[[Manifest], bool]
) -> list[str]:
    """Findings stand if they stay the same, whatever those variables hold."""
    missing = missing_variables(manifest)
    if not missing:
        return []
    # A null pointer and a poisoned one cause the same fault, if the device does not report the address.
    is_vague = fault and fault.is_bad_address and fault.address is None
    if is_vague or not manifest.unsaved or not all(region.symbol for region in manifest.unsaved):
        return missing
    for fill in _OTHER_STATES:
        filled = [region._replace(fill=fill) for region in manifest.unsaved]
        if not has_same_findings(manifest._replace(regions=(*manifest.regions, *filled))):
            return missing
    return []


def _about_saved_variables(
    manifest: Manifest, fault: Fault | None, has_same_findings: Callable[[Manifest], bool]
) -> list[str]:
    """A saved variable may say that a kernel's attributes have been set. That is true only in the caller's process."""
    may_be_refused_launch = fault and manifest.uses_device and not (fault.is_bad_address or fault.is_timeout)
    first_variable = next((index for index, region in enumerate(manifest.regions) if region.symbol), None)
    if manifest.launch or first_variable is None or not may_be_refused_launch:
        return []
    views = tuple(view for view in manifest.views if view.region < first_variable)
    if has_same_findings(manifest._replace(regions=manifest.regions[:first_variable], views=views)):
        return []
    return ["that depends on its library's variables, which may describe this process"]


def _essence(checked: Checked) -> set[object]:
    """Return what repeats when a check does. Where a race first shows does not."""
    return {item.parameter if item.kind == "nondeterministic" else item.message for item in checked.findings}
