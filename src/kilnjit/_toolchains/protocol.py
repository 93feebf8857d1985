"""Defines Backend, the interface for finding a language's toolchain and compiling with that toolchain."""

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
    """Base class of the back ends. A subclass must set `find_toolchain`, `name` and `dtype_names`.

    By default, `compile` and `command` delegate to the back end's compiler.py, and `doctor_checks` to its doctor.py.
    """

    name: str
    # C++ type names for use as template arguments, for the dtypes that have no standard C++ type.
    dtype_names: Mapping[str, str]
    # The values of `compiler=` that select a kind of compiler, such as "nvrtc". Other values name a program.
    compiler_names: tuple[str, ...] = ()
    # True if a binary is built for a target, such as a GPU architecture.
    has_targets: bool = False
    # True if Python can launch kernels directly. Kernels are then built separately from the host code.
    has_kernels: bool = False
    has_ptx: bool = False

    def _module(self, name: str) -> Any:
        """Import a module of this back end lazily, since a run that finds everything cached does not need it."""
        return importlib.import_module(f"{__package__}.{self.name}.{name}")

    # Choosing a target. Targets are passed as tuples, because one binary can hold code for several architectures.

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        """Parse a user's target, or raise ToolchainError. `origin` names the option or variable that set it."""
        return ()

    def target_without_device(self, why: Error, settings: Settings) -> tuple[str, ...]:
        """Return the target to use when none is given and there is no device, or else raise ToolchainError."""
        raise ToolchainError(f"the device to build for is not known, since {why} Give arch=.")

    def platform_for(self, target: Sequence[str]) -> str:
        """Return the name of the platform in `_devices` that runs a target's code."""
        return self.name

    def spell_target(self, target: str) -> str:
        """Return a target's name as users write it. This must be the inverse of `parse_target`."""
        return target

    def covers_target(self, built_for: Sequence[str], wanted: str) -> bool:
        """Say whether a prebuilt binary, built for the targets in `built_for`, can be used for the target `wanted`."""
        return wanted in built_for

    def distance_to_device(self, built_for: Sequence[str], device_target: str) -> int | None:
        """Return the device's architecture number minus that of the newest runnable target. None if no target runs."""
        return 0 if device_target in built_for else None

    def images_of(self, built_for: Sequence[str]) -> list[str]:
        """Name each *image*, or piece of device code, in a binary for these targets. A target may give several."""
        return list(built_for)

    def code_for_device(self, images: Sequence[str], device_target: str) -> list[str]:
        """Return the images that the device would run. Several mean that it may run any one."""
        return [device_target] if device_target in images else []

    def join_code(self, binaries: Sequence[bytes]) -> bytes:
        """Return one binary with the code of several, which were compiled from device text for different targets."""
        raise ToolchainError(f"{self.name} code for several targets cannot be joined.")

    def common_devices(self) -> list[str]:
        """Return the targets of the devices that a report on a bundle of prebuilt binaries should mention."""
        return []

    # Building.

    def expand_options(self, options: Options, settings: Settings) -> Options:
        """Return the options, with shorthands such as `cutlass=` expanded into flags and include folders."""
        if not (options.cutlass or options.nccl):
            return options
        from kilnjit._toolchains import header_libraries

        return header_libraries.with_include_dirs(options, settings)

    def find_toolchain(self, recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Tools]: ...

    def compile(
        self, recipe: Recipe, toolchain: Toolchain[Tools], workspace: Workspace, objects: Sequence[Artifact]
    ) -> Output:
        """Build the recipe. With several sources, `objects` holds the compiled sources, and only linking remains."""
        output: Output = self._module("compiler").compile(recipe, toolchain, workspace, objects)
        return output

    def compiler_for_command(self, compiler: str) -> str:
        """Return the value of `compiler=` to use when the caller needs the build as a command line."""
        return compiler

    def command(self, recipe: Recipe, toolchain: Toolchain[Tools], output: str) -> list[str]:
        """Return one command that builds the recipe, and that can be run from any folder."""
        return list(self._module("compiler").command(recipe, toolchain, output))

    def can_batch(self, recipe: Recipe) -> bool:
        """Say whether this template instantiation can be compiled together with others from the same source."""
        return True

    def for_query(self, recipe: Recipe, with_types: bool) -> Recipe:
        """Return the recipe with flags for a quick compile, whose binary is inspected but never run.

        `with_types` turns on debug information, which describes every field of a type.
        """
        flags = ["-O0", "-w", "-fno-lto"]
        if with_types:
            flags += ["-g2", "-gdwarf-4", "-gno-split-dwarf", "-fno-debug-types-section"]
        if recipe.cpp_flags:
            return recipe._replace(cpp_flags=(*recipe.cpp_flags, *flags))
        return recipe._replace(host_flags=(*recipe.host_flags, *flags))

    def known_layout(self, type: Type) -> Layout | None:
        """Return the layout of a type that is built into this back end's language, such as CUDA's float4."""
        return None

    def read_answer(self, query: Query, output: Output, workspace: Workspace) -> Output:
        """Read a query's answer (a type's layout or a constant) from the binary. Return an Output with that answer."""
        from kilnjit._cpp import answers

        answer = answers.read(query, output.binary, workspace.recipe.is_device_code, workspace.user_code())
        return output._replace(binary=answer, suffix=".json", report=Report(command=output.report.command), ptx=None)

    def needs_device_link(self, log: str) -> bool:
        """Say whether a compiler's log shows that a source must be built again, with its device code linked."""
        return False

    def memory_with_libraries(self) -> int:
        """Estimate a compiler's memory use, in bytes, for a source that includes third-party libraries."""
        return 2 << 30

    # Explaining things to users.

    def why_no_kernels(self) -> str | None:
        """Return the error message for requesting a kernel, or None to use the default message about host code."""
        return None

    def why_not_callable(self, name: str, spaces: Set[str], on_device: bool) -> str | None:
        """Return an error message if the function `name` cannot be called because of its execution space.

        `spaces` holds the execution space of each declaration of `name`. `on_device` means that a kernel was requested.
        """
        return None

    def disassemble(self, artifact: Artifact, kernel: str | None, settings: Settings) -> str | None:
        """Disassemble the kernel whose symbol is `kernel`, or all kernels if `kernel` is None."""
        return None

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]:
        return list(self._module("doctor").checks(settings, cached_probe))

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]] | None:
        """Return the command that builds `sources` in the Makefile exported with a saved call, or None if unsupported.

        The result is make's variable for the compiler, such as "CXX", and all the arguments except the output file.
        """
        return None
