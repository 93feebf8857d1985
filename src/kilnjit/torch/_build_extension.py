"""Sends the compiles of torch's BuildExtension to `kilnjit cc`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from kilnjit._packages import launcher, stand_ins
from kilnjit._system import environment, log, settings

_COMPILER_ATTRIBUTES = ("compiler_so", "compiler_so_cxx")


@functools.cache
def drop_in() -> type:
    """Return `kilnjit.torch.BuildExtension`. It is made at its first use, because its base class imports torch."""
    from torch.utils import cpp_extension

    class BuildExtension(cpp_extension.BuildExtension):
        """torch's BuildExtension, with kilnjit's short route and cache. What it builds does not need kilnjit."""

        def build_extensions(self) -> None:
            build_extensions(cpp_extension.BuildExtension.build_extensions, self)

    return BuildExtension


def build_extensions(original: Callable[[Any], None], command: Any) -> None:
    """Call `original`, which is torch's own method, on the setuptools command."""
    from torch.utils import cpp_extension

    if sys.modules["torch"].version.hip:
        log.say("torch builds the extensions instead of kilnjit: this torch is built for ROCm.")
        original(command)
        return
    current = settings.read()
    variables = stand_ins.variables(current, nvcc=f"{cpp_extension.CUDA_HOME}/bin/nvcc")
    with _changed_variables(variables), _with_launcher(command.compiler, variables["CMAKE_CXX_COMPILER_LAUNCHER"]):
        original(command)
    # Without ninja, setuptools skips an extension whose library is newer than its sources.
    for extension in command.extensions:
        launcher.note_output(command.get_ext_fullpath(extension.name), current)


@contextlib.contextmanager
def _changed_variables(variables: dict[str, str]) -> Iterator[None]:
    earlier = environment.snapshot()
    for name, value in variables.items():
        environment.change(name, value)
    try:
        yield
    finally:
        for name in variables:
            environment.change(name, earlier.get(name))


@contextlib.contextmanager
def _with_launcher(compiler: Any, program: str) -> Iterator[None]:
    """Without ninja, torch ignores the variables, and calls setuptools' `_compile` for each source. Wrap that."""
    compile_one = compiler._compile

    def through_launcher(*arguments: Any) -> None:
        commands = {name: getattr(compiler, name) for name in _COMPILER_ATTRIBUTES if hasattr(compiler, name)}
        for name, command in commands.items():
            setattr(compiler, name, [program, *stand_ins.without_compiler_cache(command)])
        try:
            compile_one(*arguments)
        finally:
            vars(compiler).update(commands)

    compiler._compile = through_launcher
    try:
        yield
    finally:
        compiler._compile = compile_one
