"""Compiles a C++ source that includes torch, after pruning unused declarations from its headers (the short route)."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import generated_module, libraries, module_name, route, support
from kilnjit._toolchains.pruning.host_object import HostObject
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.setbacks import Adjustments, Reason, Setback, ignoring_errors
from kilnjit._toolchains.workspace import Workspace

_OWN_OBJECT = "host.o"


def compile_object(workspace: Workspace, compiler: Compiler, flags: Sequence[str], source: str, output: str) -> None:
    """Write an object to `output` that is equivalent to the result of `compiler flags -c source`."""
    route.check_compiler(compiler, flags)
    libraries.write_patterns(workspace, compiler, flags)
    host_source = _HostSource(workspace, compiler, flags, source)
    own_objects = workspace.retries.repeat(host_source.attempt)
    host_source.host_object.combine(own_objects, output)


class _HostSource:
    """Compiles one source in one of three ways. Each way returns the names of the source's own object files.

    Two ways are shortcuts for a pybind11 module that `load_inline` generated: one omits torch's headers, and one avoids
    only pybind11's templates. If those fail, the third way compiles the source as written. Only it reports errors.
    """

    def __init__(self, workspace: Workspace, compiler: Compiler, flags: Sequence[str], source: str) -> None:
        self._workspace = workspace
        self._command = [*compiler.command, *flags]
        self._source = source
        self._name = module_name.of(flags)
        self.host_object = HostObject(workspace, compiler, flags)

    def attempt(self, adjustments: Adjustments) -> list[str]:
        if self._name and adjustments.rewrites_module:
            if adjustments.skips_headers and (text := generated_module.without_headers(self._workspace, self._command)):
                return self._without_headers(text)
            if text := generated_module.rewritten(self._workspace, self._command):
                return self._with_rewritten_module(text)
        unit = self._prepared_unit()
        route.compile_units(self._workspace, [unit], lambda: self._compile(unit, unit.needed_support, unit.module_name))
        return [_OWN_OBJECT]

    def _without_headers(self, text: bytes) -> list[str]:
        source = self._workspace.write("declarations.cpp", text)
        with ignoring_errors():
            self._workspace.run([*self._command, "-c", source, "-o", _OWN_OBJECT])
            self.host_object.support.prepare()
            compile_effects = functools.partial(self.host_object.support.compile, support.EFFECTS)
            self.host_object.compile(compile_effects, [support.PYBIND11], self._name)
            if not self._has_converters():
                raise Setback(Reason.MODULE_NEEDS_TEMPLATES)
            return [f"{support.EFFECTS}.o", _OWN_OBJECT]
        raise Setback(Reason.MODULE_NEEDS_HEADERS)

    def _with_rewritten_module(self, text: bytes) -> list[str]:
        path = self._workspace.recipe.sources[0].path
        original_text = self._workspace.read(path)
        self._workspace.write(path, text)
        with ignoring_errors():
            unit = self._prepared_unit()
            if generated_module.suits(self._workspace, unit):
                self._compile(unit, sorted({*unit.needed_support, support.PYBIND11}), self._name)
                if self._has_converters():
                    return [_OWN_OBJECT]
        self._workspace.write(path, original_text)
        raise Setback(Reason.MODULE_NEEDS_TEMPLATES)

    def _prepared_unit(self) -> Unit:
        unit = Unit(self._workspace, self._command, self._source, "host.ii")
        self.host_object.prepare(unit)
        return unit

    def _compile(self, unit: Unit, support_names: Sequence[str], name: str | None) -> None:
        command = [*self.host_object.command, "-c", unit.output, "-o", _OWN_OBJECT]
        self.host_object.compile(
            lambda: self._workspace.run_cached("host-code", command, [unit.output], [_OWN_OBJECT]), support_names, name
        )

    def _has_converters(self) -> bool:
        objects = map(self._workspace.read, (f"{support.PYBIND11}.o", _OWN_OBJECT))
        return generated_module.has_converters(*objects)
