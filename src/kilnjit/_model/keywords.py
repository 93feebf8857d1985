"""Declares the types of the build options (keywords of `load`, `inline` and `build`) for editors and type checkers.

Nothing imports this module at run time. options.py checks the values that users give.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import TypedDict

_Path = str | os.PathLike[str]
_Words = _Path | Iterable[_Path] | None


class OptionKeywords(TypedDict, total=False):
    include_dirs: _Words
    defines: Mapping[str, object] | None
    flags: _Words
    host_flags: _Words
    link_flags: _Words
    libraries: _Words
    std: int | str | None
    arch: float | str | Sequence[float | str] | None
    compiler: _Path | None
    cutlass: bool | _Path | None
    nccl: bool | _Path | None
    keep: bool | _Path | None
    fast_math: bool | None
    lineinfo: bool | None
    debug: bool | None
    lto: bool | None
    forbid_spills: bool | None
    forbid_local_memory: bool | None
    timeout: float | None
    env_prefix: str | None
    dtypes: Mapping[str, object] | None
