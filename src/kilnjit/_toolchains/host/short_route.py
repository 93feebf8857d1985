"""Compiles a C++ source that includes torch by the short route."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import generated_module, libraries, module_name, route, support
from kilnjit._toolchains.pruning.host_object import HostObject
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import CompileError, InterruptedBuildError

_OWN_OBJECT = "host.o"


def compile_object(workspace: Workspace, compiler: Compiler, flags: Sequence[str], source: str, output: str) -> None:
    """Write to `output` what `compiler flags -c source` would."""
    route.check_compiler(compiler, flags)
    libraries.write_patterns(workspace, compiler, flags)
    compile = _Compile(workspace, compiler, flags, source)
    objects = compile.without_headers() or compile.with_rewritten_module() or compile.as_written()
    compile.host_object.combine(objects, output)


class _Compile:
    """The ways to compile one source, quickest first. Each returns the source's own objects, or None if it cannot."""

    def __init__(self, workspace: Workspace, compiler: Compiler, flags: Sequence[str], source: str) -> None:
        self._workspace = workspace
        self._command = [*compiler.command, *flags]
        self._source = source
        self._name = module_name.of(flags)
        self._may_rewrite_module = self._name is not None
        self.host_object = HostObject(workspace, compiler, flags)

    def without_headers(self) -> list[str] | None:
        text = generated_module.without_headers(self._workspace, self._command)
        if text is None or not self._may_rewrite_module:
            return None
        source = self._workspace.write("declarations.cpp", text)
        with self._ignoring_errors():
            self._workspace.run([*self._command, "-c", source, "-o", _OWN_OBJECT])
            self.host_object.prepare_support()
            self.host_object.compile(
                lambda: self.host_object.compile_support(support.EFFECTS), [support.PYBIND11], self._name
            )
            if self._has_converters():
                return [f"{support.EFFECTS}.o", _OWN_OBJECT]
        return None

    def with_rewritten_module(self) -> list[str] | None:
        text = generated_module.rewritten(self._workspace, self._command)
        if text is None or not self._may_rewrite_module:
            return None
        path = self._workspace.recipe.sources[0].path
        original_text = self._workspace.read(path)
        self._workspace.write(path, text)
        with self._ignoring_errors():
            unit = self._prepared_unit()
            if generated_module.suits(self._workspace, unit):
                self._compile(unit, sorted({*unit.needed_support, support.PYBIND11}), self._name)
                if self._has_converters():
                    return [_OWN_OBJECT]
        self._workspace.write(path, original_text)
        return None

    def as_written(self) -> list[str]:
        self._workspace.log = ""
        unit = self._prepared_unit()
        route.compile_units(self._workspace, [unit], lambda: self._compile(unit, unit.needed_support, unit.module_name))
        return [_OWN_OBJECT]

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
        self._may_rewrite_module = generated_module.has_converters(*objects)
        return self._may_rewrite_module

    @contextlib.contextmanager
    def _ignoring_errors(self) -> Iterator[None]:
        """If the source is at fault, compiling it as it is written reports that in the usual words."""
        try:
            yield
        except InterruptedBuildError:
            raise
        except CompileError:
            pass
