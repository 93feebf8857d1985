"""Compiles a C++ source that includes torch by the short route."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kilnjit._backends.host.toolchain import Compiler
from kilnjit._backends.pruning import generated_module, libraries, module_name, route, support
from kilnjit._backends.pruning.host_object import HostObject
from kilnjit._backends.pruning.unit import Unit
from kilnjit._backends.workspace import Workspace
from kilnjit.errors import CompileError, InterruptedBuildError

_OWN_OBJECT = "host.o"


def compile_object(workspace: Workspace, compiler: Compiler, flags: Sequence[str], source: str, output: str) -> None:
    """Write to `output` what `compiler flags -c source` would."""
    route.check_compiler(compiler, flags)
    libraries.write_patterns(workspace, compiler, flags)
    if _try_with_rewritten_module(workspace, compiler, flags, source, output):
        return
    unit = Unit(workspace, [*compiler.command, *flags], source, "host.ii")
    host_object = HostObject(workspace, compiler, flags, unit)
    host_object.prepare()
    route.compile_units(workspace, [unit], functools.partial(_compile, workspace, host_object, unit))
    host_object.combine([_OWN_OBJECT], output)


def _compile(workspace: Workspace, host_object: HostObject, unit: Unit) -> None:
    command = [*host_object.command, "-c", unit.output, "-o", _OWN_OBJECT]
    host_object.compile_beside(lambda: workspace.run_cached("host-code", command, [unit.output], [_OWN_OBJECT]))


def _try_with_rewritten_module(
    workspace: Workspace, compiler: Compiler, flags: Sequence[str], source: str, output: str
) -> bool:
    """Do as `compile_object` does, and return True, if the source has a generated module that can be rewritten."""
    text = generated_module.rewritten(workspace)
    if text is None or module_name.of(flags) is None:
        return False
    path = workspace.recipe.sources[0].path
    original_text = workspace.read(path)
    original_log = workspace.log
    workspace.write(path, text)
    try:
        unit = Unit(workspace, [*compiler.command, *flags], source, "host.ii")
        host_object = HostObject(workspace, compiler, flags, unit)
        host_object.prepare()
        if generated_module.suits(workspace, unit):
            unit.module_name = module_name.of(flags)
            unit.needed_support = sorted({*unit.needed_support, support.PYBIND11})
            _compile(workspace, host_object, unit)
            if generated_module.has_converters(workspace.read(f"{support.PYBIND11}.o"), workspace.read(_OWN_OBJECT)):
                host_object.combine([_OWN_OBJECT], output)
                return True
    except InterruptedBuildError:
        raise
    except CompileError:
        pass  # If the source is at fault, the usual form reports that in the usual words.
    workspace.write(path, original_text)
    workspace.log = original_log
    return False
