"""Reuses or unloads instances (loaded copies of a binary) whose Library has been garbage collected, if that is safe."""

from __future__ import annotations

import functools
import gc
import re

from kilnjit._cpp.host_image import HostImage
from kilnjit._model.artifact import Access, EntryPoint
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import ADDRESS_SIZE, Type
from kilnjit._variables import constructors
from kilnjit._variables.images import image_of
from kilnjit._variables.instance import Instance, InstancePool
from kilnjit.errors import LoadError

MAX_INSTANCES = 4096  # Each instance takes about five of the 65,530 memory mappings that Linux allows a process.
_COLLECT_EVERY = 256
_PLAIN_LIBRARY = r"(libc|libm|libmvec|libstdc\+\+|libgcc_s|libgomp|libpthread|ld-linux[\w-]*)\.so[.\d]*"
# Functions that may keep a pointer into the calling library and use it later, which makes unloading unsafe.
_KEEPS_AN_ADDRESS = (
    r"pthread_create|thrd_create|_M_start_thread|clone|key_create|thread_atexit|quick_exit|on_exit|signal|sigaction"
    r"|timer_create|aio_|dlsym|set_terminate|set_new_handler|setv?buf|putenv|rdbuf|locale6global|syscall"
)
_SCALAR_KINDS = ("none", "integer", "real", "complex", "text", "status")


def make_room(pool: InstancePool, label: str) -> Instance | None:
    """Unload unused instances where safe. Return an unused instance whose variables have never changed, if any."""
    if pool.instances and len(pool.instances) % _COLLECT_EVERY == 0:
        gc.collect()  # A library is in a reference cycle, so only the garbage collector frees it.
    spares = []
    in_use = []
    for instance in pool.instances:
        if instance.is_unloaded:
            continue
        if instance.owner() is not None:
            in_use.append(instance)
        elif _is_unchanged(instance):
            spares.append(instance)
        elif all(map(_can_unload, instance.siblings)):
            _unload(instance.siblings)
        else:
            pool.stuck_count += 1
    pool.instances = in_use + spares[1:]
    if spares:
        return spares[0]
    if len(in_use) + pool.stuck_count >= MAX_INSTANCES:
        raise LoadError(
            f"{label} has been loaded {MAX_INSTANCES:,} times, each with its own variables, and those copies may still "
            "be in use. Load it once, and reuse the returned Library."
        )
    return None


def _unload(instances: list[Instance]) -> None:
    """Unload a library's instances. Run all destructors first, because a destructor may use another instance."""
    for instance in reversed(instances):
        constructors.destroy_objects(image_of(instance.recipe, instance.artifact), instance.library.base)
    for instance in instances:
        instance.library.unload()
        instance.is_unloaded = True


def _is_unchanged(instance: Instance) -> bool:
    if instance.is_altered:
        return False
    if not instance.is_host_code:
        return True
    image = image_of(instance.recipe, instance.artifact)
    if image.has_effects_at_load_or_exit():
        return False
    stateful = {variable.node for variable in [*image.variables, *image.device_variables]}
    uses = instance.artifact.report.variable_uses
    if uses is None or any(use.access > Access.READS for use in uses):
        stateful |= image.kernels.keys()
    return all(stateful.isdisjoint(image.reached_by(entry)) for entry in instance.used.values())


def _can_unload(instance: Instance) -> bool:
    """Say whether it is certain that nothing outside the library points to the instance's code or data."""
    if not instance.is_host_code or not instance.may_be_unloaded or instance.is_unloaded:
        return False
    image = image_of(instance.recipe, instance.artifact)
    return _is_self_contained(image) and all(map(_gives_no_address, instance.used.values()))


@functools.lru_cache(maxsize=16)
def _is_self_contained(image: HostImage) -> bool:
    imports = [symbol.name for symbol in image.elf.symbols if symbol.section is None]
    needs_only_plain_libraries = all(re.fullmatch(_PLAIN_LIBRARY, name) for name in image.elf.needed())
    return needs_only_plain_libraries and not any(re.search(_KEEPS_AN_ADDRESS, name) for name in imports)


def _gives_no_address(entry: EntryPoint) -> bool:
    """Say whether a function cannot leak an address. `Instance.note_integer` checks 64-bit results as they return."""
    assert entry.signature is not None
    result = entry.signature.result
    is_plain = result.kind in _SCALAR_KINDS or _is_plain_container(result)
    return is_plain and not any(map(_may_receive_address, entry.signature.types))


def _is_plain_container(type: Type) -> bool:
    if type.kind != "encoded":
        return False
    return all(_is_plain_container(item) or not _fits_address(item) for item in type.elements)


def _may_receive_address(type: Type) -> bool:
    if type.kind in _SCALAR_KINDS or _is_plain_container(type):
        return False
    is_array_of_numbers = type.kind in ("pointer", "tensor", "span") and type.dtype in DTYPE_SIZES
    return not is_array_of_numbers or (not type.const and _fits_address(type))


def _fits_address(type: Type) -> bool:
    return type.dtype not in DTYPE_SIZES or ("int" in type.dtype and type.size == ADDRESS_SIZE)
