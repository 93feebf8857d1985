"""Prepares the units of an extension's source, and adds to its host code the objects that pruning has made it need."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from kilnjit._backends.host.toolchain import Compiler
from kilnjit._backends.pruning import module_name, preprocessor_flags, route
from kilnjit._backends.pruning.support import Support
from kilnjit._backends.pruning.unit import Unit
from kilnjit._backends.workspace import Workspace
from kilnjit._recipe.torch_install import CONDA_LINK, TORCH_LINK
from kilnjit._system import parallel

_INCLUDES_TENSORS = rb"#\s*include\s*<(torch/(extension|all|torch|types|script)|ATen/ATen)\.h>"
_TENSOR_HEADERS = [f'"{folder}/ATen/core/TensorBody.h"'.encode() for folder in (f"{TORCH_LINK}/include", CONDA_LINK)]


class HostObject:
    def __init__(self, workspace: Workspace, compiler: Compiler, flags: Sequence[str], unit: Unit) -> None:
        """`flags` are those with which g++ compiles the host code, and those with which it preprocesses `unit`."""
        self._workspace = workspace
        self._compiler = compiler
        self._unit = unit
        self._support = Support(workspace, compiler, flags)
        self.command = [*compiler.command, *preprocessor_flags.without_any(flags)]

    def prepare(self) -> None:
        """Preprocess and prune the unit. A source that has no tensors is quicker without support objects."""
        if re.search(_INCLUDES_TENSORS, self._workspace.recipe.sources[0].text):
            parallel.side_by_side(self._unit.preprocess, self._prepare_support)
        else:
            self._unit.preprocess()
            text = b"".join(map(self._workspace.read, self._unit.parts))
            if any(header in text for header in _TENSOR_HEADERS):
                self._prepare_support()
        self._unit.prune()

    def _prepare_support(self) -> None:
        with route.giving_up_on_errors("the headers do not suit the support objects"):
            self._support.prepare()
        self._unit.uses_support = True

    def compile_beside(self, compile_own_code: Callable[[], None]) -> None:
        jobs = [functools.partial(self._compile_support, name) for name in self._unit.needed_support]
        if name := self._unit.module_name:
            jobs.append(functools.partial(module_name.compile_object, self._workspace, self.command, name))
        parallel.side_by_side(compile_own_code, *jobs)

    def _compile_support(self, name: str) -> None:
        with route.giving_up_on_errors("a support object did not compile"):
            self._support.compile(name)

    def combine(self, own_objects: Sequence[str], output: str) -> None:
        """Link all the objects into one."""
        objects = list(own_objects)
        if self._unit.module_name:
            objects.append(module_name.OBJECT)
        with route.giving_up_on_errors("its objects could not be combined"):
            if self._unit.needed_support:
                objects.append(self._support.extract(self._unit.needed_support, objects))
            self._workspace.run([*self._compiler.command, "-r", "-nostdlib", *objects, "-o", output])
