"""Implements `kilnjit run`, which runs a Python program and builds its torch extensions with kilnjit."""

from __future__ import annotations

import os
import sys
from typing import Annotated

import typer

from kilnjit._cli.output import argument
from kilnjit._system import processes
from kilnjit.errors import ArgumentError
from kilnjit.torch import use_for_cpp_extension


def run(
    script: Annotated[str, argument("A Python script, or with -m a module.")],
    args: Annotated[list[str] | None, argument("The script's arguments.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
) -> None:
    """Run a Python script, and build its torch extensions with kilnjit.

    kilnjit takes over torch.utils.cpp_extension.load and load_inline, in the script and in its child processes.
    """
    is_standard_input = script == "-"
    if not (is_module or is_standard_input or os.path.exists(script)):
        raise ArgumentError(f"the script {script} does not exist. To run a module, use `kilnjit run -m MODULE`.")
    use_for_cpp_extension()
    processes.become([sys.executable, "-m" if is_module else "--", script, *(args or ())])
