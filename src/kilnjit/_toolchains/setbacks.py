"""Exceptions with which a toolchain asks for another build attempt. `_build/retries` decides whether to retry."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Iterator, Mapping
from typing import Any

from kilnjit.errors import CompileError, InterruptedBuildError


class FullBuildNeeded(Exception):
    """It is not safe to *prune* (remove unused declarations from) this source's headers. The message says why."""


class BodiesNeeded(FullBuildNeeded):
    """The pruner may have dropped the body of a function that is called. Pruning may work if it keeps all bodies."""


class Reason(enum.Enum):
    FAR_FLAGS_NEEDED = "it has a static variable that needs 64-bit addresses, and the source scan did not find it"
    FAR_FLAGS_REFUSED = "it cannot be built with 64-bit addresses"
    STATICS_ARE_SHARED = "a library defines some of its inline variables too"  # Details: their bindings, by symbol.
    LIBRARIES_IN_WHEELS = "the linker cannot find a library that a wheel has"  # Details: the libraries' names.
    NAMES_WERE_PRUNED = "an error names a declaration that was pruned"
    KERNELS_NOT_PRUNABLE = "its kernels cannot be pruned"  # Details: why.
    KERNELS_NOT_DEFERRABLE = "its kernels cannot be left for their first use"  # Details: why.
    MODULE_NEEDS_HEADERS = "its generated module does not compile without torch's headers"
    MODULE_NEEDS_TEMPLATES = "its generated module cannot be built without pybind11's templates"
    INTEGER_TYPES_DIFFER = "it may rely on the compiler's own int64_t"
    WORKER_CRASHED = "the compiler's worker process crashed"
    WORKER_RETIRED = "the worker's idle time ran out just as the request was sent"
    PCH_IS_STALE = "a header has changed since the worker precompiled it"
    PCH_NOT_MADE = "its headers could not be precompiled"
    TRIMMED_PTX_REFUSED = "ptxas rejected its PTX after the unused variables were removed"


class Setback(Exception):
    """An attempt failed, but another one may work. `error` is the error to raise if no other attempt is made."""

    def __init__(self, reason: Reason, error: CompileError | None = None, details: Any = None) -> None:
        super().__init__(reason.value)
        self.reason = reason
        self.error = error
        self.details = details


class Adjustments:
    """The settings of one attempt. The first attempt uses these defaults, and `_build/retries/stages.py` edits them."""

    far_flags: bool | None = None  # Whether to use 64-bit addresses. None until known. See host/shareable.py.
    shared_statics: Mapping[str, int] = {}  # See host/inline_statics.py.
    wheel_libraries: tuple[str, ...] = ()  # The libraries to link from NVIDIA's pip wheels.
    prunes_kernels = True
    why_all_kernels = ""  # If set, why the kernels are compiled now, although they were to be compiled on demand.
    skips_headers = True  # This and `rewrites_module` are explained in pruning/generated_module.py.
    rewrites_module = True
    uses_own_integers = False  # Keep NVRTC's int64_t (long long), instead of giving NVRTC the integer types of nvcc.
    needs_new_worker = False
    uses_pch = True
    trims_ptx = True  # Remove unused variables from the PTX. See cuda/nvrtc/unused_variables.py.


@contextlib.contextmanager
def ignoring_errors() -> Iterator[None]:
    """Suppress a compiler's error, unless the compiler was killed or timed out."""
    try:
        yield
    except InterruptedBuildError:
        raise
    except CompileError:
        pass


@contextlib.contextmanager
def giving_up_on_errors(problem: str, kind: type[FullBuildNeeded] = FullBuildNeeded) -> Iterator[None]:
    """Re-raise a CompileError as `kind`. Use this where an error would be caused by pruning, not by the user's code."""
    try:
        yield
    except InterruptedBuildError:
        raise
    except CompileError as error:
        first_line = str(error).partition("\n")[0]
        raise kind(f"{problem} ({first_line})") from None
