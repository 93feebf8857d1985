"""Prepares one call for a sandbox, with what an operator knows of its arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._op.rules import ArrayUse
from kilnjit._sandbox.capture.snapshot import POISON, Snapshot, StagedCall

_ZEROS = "00"


class Arguments(NamedTuple):
    """What an operator is called with."""

    positional: Sequence[Any]
    keywords: Mapping[str, Any]


def of_step(step: _core.Step, follows_raw_addresses: bool = False) -> StagedCall:
    snapshot = Snapshot(step, follows_raw_addresses)
    snapshot.prepare()
    if not snapshot.variant:
        return StagedCall(snapshot, {})
    variant = snapshot.variant
    uses = {}
    scratch_views = []
    for index, rule in enumerate(variant.arguments[: len(variant.signature.types)]):
        array_rule = rule.items[0] if rule.source == "tensor_map" else rule
        view_name = variant.signature.label(index)
        if array_rule.source == "array":
            uses[view_name] = variant.arrays[array_rule.position]
        elif array_rule.source == "scratch":
            name, dtype, is_zeroed, _ = variant.scratch[array_rule.position]
            uses[view_name] = ArrayUse(name, True, dtype, True, is_zeroed, takes_strides=False)
            scratch_views.append(view_name)
    views = snapshot.manifest.views
    written = [view.name for view in views if (uses[view.name].is_written if view.name in uses else view.written)]
    fills = {name: _ZEROS if use.is_zeroed else POISON for name, use in uses.items() if use.is_output}
    snapshot.declare_uses(written, fills)
    return StagedCall(snapshot, {name: use.name for name, use in uses.items()}, tuple(scratch_views))
