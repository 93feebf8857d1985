"""Builds one object file from helper objects and a torch extension's host code, pruned of unused declarations.

*Support objects* hold precompiled torch functions (support.py). Another object holds the module name (module_name.py).
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from kilnjit._model.recipe import VERBATIM
from kilnjit._model.torch_install import CONDA_LINK, TORCH_LINK
from kilnjit._system import parallel
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import link_check, module_name, preprocessor_flags
from kilnjit._toolchains.pruning.support import Support
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.setbacks import giving_up_on_errors
from kilnjit._toolchains.workspace import Workspace

_INCLUDES_TENSORS = rb"#\s*include\s*<(torch/(extension|all|torch|types|script)|ATen/ATen)\.h>"
_TENSOR_HEADERS = [f'"{folder}/ATen/core/TensorBody.h"'.encode() for folder in (f"{TORCH_LINK}/include", CONDA_LINK)]


class HostObject:
    def __init__(self, workspace: Workspace, compiler: Compiler, flags: Sequence[str]) -> None:
        """`flags` are g++'s flags for the host code, including those for the preprocessor."""
        self._workspace = workspace
        self._compiler = compiler
        self.support = Support(workspace, compiler, flags)
        self._support_names: Sequence[str] = ()
        self._module_name: str | None = None
        self.command = [*compiler.command, *preprocessor_flags.without(flags)]

    def prepare(self, unit: Unit) -> None:
        """Preprocess and prune the host code. Support objects save time only if the source includes torch's Tensor."""
        recipe = self._workspace.recipe
        if VERBATIM in recipe.modes:
            unit.options += ["--library-names", link_check.NAMES_FILE]
        if not (recipe.framework and self._workspace.takes_short_route):
            unit.preprocess()
        elif re.search(_INCLUDES_TENSORS, recipe.sources[0].text):
            parallel.side_by_side(unit.preprocess, self.support.prepare)
            unit.uses_support = True
        else:
            unit.preprocess()
            text = unit.unpruned_text()
            if any(header in text for header in _TENSOR_HEADERS):
                self.support.prepare()
                unit.uses_support = True
        unit.prune()

    def compile(self, compile_own_code: Callable[[], object], support_names: Sequence[str], name: str | None) -> None:
        """Compile the host code, the named support objects, and the object for the module's `name`, in parallel."""
        self._support_names = support_names
        self._module_name = name
        jobs = [functools.partial(self.support.compile, support_name) for support_name in support_names]
        if name:
            jobs.append(functools.partial(module_name.compile_object, self._workspace, self.command, name))
        parallel.side_by_side(compile_own_code, *jobs)

    def combine(self, own_objects: Sequence[str], output: str) -> None:
        objects = list(own_objects)
        if self._module_name:
            objects.append(module_name.OBJECT)
        with giving_up_on_errors("its objects could not be combined"):
            if self._support_names:
                objects.append(self.support.extract(self._support_names, objects))
            self._workspace.run([*self._compiler.command, "-r", "-nostdlib", *objects, "-o", output])
        if VERBATIM in self._workspace.recipe.modes and self._workspace.takes_short_route:
            link_check.check_object(self._workspace, self._compiler, output)
