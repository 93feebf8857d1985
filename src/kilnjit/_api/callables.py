"""Defines Function and Kernel.

Calling, subscripting and bind() are implemented in C++, in `_core` (the *call core*). The core calls the methods here
to get a *variant* (a template instance) or a *plan* (the description of how to check and pack a function's arguments).
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

from kilnjit import _core, _devices
from kilnjit._api import loading
from kilnjit._api.layouts import CompiledLayouts, NoLayouts
from kilnjit._api.program import Found, Program
from kilnjit._call import conversions
from kilnjit._call.plan import Plan, for_function, make_plan, with_const
from kilnjit._model import template_args
from kilnjit._model.signature import Signature
from kilnjit._system import log
from kilnjit.errors import AmbiguousNameError, ArgumentError, Error, LoadError

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Sequence
    from typing import Unpack

    from kilnjit._api.binary import Binary
    from kilnjit._api.compiled import Compiled, CompiledKernel
    from kilnjit._api.device_symbol import Symbol
    from kilnjit._model.artifact import Artifact, EntryPoint
    from kilnjit._model.keywords import OptionKeywords
    from kilnjit._model.recipe import Recipe
    from kilnjit._variables.library_state import Mirror

    Extent = int | Sequence[int]
    # Picks an overload or a template variant from the dtypes of a call's arguments. See deduction.choose.
    Chooser = Callable[[Sequence[str], Sequence[str], int], "_LibraryCallable"]

# Hooks that run before each callable's first call. They use higher layers, which this module may not import.
first_call_hooks: list[Callable[[], None]] = []


def unpicklable(what: object) -> ArgumentError:
    return ArgumentError(
        f"{what!r} cannot be pickled. Load it in a Python module, and send other processes a function that calls it."
    )


class _Described:
    """A descriptor that computes an instance's `__doc__` or `__signature__` on demand, using `introspection`."""

    def __init__(self, for_class: object, function_name: str) -> None:
        self._for_class = for_class
        self._function_name = function_name

    def __get__(self, instance: _LibraryCallable | None, owner: type) -> object:
        if instance is None:
            return self._for_class
        from kilnjit._api import introspection

        return getattr(introspection, self._function_name)(instance._program, instance._name, instance._on_device)


class _LibraryCallable(_core.Callable):
    __iter__ = None
    _on_device: ClassVar[bool]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = _Described(cls.__doc__, "docstring")  # type: ignore[assignment]
        cls.__signature__ = _Described(None, "signature")  # type: ignore[attr-defined]

    def __init__(self, program: Program, name: str | None, const_names: Collection[str] = ()) -> None:
        """`const_names` lists parameters to treat as const, because a `kilnjit.op` declares them as read-only."""
        self._program = program
        self._const_names = const_names
        if name is not None:  # Normalise the spelling.
            name = template_args.join_name(*template_args.split_name(name))
        self._name = name
        self._by_program: dict[Program, Self] = {}
        # The loaded binary. If the first build had an undefined symbol, this is a rebuild without unreachable code.
        self._loaded: Found | None = None
        self._mirror: Mirror | None = None

    def compile(self) -> Compiled:
        """Build the code, or find it in the cache. This loads nothing, and needs no GPU if `arch` is given."""
        from kilnjit._api import compiled

        try:
            return compiled.compiled(self._program, self._name, self._on_device)
        except Error as error:
            log.hide_frames(error)
            raise

    def with_options(self, **options: Unpack[OptionKeywords]) -> Self:
        """Return this callable with some options changed. `defines` and `dtypes` are merged with the current ones."""
        program = self._program.with_options(options)
        if program is self._program:
            return self
        if program not in self._by_program:
            self._by_program[program] = type(self)(program, self._name)
        return self._by_program[program]

    def _lookup(self, arguments: object) -> Self:
        """Return the variant for `self[arguments]`."""
        name, given, overload = template_args.split_name(self._name or self._program.only_template())
        if given:
            raise ArgumentError(f"{self._name} already has its template arguments.")
        spelled = template_args.spell(arguments, self._program.backend.dtype_names)
        return type(self)(self._program, template_args.join_name(name, spelled, overload))

    def _prepare(self, values: tuple[object, ...]) -> Plan | Chooser:
        start_observing_if_asked()
        _, arguments, overload = template_args.split_name(self._name) if self._name else ("", "", None)
        platform = _devices.get(self._program.backend.name)
        device = None if platform.is_host else _device_among(values, platform.memories.values())
        if arguments or overload is not None:
            return self._plan_for(device)
        try:
            plan = self._plan_for(device)
        except AmbiguousNameError:
            return _chooser(type(self), self._program, self._name or self._program.only_template())
        return plan._replace(refine=_or_template(plan, type(self), self._program, self._name))

    def _plan_for(self, device: int | None) -> Plan:
        raise NotImplementedError

    def _completed(self, plan: Plan, binary: Binary, entry: EntryPoint) -> Plan:
        if self._const_names:
            plan = with_const(plan, self._const_names)
        return conversions.attach(plan, CompiledLayouts(self._program, binary, entry))

    def _origin(self, device: int | None) -> tuple[Recipe, Artifact, EntryPoint] | None:
        binary, entry = self._loaded or self._program.resolve(self._name, self._on_device, device)
        return binary.recipe, binary.artifact, entry

    if TYPE_CHECKING:

        def __getitem__(self, template_arguments: object, /) -> Self: ...

    def __reduce__(self) -> NoReturn:
        raise unpicklable(self)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<kilnjit.{type(self).__name__} {self._name or '(the only one)'} of {self._program.sources.label}>"


class Function(_LibraryCallable):
    """A host function. Pass arguments by position or by their C++ names. Pass template arguments as `f[...]`."""

    _on_device = False

    def _plan_for(self, device: int | None) -> Plan:
        binary, entry = self._program.resolve(self._name, False, device)
        binary, entry, instance = loading.load_function(self._program, binary, entry)
        self._loaded = binary, entry
        platform = _devices.for_recipe(binary.recipe)
        plan = for_function(platform, instance.library, entry, self._program.dtypes_for(entry))
        self._mirror = self._program.state.use_function(instance, entry)
        plan = plan._replace(mirror=self._mirror)
        plan = self._completed(plan, binary, entry)
        if instance.may_be_unloaded and plan.result.dtype in ("int64", "uint64") and plan.result.kind == "integer":
            plan = plan._replace(wrap_result=instance.note_integer)
        return plan


class Kernel(_LibraryCallable):
    """A `__global__` function. Call it like a Function, and add `grid=` and `block=`."""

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
        """Return a `__device__` or `__constant__` variable of this kernel's binary, on `device` or the current GPU."""
        from kilnjit._api import device_symbol

        return device_symbol.find(self._program, self._name, name, device)

    def _plan_for(self, device: int | None) -> Plan:
        binary, entry = self._program.resolve(self._name, True, device)
        assert entry.signature is not None
        load = functools.partial(_load_kernel, self._program, self._name, entry.signature)
        plan = make_plan(entry.signature, self._program.dtypes_for(entry), _devices.for_recipe(binary.recipe), load)
        return self._completed(plan, binary, entry)


class Prepared(_core.Callable):
    """A callable made directly from a plan, for a binary that was not built through a Library."""

    def __init__(self, plan: Plan, origin: tuple[Recipe, Artifact, EntryPoint] | None = None) -> None:
        self._plan = conversions.attach(plan, NoLayouts())
        self._known_origin = origin
        start_observing_if_asked()

    def _prepare(self, values: tuple[object, ...]) -> Plan:
        return self._plan

    def _origin(self, device: int | None) -> tuple[Recipe, Artifact, EntryPoint] | None:
        return self._known_origin


def start_observing_if_asked() -> None:
    for hook in first_call_hooks:
        hook()


def _chooser(kind: type[_LibraryCallable], program: Program, name: str) -> Chooser:
    from kilnjit._api import deduction

    return functools.partial(deduction.choose, kind, program, name, kind._on_device)


def _or_template(plan: Plan, kind: type[_LibraryCallable], program: Program, name: str | None) -> Callable[..., Any]:
    """Wrap the plan's `refine` hook. If the function rejects an array, the hook tries a template of the same name."""

    @functools.cache
    def has_template(name: str) -> bool:
        from kilnjit._api import prototypes

        return any(prototype.is_template for prototype in prototypes.find(program.sources, program.options, name))

    def refine(index: int, value: object) -> Plan | Chooser | None:
        if name and hasattr(value, "dtype") and has_template(name):
            return _chooser(kind, program, name)
        return plan.refine(index, value) if plan.refine else None

    return refine


def _load_kernel(program: Program, name: str | None, signature: Signature, device: int, context: int) -> object:
    """Load the kernel. The call core calls this once per context. Each GPU architecture gets its own build."""
    binary, entry = program.resolve(name, True, device)
    if not entry.signature or entry.signature.types != signature.types:
        raise LoadError(f"on device {device}, {signature} becomes {entry.signature}. Call load() once per device.")
    return program.state.load_kernel(loading.load_kernels(program, binary, device), entry, device, context)


def _device_among(values: tuple[Any, ...], device_types: Collection[int]) -> int | None:
    """Return the device that a call's arguments are on, if any, so that the first build targets that device."""
    for value in values:
        if isinstance(value, dict | tuple):  # It may be a struct with arrays among its fields.
            inner = _device_among(tuple(value.values()) if isinstance(value, dict) else value, device_types)
            if inner is not None:
                return inner
        elif hasattr(type(value), "__dlpack_device__"):
            try:
                device_type, index = value.__dlpack_device__()
            except Exception:  # The call core will say what is wrong with this argument.
                continue
            if device_type in device_types:
                return int(index)
    return None
