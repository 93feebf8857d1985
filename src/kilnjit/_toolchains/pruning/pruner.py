"""Runs kilnjit-pruner, whose source and options are in native/pruner."""

from __future__ import annotations

from collections.abc import Sequence

from kilnjit._system import package
from kilnjit._toolchains.pruning import libraries
from kilnjit._toolchains.workspace import FullBuildNeeded, Workspace
from kilnjit.errors import CompileError, InterruptedBuildError

PROGRAM = f"{package.TOOLS_FOLDER}/kilnjit-pruner"


def run(workspace: Workspace, options: Sequence[str], output: str, inputs: Sequence[str]) -> list[str]:
    """Prune the text of the inputs. Return the lines that the pruner has printed."""
    try:
        return workspace.run([PROGRAM, "--libraries", libraries.FILE, *options, output, *inputs]).output.splitlines()
    except InterruptedBuildError:
        raise
    except CompileError as error:
        raise FullBuildNeeded(f"it could not be pruned ({error})") from None
