"""What the rest of kilnjit asks of a back end."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from kilnjit._model.artifact import Report
from kilnjit._toolchains.toolchain import Tools
from kilnjit.errors import LoadError

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence, Set

    from kilnjit._call.plan import Plan
    from kilnjit._devices.cuda.driver import LoadedKernel
    from kilnjit._devices.device import Device
    from kilnjit._model.artifact import Artifact, EntryPoint
    from kilnjit._model.formats.capture import Manifest
    from kilnjit._model.layout import Layout
    from kilnjit._model.options import Options
    from kilnjit._model.queries import Query
    from kilnjit._model.recipe import Recipe
    from kilnjit._model.signature import Type
    from kilnjit._system.settings import Settings
    from kilnjit._toolchains.doctor import Check
    from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
    from kilnjit._toolchains.workspace import Output, Workspace

    class LoadedLibrary(Protocol):
        """A shared library that this process has loaded."""

        @property
        def base(self) -> int:
            """Return the address to which the offsets of its symbols are added."""

        def plan_for(self, entry: EntryPoint, dtypes: Mapping[str, str]) -> Plan: ...

        def device_variable(self, offset: int) -> tuple[int, int] | None:
            """Return the address and size, in the current context, of the variable whose stand-in is at an offset."""

        def check_dependencies(self, artifact: Artifact, recipe: Recipe) -> None:
            """Raise LoadError if loading it again would fail, because a library that it links has changed."""

        def unload(self) -> None: ...

    class LoadedKernels(Protocol):
        """A binary of kernels, which is loaded into each context that uses it. That context must be current."""

        def kernel(self, symbol: str, device: int, context: int) -> LoadedKernel: ...

        def variable(self, symbol: str, device: int, context: int) -> tuple[int, int]:
            """Return a variable's address and size."""

        def redirect(self, places: Mapping[str, tuple[int, int]], device: int, context: int) -> bool:
            """Use the variables at these addresses and sizes, by their symbols. Say whether that was possible."""


class Backend(Protocol[Tools]):
    """A back end subclasses this. It must set the attributes that have no value, and write the empty methods."""

    name: str
    # This gives the C++ type that a dtype stands for as a template argument, where C++ has no standard one.
    dtype_names: Mapping[str, str]
    # These values of `compiler=` name a kind of compiler, and not a program.
    compiler_names: tuple[str, ...] = ()
    # This is true if a binary is built for a target, such as a GPU architecture.
    has_targets: bool = False
    # This is true if Python can launch kernels directly. They are then built apart from the host code, as a "cubin".
    has_kernels: bool = False
    has_ptx: bool = False
    # This is the kind of device that `open_device` opens. See `plan.device_kind`.
    device_kind: str = ""

    # These methods choose a target. A target is a tuple, because one binary can have code for several.

    def choose_target(self, arch: str, settings: Settings, device: int | None) -> tuple[str, ...]:
        """Return the target that the `arch=` option, the environment or the device asks for."""
        return ()

    def parse_target(self, text: str, origin: str) -> tuple[str, ...]:
        """Return the target that a user has written, or raise ToolchainError. `origin` says where it was written."""
        return ()

    def spell_target(self, target: str) -> str:
        """Return a target's name as users know it. `parse_target` gives that very target back."""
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

    # These methods build.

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
        """Build the recipe.

        If it has several sources, `objects` has their compiled objects, and this only links them.
        """

    def compiler_for_command(self, compiler: str) -> str:
        """Return the value of `compiler=` to use where the build must be a command line."""
        return compiler

    def command(self, recipe: Recipe, toolchain: Toolchain[Tools], output: str) -> list[str]:
        """Return one command that builds the recipe, and that can be run from any folder."""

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

    def multiprocessor_count(self, device: int) -> int | None:
        """Return what `sms` stands for in an operator. A negative device means the current one."""
        return None

    def known_layout(self, type: Type) -> Layout | None:
        """Return the layout of a type that this back end's own language defines."""
        return None

    def read_answer(self, query: Query, output: Output, workspace: Workspace) -> Output:
        """Replace the binary that was built for a query by the answer."""
        from kilnjit._cpp import answers

        answer = answers.read(query, output.binary, workspace.recipe.kind == "cubin", workspace.user_code())
        return output._replace(binary=answer, suffix=".json", report=Report(command=output.report.command), ptx=None)

    def needs_device_link(self, log: str) -> bool:
        """Say whether a compiler's log shows that a source must be built again, with its device code linked."""
        return False

    def memory_with_libraries(self) -> int:
        """Return the bytes that a compiler is expected to need for a source that includes other libraries."""
        return 2 << 30

    # These methods load.

    def load_library(self, artifact: Artifact, recipe: Recipe) -> LoadedLibrary: ...

    def load_kernels(self, artifact: Artifact, recipe: Recipe) -> LoadedKernels:
        raise LoadError(f"the {self.name} back end has no kernels to load.")

    def kernels_within(
        self, library: LoadedLibrary, library_artifact: Artifact, artifact: Artifact, recipe: Recipe
    ) -> LoadedKernels | None:
        """Return the copy of an artifact's kernels that is within a host library, if it has one."""
        return None

    # These methods explain things to users.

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

    def doctor_checks(self, settings: Settings, cached_probe: ProbeCache) -> list[Check]: ...

    # These methods serve captures and timing.

    def open_device(self, target: str, index: int, stream: int) -> Device:
        raise LoadError(f"the {self.name} back end has no device of its own.")

    def current_device(self, index: int | None) -> Device | None:
        """Return a device with its current stream. With no index, it is the one in use, if this process uses any."""
        return None

    def find_sanitizer(self, settings: Settings) -> str | None:
        """Return the path of the program that finds bad accesses on this back end's devices."""
        return None

    def rebuild_command(self, recipe: Recipe, sources: Sequence[str]) -> tuple[str, list[str]] | None:
        """Say how an exported capture's Makefile builds the recipe from these files, if it can.

        The result is the name of make's variable for the compiler, and the arguments apart from the output.
        """
        return None

    def read_foreign_capture(self, folder: str) -> Manifest | None:
        """Read a capture that another tool has made for this back end's devices, if the folder has one."""
        return None
