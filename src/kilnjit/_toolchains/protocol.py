"""Defines the Backend, which finds the toolchain for a language, and compiles with it."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any, Protocol

from kilnjit._model.artifact import Report
from kilnjit._toolchains.toolchain import Tools
from kilnjit.errors import Error, ToolchainError

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence, Set

    from kilnjit._model.artifact import Artifact
    from kilnjit._model.layout import Layout
    from kilnjit._model.options import Options
    from kilnjit._model.queries import Query
    from kilnjit._model.recipe import Recipe
    from kilnjit._model.signature import Type
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
    from kilnjit._toolchains.workspace import Output, Workspace


class Backend(Protocol[Tools]):
    """A back end subclasses this. It must set `find_toolchain`, and the attributes that have no value.

    Unless it overrides them, `compile` and `command` come from its compiler.py, and `doctor_checks` from its doctor.py.
    """

    name: str
    # The C++ type for each dtype that has no standard one, for use as a template argument.
    dtype_names: Mapping[str, str]
    # The values of `compiler=` that name a kind of compiler, and not a program.
    compiler_names: tuple[str, ...] = ()
    # True if a binary is built for a target, such as a GPU architecture.
    has_targets: bool = False
    # True if Python can launch kernels directly. They are then built apart from the host code.
    has_kernels: bool = False
    has_ptx: bool = False

    def _module(self, name: str) -> Any:
        """Import a module of this back end at its first use, since a warm start does not need it."""
        return importlib.import_module(f"{__package__}.{self.name}.{name}")

    # Choosing a target. A target is a tuple, because one binary can have code for several.

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        """Return the target that a user has written, or raise ToolchainError. `origin` says where it was written."""
        return ()

    def target_without_device(self, why: Error, settings: Settings) -> tuple[str, ...]:
        """Return the target to use when none is given and there is no device, or else raise ToolchainError."""
        raise ToolchainError(f"the device to build for is not known, since {why} Give arch=.")

    def platform_for(self, target: Sequence[str]) -> str:
        """Return the name of the platform in `_devices` that runs a target's code."""
        return self.name

    def spell_target(self, target: str) -> str:
        """Return a target's name as users know it. `parse_target` must turn that name back into the same target."""
        return target

    def covers_target(self, built_for: Sequence[str], wanted: str) -> bool:
        """Say whether a bundled binary for the targets in `built_for` can serve a request for `wanted`."""
        return wanted in built_for

    def distance_to_device(self, built_for: Sequence[str], device_target: str) -> int | None:
        """Return how much older than a device the best code in a binary is, or None if none of it runs there."""
        return 0 if device_target in built_for else None

    def common_devices(self) -> list[str]:
        """Return the targets of the devices that a report on a bundle should mention."""
        return []

    # Building.

    def expand_options(self, options: Options, settings: Settings) -> Options:
        """Return the options with the flags and folders that switches such as `cutlass=` stand for."""
        if not (options.cutlass or options.nccl):
            return options
        from kilnjit._toolchains import header_libraries

        return header_libraries.with_include_dirs(options, settings)

    def find_toolchain(self, recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Tools]: ...

    def compile(
        self, recipe: Recipe, toolchain: Toolchain[Tools], workspace: Workspace, objects: Sequence[Artifact]
    ) -> Output:
        """Build the recipe. If it has several sources, only link their compiled `objects`."""
        output: Output = self._module("compiler").compile(recipe, toolchain, workspace, objects)
        return output

    def compiler_for_command(self, compiler: str) -> str:
        """Return the value of `compiler=` to use where the build must be a command line."""
        return compiler

    def command(self, recipe: Recipe, toolchain: Toolchain[Tools], output: str) -> list[str]:
        """Return one command that builds the recipe, and that can be run from any folder."""
        return list(self._module("compiler").command(recipe, toolchain, output))

    def can_batch(self, recipe: Recipe) -> bool:
        """Say whether this variant can share a compile with other variants of its source."""
        return True

    def for_query(self, recipe: Recipe, with_types: bool) -> Recipe:
        """Return the recipe with the flags for a quick compile that is only read, and never run.

        `with_types` asks for debug information, which describes every field of a type.
        """
        flags = ["-O0", "-w", "-fno-lto"]
        if with_types:
            flags += ["-g2", "-gdwarf-4", "-gno-split-dwarf", "-fno-debug-types-section"]
        if recipe.cpp_flags:
            return recipe._replace(cpp_flags=(*recipe.cpp_flags, *flags))
        return recipe._replace(host_flags=(*recipe.host_flags, *flags))

    def known_layout(self, type: Type) -> Layout | None:
        """Return the layout of a type that this back end's own language defines."""
        return None

    def read_answer(self, query: Query, output: Output, workspace: Workspace) -> Output:
        """Replace the binary that was built for a query by the answer."""
        from kilnjit._cpp import answers

        answer = answers.read(query, output.binary, workspace.recipe.is_device_code, workspace.user_code())
        return output._replace(binary=answer, suffix=".json", report=Report(command=output.report.command), ptx=None)

    def needs_device_link(self, log: str) -> bool:
        """Say whether a compiler's log shows that a source must be built again, with its device code linked."""
        return False

    def memory_with_libraries(self) -> int:
        """Return the bytes that a compiler is expected to need for a source that includes other libraries."""
        return 2 << 30

    # Explaining things to users.

    def why_no_kernels(self) -> str | None:
        """Return the message for a user who asks for a kernel, if the usual one about host code would mislead."""
        return None

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        """Return a message if a function cannot be called because of where it runs.

        `spaces` has the execution space of each declaration of the name. `on_device` says that a kernel was asked for.
        """
        return None

    def disassemble(self, artifact: Artifact, kernel: str | None, settings: Settings) -> str | None:
        """Return the device code of the kernel with that symbol, or of all kernels, as text."""
        return None

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        return list(self._module("doctor").checks(settings, cached_probe))

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]] | None:
        """Say how an exported capture's Makefile builds the recipe from these files, if it can.

        The result is the name of make's variable for the compiler, and the arguments apart from the output.
        """
        return None
