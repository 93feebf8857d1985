"""Implements `kilnjit install` and `kilnjit cc`, which do the compiles of other build systems."""

from __future__ import annotations

from typing import Annotated

import typer

from kilnjit._cli.output import argument
from kilnjit._packages import launcher
from kilnjit._packages.install import install as install_packages
from kilnjit.torch import use_for_cpp_extension


def install(args: Annotated[list[str], argument("The arguments of `pip install`.")]) -> None:
    """Run `pip install`, and leave each CUDA kernel to be compiled when it is first used."""
    use_for_cpp_extension()  # This reaches a BuildExtension that does not use ninja.
    raise typer.Exit(install_packages(args))


def cc(command: Annotated[list[str], argument("A compiler and its arguments.")]) -> None:
    """Run a compiler's command through kilnjit and its cache, as ccache would. An unknown command runs unchanged."""
    launcher.launch(command)
