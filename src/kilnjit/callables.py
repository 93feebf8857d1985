"""Function and Kernel. Their calls, subscripts and bind() are native; this is what happens the first time."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from kilnjit import _core, backends, plans, settings, templates
from kilnjit.errors import ArgumentError, LoadError
from kilnjit.program import Program
from kilnjit.signature import Signature

if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Unpack

    from kilnjit.artifact import Artifact, Entry
    from kilnjit.keywords import OptionKeywords
    from kilnjit.recipe import Recipe
    from kilnjit.results import Compiled, CompiledKernel
    from kilnjit.variables import Symbol

    Extent = int | Sequence[int]


def unpicklable(what: object) -> ArgumentError:
    return ArgumentError(
        f"{what!r} cannot be pickled. Load it in a module, and send other processes a function that calls it."
    )


class _Entry(_core.Callable):
    __iter__ = None
    _on_device: ClassVar[bool]

    def __init__(self, program: Program, name: str | None) -> None:
        self._program = program
        self._name = name if name is None else templates.join_name(*templates.split_name(name))
        self._siblings: dict[Program, Self] = {}

    def compile(self) -> Compiled:
        """Build it, or find it in the cache. This loads nothing, and needs no GPU if the target is given."""
        from kilnjit import results

        return results.compiled(self._program, self._name, self._on_device)

    def with_options(self, **options: Unpack[OptionKeywords]) -> Self:
        """The same entry with these options changed. `defines` and `dtypes` are added to those it has."""
        program = self._program.with_options(options)
        if program is self._program:
            return self
        if program not in self._siblings:
            self._siblings[program] = type(self)(program, self._name)
        return self._siblings[program]

    def _lookup(self, arguments: object) -> Self:
        name, given, overload = templates.split_name(self._name or self._program.only_template())
        if given:
            raise ArgumentError(f"{self._name} already has its template arguments.")
        spelled = templates.spell(arguments, backends.types(self._program.sources.backend))
        return type(self)(self._program, templates.join_name(name, spelled, overload))

    def _origin(self, device: int | None) -> tuple[Recipe, Artifact, Entry] | None:
        binary, entry = self._program.resolve(self._name, self._on_device, device)
        return binary.recipe, binary.artifact, entry

    if TYPE_CHECKING:

        def __getitem__(self, template_arguments: object, /) -> Self: ...

    def __reduce__(self) -> NoReturn:
        raise unpicklable(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<kilnjit.{type(self).__name__} {self._name or '(the only one)'} of {self._program.sources.label}>"


class Function(_Entry):
    """A host function. Call it with arguments by position or by their C++ names; `f[...]` gives template arguments."""

    _on_device = False

    def _prepare(self, values: tuple[object, ...]) -> tuple[object, ...]:
        _start_capturing_if_asked()
        binary, entry = self._program.resolve(self._name, False, _device_among(values))
        description: tuple[object, ...] = self._program.load(binary).plan(entry, self._program.dtypes_for(entry))
        return description


class Kernel(_Entry):
    """A `__global__` function. Call it as a Function, with `grid=` and `block=`."""

    _on_device = True

    if TYPE_CHECKING:

        def __call__(
            self,
            *args: Any,
            grid: Extent,
            block: Extent,
            smem: int = 0,
            stream: object = None,
            cluster: Extent | None = None,
            cooperative: bool = False,
            pdl: bool = False,
            **kwargs: Any,
        ) -> None: ...

        def bind(
            self,
            *args: Any,
            grid: Extent,
            block: Extent,
            smem: int = 0,
            stream: object = None,
            cluster: Extent | None = None,
            cooperative: bool = False,
            pdl: bool = False,
            **kwargs: Any,
        ) -> _core.Step: ...

        def compile(self) -> CompiledKernel: ...

    def symbol(self, name: str, *, device: int | None = None) -> Symbol:
        """A `__device__` or `__constant__` variable of this kernel's binary, on that device or the current one."""
        from kilnjit import variables

        return variables.find(self._program, self._name, name, device)

    def _prepare(self, values: tuple[object, ...]) -> tuple[object, ...]:
        _start_capturing_if_asked()
        _, entry = self._program.resolve(self._name, True, _device_among(values))
        assert entry.signature is not None
        load = functools.partial(_load_kernel, self._program, self._name, entry.signature)
        return plans.describe(entry.signature, "kernel", load, 0, self._program.dtypes_for(entry))


class Prepared(_core.Callable):
    """A callable with a ready plan, for a binary that no Library built."""

    def __init__(self, description: tuple[object, ...], origin: tuple[Recipe, Artifact, Entry] | None = None) -> None:
        self._description, self._known_origin = description, origin
        _start_capturing_if_asked()

    def _prepare(self, values: tuple[object, ...]) -> tuple[object, ...]:
        return self._description

    def _origin(self, device: int | None) -> tuple[Recipe, Artifact, Entry] | None:
        return self._known_origin


def _start_capturing_if_asked() -> None:
    if settings.is_set("KILNJIT_CAPTURE"):
        from kilnjit.captures import sessions

        sessions.start_from_environment()


def _load_kernel(program: Program, name: str | None, signature: Signature, device: int, context: int) -> object:
    """The call core asks for this once in each context. Another kind of GPU gets a build of its own."""
    binary, entry = program.resolve(name, True, device)
    if not entry.signature or entry.signature.types != signature.types:
        raise LoadError(f"{signature} has other parameters on cuda:{device}: {entry.signature}. Load it once a GPU.")
    return program.load(binary).function(entry.symbol, device, context)


def _device_among(values: tuple[Any, ...]) -> int | None:
    """Which GPU the first call is for, so that the first build is for that one."""
    for value in values:
        if hasattr(type(value), "__dlpack_device__"):
            try:
                kind, index = value.__dlpack_device__()
            except Exception:  # The call core will say what is wrong with it.
                continue
            if kind == 2:
                return int(index)
    return None
