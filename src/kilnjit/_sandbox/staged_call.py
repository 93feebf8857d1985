"""Prepares one call for a sandbox, with what its operator, if it has one, declares about its arrays."""

from __future__ import annotations

from typing import NamedTuple

from kilnjit import _core
from kilnjit._sandbox.capture.snapshot import POISON, Snapshot

_ZEROS = "00"


class StagedCall(NamedTuple):
    snapshot: Snapshot
    array_names: dict[str, str]  # The operator's name for each view that is one of its arrays.
    scratch_views: tuple[str, ...]

    def name_of(self, view_name: str) -> str:
        return self.array_names.get(view_name, view_name)


def of_step(step: _core.Step, follows_raw_addresses: bool = False) -> StagedCall:
    snapshot = Snapshot(step, follows_raw_addresses)
    snapshot.prepare()
    uses = snapshot.variant.array_parameters() if snapshot.variant else {}
    views = snapshot.manifest.views
    written = [view.name for view in views if (uses[view.name].is_written if view.name in uses else view.written)]
    fills = {name: _ZEROS if use.is_zeroed else POISON for name, use in uses.items() if use.is_output}
    snapshot.declare_uses(written, fills)
    array_names = {name: use.name for name, use in uses.items()}
    return StagedCall(snapshot, array_names, tuple(name for name, use in uses.items() if use.is_scratch))
