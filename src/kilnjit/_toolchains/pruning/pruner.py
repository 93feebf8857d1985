"""Runs kilnjit-pruner, which removes unused declarations from preprocessed C++. See native/pruner for its options."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit._system import package
from kilnjit._toolchains.pruning import libraries
from kilnjit._toolchains.setbacks import giving_up_on_errors
from kilnjit._toolchains.workspace import Workspace

PROGRAM = f"{package.TOOLS_FOLDER}/kilnjit-pruner"


def command(options: Sequence[str], output: str, inputs: Sequence[str]) -> list[str]:
    return [PROGRAM, "--libraries", libraries.FILE, *options, output, *inputs]


def run(workspace: Workspace, options: Sequence[str], output: str, inputs: Sequence[str]) -> list[str]:
    """Prune the concatenated `inputs` into the file `output`. Return the lines that the pruner printed."""
    with giving_up_on_errors("it could not be pruned"):
        return workspace.run(command(options, output, inputs)).output.splitlines()
