"""Preprocesses a source and *prunes* it (drops unused declarations), for a compiler's host pass or device pass."""

from __future__ import annotations

from collections.abc import Sequence, Set

from kilnjit._toolchains.pruning import module_name, prefix, pruner, support
from kilnjit._toolchains.workspace import Workspace


class Unit:
    """A source as one compiler pass sees it. The pruned text goes to the workspace file named `output`."""

    def __init__(
        self, workspace: Workspace, command: Sequence[str], source: str, output: str, options: Sequence[str] = ()
    ) -> None:
        """`command` is the preprocessor with its flags. `options` are for the pruner."""
        self.command = command
        self.output = output
        self._kept_names: set[str] = set()
        self.uses_support = False  # Whether to take common inline functions from precompiled objects (support.py).
        self.parts: list[str] = []  # The files that together hold the unpruned text.
        self.usable_support: list[str] = []
        self.needed_support: list[str] = []
        self.module_name: str | None = None  # The Python module's name, if module_name.py removed it from the text.
        self._workspace = workspace
        self._source = source
        self.options = list(options)

    def prepare(self) -> None:
        self.preprocess()
        self.prune()

    def preprocess(self) -> None:
        stem = self.output.removesuffix(".ii")
        self.parts = prefix.preprocess(self._workspace, stem, self.command, self._source)
        name = module_name.of(self.command)
        if name and (renamed := module_name.removed_from(self._workspace.read(self.parts[-1]), name)):
            self._workspace.write(self.parts[-1], renamed)
            self.module_name = name

    def unpruned_text(self) -> bytes:
        return b"".join(map(self._workspace.read, self.parts))

    def keep(self, names: Set[str]) -> bool:
        """Prune again, keeping every declaration of these names. Return True if the pruned text changed."""
        if names <= self._kept_names:
            return False
        self._kept_names |= names
        earlier_text = self._workspace.read(self.output)
        self.prune()
        return self._workspace.read(self.output) != earlier_text

    def prune(self) -> None:
        options = list(self.options)
        if self._workspace.settings.why_full_build:
            options.append("--keep-all")
        if self._workspace.settings.keeps_all_bodies:
            options.append("--all-bodies")
        if self.uses_support:
            options += [word for name in support.NAMES for word in ("--support", name)]
        for name in sorted(self._kept_names):
            options += ["--keep", name]
        report = [line.split() for line in pruner.run(self._workspace, options, self.output, self.parts)]
        self.usable_support = [name for name, _ in report]
        self.needed_support = [name for name, verdict in report if verdict == "needed"]
