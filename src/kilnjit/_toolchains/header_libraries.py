"""Finds the include folders for the options `cutlass=` and `nccl=`, which apply to both host and device code."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from kilnjit._model.options import Options
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError


class _HeaderLibrary(NamedTuple):
    option: str
    variables: tuple[str, ...]  # Each of these environment variables may name the library's root folder.
    package: str  # The name to pass to `pip install`.
    wheel_root: str  # The root folder of a pip installation, relative to site-packages.
    header: str  # A path, relative to the library's root folder, that must exist there.
    include_dirs: tuple[str, ...]


_CUTLASS = _HeaderLibrary(
    option="cutlass",
    variables=("CUTLASS_PATH", "TORCHINDUCTOR_CUTLASS_DIR"),
    package="nvidia-cutlass",
    wheel_root="cutlass_library/source",
    header="include/cutlass/cutlass.h",
    include_dirs=("include", "tools/library/include", "tools/library/src", "tools/util/include"),
)
_NCCL = _HeaderLibrary(
    option="nccl",
    variables=("NCCL_HOME", "NCCL_ROOT"),
    package="nvidia-nccl-cu13",
    wheel_root="nvidia/nccl",
    header="include/nccl.h",
    include_dirs=("include",),
)


def with_include_dirs(options: Options, settings: Settings) -> Options:
    include_dirs = list(options.include_dirs)
    for library, given in ((_CUTLASS, options.cutlass), (_NCCL, options.nccl)):
        if given:
            root = _find_root(library, given, settings)
            include_dirs += [f"{root}/{folder}" for folder in library.include_dirs]
    return options._replace(include_dirs=tuple(include_dirs))


def _find_root(library: _HeaderLibrary, given: bool | str, settings: Settings) -> str:
    """Return the library's root folder. `given` is the option's value.

    If the user has named a folder that lacks the library, this raises an error and does not search elsewhere.
    """
    if isinstance(given, str):
        named = {f"{library.option}=": given}
    else:
        named = {name: settings.get(name) for name in library.variables if settings.get(name)}
    for origin, root in named.items():
        if not os.path.isfile(f"{root}/{library.header}"):
            raise ToolchainError(f"{origin} names {root}, which has no {library.header}.")
        return os.path.abspath(root)
    in_wheels = [f"{site or '.'}/{library.wheel_root}" for site in sys.path]
    for root in (*in_wheels, "/usr", "/usr/local"):
        if os.path.isfile(f"{root}/{library.header}"):
            return os.path.abspath(root)
    raise ToolchainError(
        f"{library.header} was not found. Run pip install {library.package}, set {library.variables[0]}, "
        f"or give {library.option}=PATH."
    )
