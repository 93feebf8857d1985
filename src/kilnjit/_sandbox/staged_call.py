"""Prepares one call to run in a sandbox. For a `kilnjit.op`, marks each array as input, output or scratch."""

from __future__ import annotations

from kilnjit import _core
from kilnjit._sandbox.capture.snapshot import POISON, Snapshot
from kilnjit._sandbox.manifests import views_in

_ZEROS = "00"


class StagedCall(Snapshot):
    def __init__(self, step: _core.Step, follows_raw_addresses: bool = False) -> None:
        super().__init__(step, follows_raw_addresses)
        self.prepare()
        uses = self.variant.array_parameters() if self.variant else {}
        # Maps an array's name in the manifest (its view's name) to its name in the `kilnjit.op`.
        self.array_names: dict[str, str] = {name: use.name for name, use in uses.items()}
        self.scratch_views = tuple(name for name, use in uses.items() if use.is_scratch)

        fills = {name: _ZEROS if use.is_zeroed else POISON for name, use in uses.items() if use.is_output}
        regions = list(self.manifest.regions)
        for index, region in enumerate(regions):
            wanted = {fills.get(view.name) for view in views_in(self.manifest, index)}
            if len(wanted) == 1 and (fill := wanted.pop()):  # An output that overlaps an input is not filled.
                regions[index] = region._replace(fill=fill)
                self.filled_regions.add(index)
        # To decide which arrays are written, trust the `kilnjit.op` over the C++ parameter types.
        views = tuple(
            view._replace(written=uses[view.name].is_written) if view.name in uses else view
            for view in self.manifest.views
        )
        self.manifest = self.manifest._replace(views=views, regions=tuple(regions))

    def name_of(self, view_name: str) -> str:
        return self.array_names.get(view_name, view_name)
