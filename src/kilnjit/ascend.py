"""Drop-ins for the ctypes loader that PTO's examples carry: `jit_compile`, and its halves."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import Function, Prepared
from kilnjit._api.program import Program
from kilnjit._backends.ascend import loader, runtime, torch_npu
from kilnjit._backends.ascend.targets import SIMULATOR
from kilnjit._bindings import symbols
from kilnjit._bindings.user_code import UserCode
from kilnjit._cache import side_files
from kilnjit._call.plan import make_plan
from kilnjit._call.signature import Signature, Type
from kilnjit._recipe import sources
from kilnjit._recipe.artifact import Artifact, EntryPoint, Report
from kilnjit._recipe.options import Options
from kilnjit._recipe.recipe import TEXT_FOLDER, Recipe, Source
from kilnjit._system import log
from kilnjit._system.elf import read_elf
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit.errors import ArgumentError, LoadError

__all__ = ["Cores", "compile_cpp", "core_counts", "jit_compile", "load_lib"]

_ENTRY = "call_kernel"
_USUAL_BLOCKS = 20  # The cube cores of an Ascend910B4, which PTO's own loader takes every device to have.
_BLOCK_NAMES = r"(?i)_*(blocks?_?(dim|num|count)|num_?(blocks|cores)|core_?num|blocks)_*"
_LENGTH_NAMES = r"(?i)n|\w*(len|length|size|numel|elements?|elems?)"


@dataclass(frozen=True)
class Cores:
    cube: int
    vector: int


def core_counts(device: int | None = None) -> Cores:
    """Of that NPU, or the current one."""
    npu = torch_npu.module()
    return _cores(device if device is not None else npu.current_device() if npu else 0)


@functools.cache
def _cores(device: int) -> Cores:
    return Cores(*runtime.acl().cores(device))


def jit_compile(
    src_path: StrPath, clean_up: bool = True, *, block_dim: int | None = None, **options: Any
) -> Callable[..., Any]:
    """Build a kernel file, and return its `call_kernel` as `f(*tensors, block_dim=None, stream_ptr=None)`.

    The options are those of `kilnjit.load`, and `verbose`. Nothing is left beside the source, whatever `clean_up` is.
    `block_dim` is the block count of calls that give none. By default it is the device's number of cube cores.
    """
    program = _program(src_path, **options)
    binary, entry = program.resolve(_ENTRY, False)
    assert entry.signature is not None
    return _Launcher(Function(program, _ENTRY), entry.signature, binary.recipe.target == SIMULATOR, block_dim)


def compile_cpp(kernel_cpp: StrPath, verbose: bool = False, timeout: float = 120, **options: Any) -> str:
    """Build a kernel file, and return the path of a copy of its library, which the caller may delete."""
    binary, _ = _program(kernel_cpp, verbose=verbose, timeout=timeout, **options).resolve(_ENTRY, False)
    name = binary.recipe.sources[0].name
    return side_files.file_with_content(
        binary.settings, name, f"{os.path.splitext(name)[0]}.so", binary.artifact.binary
    )


def _program(path: StrPath, verbose: bool = False, **options: Any) -> Program:
    program = Program.of(sources.from_paths(path, options.pop("lang", "ascend")), options)
    return Program(program.sources, program.options._replace(print_commands=bool(verbose), print_log=bool(verbose)))


def load_lib(
    lib_path: StrPath, check_type: bool = True, *, dtypes: Mapping[str, object] | None = None
) -> Callable[..., Any]:
    """Load a library's `call_kernel`, as `jit_compile` returns it.

    One that kilnjit built carries its signature. Any other is taken to have `(uint32_t blockDim, void* stream,
    uint8_t* x, uint8_t* y, uint8_t* z, int N)`; or, without `check_type`, as many pointers as a call has tensors.
    """
    path = absolute_path("lib_path", lib_path)
    narrowed = dict(Options().updated({"dtypes": dtypes}).dtypes)
    data = sources.read_file(path)
    entry, simulated = _entry_in(data, path)
    if entry is None or entry.signature is None:
        return _foreign(path, check_type, narrowed)
    _check_names(entry.signature, narrowed)
    source = Source(f"{TEXT_FOLDER}/{os.path.basename(path)}", "ascend", b"")
    recipe = Recipe("ascend", "shared", (source,), target=SIMULATOR if simulated else ())
    artifact = Artifact(data, ".so", Report(entries=(entry,)), {}, {}, path=path)
    function = Prepared(loader.AscendLibrary(artifact, recipe).plan_for(entry, narrowed), (recipe, artifact, entry))
    return _Launcher(function, entry.signature, simulated)


def _entry_in(library: bytes, path: str) -> tuple[EntryPoint | None, bool]:
    """The entry, if kilnjit built this library, and whether it is for the simulator."""
    if (elf := read_elf(library)) is None:
        raise LoadError(f"{path} is not a whole shared library.")
    try:
        entries = symbols.entries(elf, False, UserCode())
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise LoadError(f"{path} is damaged: the description of its functions cannot be read.") from error
    entry = next((item for item in entries if item.name == _ENTRY), None)
    return entry, any(symbol.name == "kilnjit_simulated" for symbol in elf.symbols)


def _check_names(signature: Signature, dtypes: Mapping[str, str]) -> None:
    if unknown := [name for name in dtypes if name not in signature.names]:
        raise ArgumentError(f"{signature}\n  has no parameter {unknown[0]!r}, which dtypes= names.")


def _foreign(path: str, three_tensors: bool, dtypes: Mapping[str, str]) -> Callable[..., Any]:
    runtime.preload()
    try:
        address = ctypes.cast(getattr(ctypes.CDLL(path), _ENTRY), ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise LoadError(f"{path} cannot be loaded: {error}.") from None

    @functools.cache
    def with_tensors(count: int) -> _Launcher:
        pointers = [Type("pointer", "void*", "void", 1, 1), *[Type("pointer", "uint8_t*", "byte", 1, 1)] * count]
        types = (Type("integer", "uint32_t", "uint32", 4, 4), *pointers, Type("integer", "int", "int32", 4, 4))
        names = ("blockDim", "stream", *("xyz"[index] if index < 3 else None for index in range(count)), "N")
        signature = Signature(_ENTRY, Type("none", "void", "void", 0, 1), types, names)
        _check_names(signature, dtypes)
        plain = [ctypes.c_uint32, *[ctypes.c_void_p] * len(pointers), ctypes.c_int]
        entry = ctypes.CFUNCTYPE(None, *plain)(address)

        # The call core checks and packs as ever. This stands in for the thunk that the library lacks.
        @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)  # type: ignore[untyped-decorator]
        def thunk(arguments: Any, result: object) -> None:
            entry(*(type.from_address(arguments[index]) for index, type in enumerate(plain)))

        pointer = ctypes.cast(thunk, ctypes.c_void_p).value or 0
        plan = make_plan(signature, "npu_host", dtypes)
        function = Prepared(plan._replace(thunk=pointer, enter_device=torch_npu.on_device))
        vars(function)["thunk"] = thunk
        return _Launcher(function, signature, False)

    if three_tensors:
        return with_tensors(3)
    return lambda *given, **named: with_tensors(sum(hasattr(item, "shape") for item in given))(*given, **named)


class _Launcher:
    """Fills in an entry's block count, its stream and, if it has just one, its integer."""

    def __init__(
        self, function: Callable[..., Any], signature: Signature, simulated: bool, block_dim: int | None = None
    ) -> None:
        self._block_dim = block_dim
        self._function, self._signature, self._simulated = function, signature, simulated
        types, names = signature.types, [name or "" for name in signature.names]
        integers = [at for at, type in enumerate(types) if type.kind == "integer" and type.dtype != "bool"]
        untyped = [at for at, type in enumerate(types) if (type.kind, type.dtype) == ("pointer", "void")]
        streams = [at for at in untyped if "stream" in names[at].lower()]
        blocks = [at for at in integers if re.fullmatch(_BLOCK_NAMES, names[at])]
        if 0 in integers and 1 in untyped and (streams or [1]) == [1]:  # The usual order, whatever the names.
            blocks, streams = blocks or [0] * (not re.fullmatch(_LENGTH_NAMES, names[0])), [1]
        self._block_at, self._stream_at = blocks[:1], streams[:1]
        rest = [at for at in integers if at not in self._block_at]
        self._length_at = rest if len(rest) == 1 else []
        if block_dim is not None and not self._block_at:
            raise self._error("has no parameter for block_dim=.")
        self._given_at = [
            at for at in range(len(types)) if at not in (*self._block_at, *self._stream_at, *self._length_at)
        ]

    def __call__(self, /, *given: Any, block_dim: int | None = None, stream_ptr: object = None, **named: Any) -> Any:
        count, names = len(self._given_at), self._signature.names
        if len(given) > count + 2:
            raise self._error(f"takes {count} arguments here, and then block_dim and stream_ptr, but got {len(given)}.")
        block_dim = given[count] if len(given) > count else block_dim
        stream_ptr = given[count + 1] if len(given) > count + 1 else stream_ptr
        values = dict(zip(self._given_at, given, strict=False))
        for name, value in named.items():
            if name not in names or names.index(name) in values:
                raise self._error(f"has no parameter {name!r}, or got it twice.")
            values[names.index(name)] = value
        if missing := [at for at in self._given_at if at not in values]:
            raise self._error(f"argument {names[missing[0]] or missing[0] + 1!r} is missing.")
        for what, value, places in (
            ("block_dim", block_dim, self._block_at),
            ("stream_ptr", stream_ptr, self._stream_at),
        ):
            if value is not None and not places:
                raise self._error(f"has no parameter for {what}=.")

        arrays = (
            getattr(values[at], "value", values[at])
            for at in sorted(values)
            if self._signature.types[at].kind == "pointer"
        )
        first = next((item for item in arrays if hasattr(item, "shape")), None)
        for at in set(self._length_at) - set(values):
            if first is None:
                raise self._error(f"needs {names[at]}=, since it got no tensor to count.")
            values[at] = math.prod(first.shape)
        for at in set(self._block_at) - set(values):
            values[at] = self._blocks(first) if block_dim is None else block_dim
        for at in set(self._stream_at) - set(values):
            is_handle = isinstance(stream_ptr, int)
            values[at] = (
                _core.CURRENT_STREAM if stream_ptr is None else _core.pointer(stream_ptr) if is_handle else stream_ptr
            )
        return self._function(*(values[at] for at in range(len(names))))

    def _blocks(self, first: object) -> int:
        if self._block_dim is not None:
            return self._block_dim
        if self._simulated:
            return _USUAL_BLOCKS
        device = getattr(first, "device", None)
        cores = core_counts(None if isinstance(device, str) else getattr(device, "index", None)).cube
        if cores != _USUAL_BLOCKS:
            log.warn_once(
                ("block count", str(self._signature)),
                f"{self._signature}\n  is given {cores} blocks, one for each cube core of this device. The loader in "
                f"PTO's examples gives {_USUAL_BLOCKS}, and some kernels rely on that. Give block_dim= to choose.",
            )
        return cores

    def _error(self, text: str) -> ArgumentError:
        return ArgumentError(f"{self._signature}\n  {text}")

    def __repr__(self) -> str:
        return f"<kilnjit.ascend {self._signature}>"
