"""Drop-in replacements for `jit_compile`, `compile_cpp` and `load_lib`, the ctypes loader in Ascend's PTO examples."""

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

from kilnjit import _core, _devices
from kilnjit._api.callables import Function, Prepared
from kilnjit._api.program import Program
from kilnjit._cache import side_files
from kilnjit._call.plan import for_function, make_plan
from kilnjit._cpp import symbols
from kilnjit._devices.ascend import runtime, torch_npu
from kilnjit._model import sources
from kilnjit._model.artifact import Artifact, EntryPoint, Report
from kilnjit._model.options import Options
from kilnjit._model.recipe import TEXT_FOLDER, Recipe, Source
from kilnjit._model.signature import Signature, Type
from kilnjit._system.elf import read_elf
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._toolchains.ascend.targets import SIMULATOR
from kilnjit.errors import ArgumentError, LoadError

__all__ = ["Cores", "compile_cpp", "core_counts", "jit_compile", "load_lib"]

_ENTRY = "call_kernel"
# The default block count of PTO's own loader, which some kernels rely on. Also the simulator's number of cube cores.
_USUAL_BLOCKS = 20
_LENGTH_KEYWORD = "N"  # The keyword for a length parameter that has no name.
_ONE_PER_CORE = "cores"
# Matches the name of a block count, such as blockDim, num_blocks or coreNum.
_BLOCK_NAMES = r"(?i)_*(blocks?_?(dim|num|count)|num_?(blocks|cores)|core_?num|blocks)_*"
# Matches the name of an element count, such as N, totalLength or numel.
_LENGTH_NAMES = r"(?i)n|\w*(len|length|size|numel|elements?|elems?)"


@dataclass(frozen=True)
class Cores:
    cube: int
    vector: int


def core_counts(device: int | None = None) -> Cores:
    """Return the numbers of cube cores and vector cores of an NPU. The default is the current device."""
    if device is None:
        npu = torch_npu.module()
        device = npu.current_device() if npu else 0
    return _cores(device)


def jit_compile(
    src_path: StrPath, clean_up: bool = True, *, block_dim: int | str | None = None, **options: Any
) -> Callable[..., Any]:
    """Build a kernel file, and return its `call_kernel` as `f(*tensors, block_dim=None, stream_ptr=None)`.

    The options are those of `kilnjit.load`, plus `verbose`. `clean_up` is ignored: no files are left beside the source.
    `block_dim` sets the default block count for calls. It is 20 if omitted, and "cores" means the device's number of
    cube cores.
    """
    program = _program(src_path, **options)
    binary, entry = program.resolve(_ENTRY, False)
    assert entry.signature is not None
    simulated = binary.recipe.target == SIMULATOR
    return _PtoFunction(Function(program, _ENTRY), entry.signature, simulated, block_dim)


def compile_cpp(kernel_cpp: StrPath, verbose: bool = False, timeout: float = 120, **options: Any) -> str:
    """Build a kernel file, and return the path of a copy of its library, which the caller may delete."""
    binary, _ = _program(kernel_cpp, verbose=verbose, timeout=timeout, **options).resolve(_ENTRY, False)
    name = binary.recipe.sources[0].name
    stem, _ = os.path.splitext(name)
    return side_files.file_with_content(binary.settings, name, f"{stem}.so", binary.artifact.binary)


def load_lib(
    lib_path: StrPath, check_type: bool = True, *, dtypes: Mapping[str, object] | None = None
) -> Callable[..., Any]:
    """Load a library, and return its `call_kernel` as the same kind of callable that `jit_compile` returns.

    A library built by kilnjit contains its signature. For any other library, the signature is assumed to be
    `(uint32_t blockDim, void* stream, uint8_t* x, uint8_t* y, uint8_t* z, int N)`. With `check_type=False`, x, y and z
    are replaced by one pointer for each tensor in the call.
    """
    path = absolute_path("lib_path", lib_path)
    dtype_names = dict(Options().updated({"dtypes": dtypes}).dtypes)
    data = sources.read_file(path)
    entry, simulated = _entry_in(data, path)
    if entry is None or entry.signature is None:
        return _load_foreign(path, check_type, dtype_names)
    _check_names(entry.signature, dtype_names)
    source = Source(f"{TEXT_FOLDER}/{os.path.basename(path)}", "ascend", b"")
    recipe = Recipe("ascend", "shared", (source,), target=SIMULATOR if simulated else ())
    artifact = Artifact(data, ".so", Report(entries=(entry,)), {}, {}, path=path)
    platform = _devices.for_recipe(recipe)
    plan = for_function(platform, platform.load_library(artifact, recipe), entry, dtype_names)
    return _PtoFunction(Prepared(plan, (recipe, artifact, entry)), entry.signature, simulated)


@functools.cache
def _cores(device: int) -> Cores:
    return Cores(*runtime.acl().cores(device))


def _program(path: StrPath, verbose: bool = False, **options: Any) -> Program:
    program = Program.of(sources.from_paths(path, options.pop("lang", "ascend")), options)
    return Program(program.sources, program.options._replace(print_commands=bool(verbose), print_log=bool(verbose)))


def _entry_in(library: bytes, path: str) -> tuple[EntryPoint | None, bool]:
    """Return (entry point, is for the simulator). The entry point is None unless kilnjit built the library."""
    elf = read_elf(library)
    if elf is None:
        raise LoadError(f"{path} is not a whole shared library.")
    try:
        entries = symbols.entries(elf, False)
    except (ValueError, LookupError, TypeError, struct.error) as error:
        raise LoadError(f"{path} is damaged: the description of its functions cannot be read.") from error
    entry = next((item for item in entries if item.name == _ENTRY), None)
    return entry, any(symbol.name == "kilnjit_simulated" for symbol in elf.symbols)


def _check_names(signature: Signature, dtypes: Mapping[str, str]) -> None:
    for name in dtypes:
        if name not in signature.names:
            raise ArgumentError(f"{signature}\n  has no parameter {name!r}, which dtypes= names.")


def _load_foreign(path: str, three_tensors: bool, dtypes: Mapping[str, str]) -> Callable[..., Any]:
    """Load `call_kernel` from a library that kilnjit did not build. The signature is unknown, so assume PTO's."""
    runtime.preload()
    try:
        address = ctypes.cast(getattr(ctypes.CDLL(path), _ENTRY), ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise LoadError(f"{path} cannot be loaded: {error}.") from None

    @functools.cache
    def launcher_for(tensor_count: int) -> _PtoFunction:
        return _foreign_launcher(address, tensor_count, dtypes)

    def launch_with_any_tensors(*given: Any, **named: Any) -> Any:
        tensor_count = sum(hasattr(item, "shape") for item in given)
        return launcher_for(tensor_count)(*given, **named)

    return launcher_for(3) if three_tensors else launch_with_any_tensors


def _foreign_launcher(address: int, tensor_count: int, dtypes: Mapping[str, str]) -> _PtoFunction:
    signature = _assumed_signature(tensor_count)
    _check_names(signature, dtypes)
    tensor_types = [ctypes.c_void_p] * tensor_count
    c_types = [ctypes.c_uint32, ctypes.c_void_p, *tensor_types, ctypes.c_int]
    entry = ctypes.CFUNCTYPE(None, *c_types)(address)

    # `_core` checks and packs the arguments as usual. The library has no generated code to unpack them, so do it here.
    @ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)  # type: ignore[untyped-decorator]
    def thunk(arguments: Any, result: object) -> None:
        entry(*(c_type.from_address(arguments[index]) for index, c_type in enumerate(c_types)))

    thunk_address = ctypes.cast(thunk, ctypes.c_void_p).value or 0
    plan = make_plan(signature, dtypes, _devices.get("ascend"))
    function = Prepared(plan._replace(thunk=thunk_address))
    vars(function)["thunk"] = thunk  # Keep the thunk alive, since the plan stores only its address.
    return _PtoFunction(function, signature, simulated=False)


def _assumed_signature(tensor_count: int) -> Signature:
    """Return `void call_kernel(uint32_t blockDim, void* stream, uint8_t* x, ..., int N)` with this many tensors."""
    tensor_types = [Type("pointer", "uint8_t*", "byte", 1, 1)] * tensor_count
    tensor_names = ["xyz"[index] if index < 3 else None for index in range(tensor_count)]
    types = (
        Type("integer", "uint32_t", "uint32", 4, 4),
        Type("pointer", "void*", "void", 1, 1),
        *tensor_types,
        Type("integer", "int", "int32", 4, 4),
    )
    names = ("blockDim", "stream", *tensor_names, "N")
    return Signature(_ENTRY, Type("none", "void", "void", 0, 1), types, names)


@dataclass(frozen=True)
class _Positions:
    """The positions of the parameters that a _PtoFunction fills in. Each is None if there is no such parameter."""

    block_count: int | None
    stream: int | None
    length: int | None


def _find_positions(signature: Signature) -> _Positions:
    names = [name or "" for name in signature.names]
    integers = [at for at, type in enumerate(signature.types) if type.kind == "integer" and type.dtype != "bool"]
    void_pointers = [at for at, type in enumerate(signature.types) if type.kind == "pointer" and type.dtype == "void"]
    streams = [at for at in void_pointers if signature.types[at].is_stream(names[at])]
    block_count = next((at for at in integers if re.fullmatch(_BLOCK_NAMES, names[at])), None)
    stream = streams[0] if streams else None

    # By convention, a leading (integer, void*) pair is the block count and the stream, unless the names say otherwise.
    if 0 in integers and 1 in void_pointers and all(at == 1 for at in streams):
        stream = 1
        if block_count is None and not re.fullmatch(_LENGTH_NAMES, names[0]):
            block_count = 0

    other_integers = [at for at in integers if at != block_count]
    length = other_integers[0] if len(other_integers) == 1 else None
    return _Positions(block_count, stream, length)


def _stream_argument(stream_ptr: object) -> object:
    if stream_ptr is None:
        return _core.CURRENT_STREAM
    if isinstance(stream_ptr, int):
        return _core.pointer(stream_ptr)
    return stream_ptr


class _PtoFunction:
    """Calls an entry point, filling in the block count and the stream.

    If exactly one other parameter is an integer, it is treated as a length, and defaults to the first tensor's element
    count. When that default is used, no other tensor may be smaller.
    """

    def __init__(
        self, function: Callable[..., Any], signature: Signature, simulated: bool, block_dim: int | str | None = None
    ) -> None:
        self._function = function
        self._signature = signature
        self._simulated = simulated
        self._block_dim = block_dim
        self._positions = _find_positions(signature)
        if block_dim is not None and self._positions.block_count is None:
            raise self._error("has no parameter for block_dim=.")
        filled_in = (self._positions.block_count, self._positions.stream, self._positions.length)
        self._required = [at for at in range(len(signature.types)) if at not in filled_in]

    def __call__(
        self, /, *given: Any, block_dim: int | str | None = None, stream_ptr: object = None, **named: Any
    ) -> Any:
        count = len(self._required)
        if len(given) > count + 2:
            raise self._error(f"takes {count} arguments here, and then block_dim and stream_ptr, but got {len(given)}.")
        if len(given) > count:
            block_dim = given[count]
        if len(given) > count + 1:
            stream_ptr = given[count + 1]
        values = self._by_position(given, named)
        at = self._positions
        if block_dim is not None and at.block_count is None:
            raise self._error("has no parameter for block_dim=.")
        if stream_ptr is not None and at.stream is None:
            raise self._error("has no parameter for stream_ptr=.")

        names = self._signature.names
        tensors = self._tensors(values)
        if at.length is not None and at.length not in values:
            values[at.length] = self._common_length(tensors, at.length)
        if at.block_count is not None and at.block_count not in values:
            values[at.block_count] = self._block_count(block_dim, tensors)
        if at.stream is not None and at.stream not in values:
            values[at.stream] = _stream_argument(stream_ptr)
        return self._function(*(values[index] for index in range(len(names))))

    def _by_position(self, given: tuple[Any, ...], named: Mapping[str, Any]) -> dict[int, Any]:
        """Map each parameter's position to the caller's argument, and check that no required argument is missing."""
        names = list(self._signature.names)
        if self._positions.length is not None and not names[self._positions.length]:
            names[self._positions.length] = _LENGTH_KEYWORD
        values = dict(zip(self._required, given, strict=False))
        for name, value in named.items():
            if name not in names or names.index(name) in values:
                raise self._error(f"has no parameter {name!r}, or got it twice.")
            values[names.index(name)] = value
        for at in self._required:
            if at not in values:
                name_or_number = names[at] or at + 1
                raise self._error(f"argument {name_or_number!r} is missing.")
        return values

    def _tensors(self, values: Mapping[int, Any]) -> dict[int, Any]:
        """Return the pointer arguments that have a `shape`, keyed and sorted by position."""
        pointers = (at for at in sorted(values) if self._signature.types[at].kind == "pointer")
        unwrapped = {at: getattr(values[at], "value", values[at]) for at in pointers}
        return {at: value for at, value in unwrapped.items() if hasattr(value, "shape")}

    def _common_length(self, tensors: Mapping[int, Any], length_at: int) -> int:
        """Return the first tensor's element count, and check that no other tensor is smaller."""
        names = self._signature.names
        keyword = names[length_at] or _LENGTH_KEYWORD
        lengths = {at: math.prod(tensor.shape) for at, tensor in tensors.items()}
        if not lengths:
            raise self._error(f"needs {keyword}=, since no tensor was passed to take the length from.")
        length: int = next(iter(lengths.values()))
        for at, own_length in lengths.items():
            if own_length < length:
                raise self._error(
                    f"argument {names[at] or at + 1!r} has {own_length} elements, but {keyword} would be {length}, as "
                    f"in the first tensor. If the sizes are meant to differ, give {keyword}= yourself."
                )
        return length

    def _block_count(self, block_dim: int | str | None, tensors: Mapping[int, Any]) -> int:
        chosen = self._block_dim if block_dim is None else block_dim
        if not isinstance(chosen, str):
            return _USUAL_BLOCKS if chosen is None else chosen
        if chosen != _ONE_PER_CORE:
            raise self._error(f"needs a number or {_ONE_PER_CORE!r} for block_dim=, but got {chosen!r}.")
        if self._simulated:
            return _USUAL_BLOCKS
        device = getattr(next(iter(tensors.values()), None), "device", None)
        # NumPy's device is the string "cpu", whose `index` is a method.
        index = None if isinstance(device, str) else getattr(device, "index", None)
        return core_counts(index).cube

    def _error(self, text: str) -> ArgumentError:
        return ArgumentError(f"{self._signature}\n  {text}")

    def __repr__(self) -> str:
        return f"<kilnjit.ascend {self._signature}>"
