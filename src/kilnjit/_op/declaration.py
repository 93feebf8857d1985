"""Defines `op`, which declares an operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from kilnjit._api.callables import Function, Kernel
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._op import spec
from kilnjit._op.family import Callee
from kilnjit._op.op import Op
from kilnjit._system import log
from kilnjit.errors import ArgumentError, Error

Number = int | str
Extent = Number | Sequence[Number]


def op(
    entry: Function | Kernel,
    shapes: str,
    /,
    *,
    values: Mapping[str, object] | None = None,
    where: str | Sequence[str] | None = None,
    zeroed: str | Sequence[str] | None = None,
    scratch: str | Sequence[str] | None = None,
    result: Literal["return", "ignore"] | int | None = None,
    tensor_maps: Mapping[str, Mapping[str, object]] | None = None,
    tune: Mapping[str, Iterable[object]] | Iterable[Mapping[str, object]] | None = None,
    reference: Mapping[str, object] | Callable[..., Any] | None = None,
    as_given: str | Sequence[str] | None = None,
    key: str | Sequence[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    grid: Extent | None = None,
    block: Extent | None = None,
    smem: Number | None = None,
    cluster: Extent | None = None,
    cooperative: bool | str | None = None,
    pdl: bool | str | None = None,
) -> Op:
    """Make a function or a kernel an operator, which checks shapes, deduces types and makes its outputs.

    `shapes` is like "x[..., cols], w[cols] -> y[..., cols]", with the C++ names. Nothing is compiled until it is
    called. docs/operators.md and docs/tuning.md describe the rest.
    """
    if not isinstance(entry, Function | Kernel):
        raise ArgumentError(f"op needs a kilnjit Function or Kernel, but got {entry!r}.")
    given = zip(LAUNCH_KEYWORDS, (grid, block, smem, cluster, cooperative, pdl), strict=True)
    launch = {keyword: value for keyword, value in given if value is not None}
    try:
        name = entry._name or entry._program.only_template()
        shown = " ".join(shapes.split()) if isinstance(shapes, str) else "..."
        callee = Callee(entry, name, f"{name}({shown})")
        with callee.labelling_errors():
            _check_launch(entry, launch)
            declared = spec.parse(shapes, values, where, zeroed, tensor_maps, launch, key, result, scratch)
            if tune is not None:
                from kilnjit._tune.tuned_op import TunedOp

                return TunedOp(callee, declared, tune, reference, as_given, rtol, atol, timeout)
            if any(value is not None for value in (reference, as_given, key, rtol, atol, timeout)):
                raise ArgumentError(
                    "takes reference=, as_given=, key=, rtol=, atol= and timeout= only together with tune=."
                )
            return Op(callee, declared)
    except Error as error:
        log.hide_frames(error)
        raise


def _check_launch(entry: Function | Kernel, launch: Mapping[str, object]) -> None:
    if isinstance(entry, Function) and launch:
        raise ArgumentError(
            f"takes no {next(iter(launch))}= as a host function. For a kernel, declare lib.kernel(name)."
        )
    if isinstance(entry, Kernel) and (missing := [name for name in ("grid", "block") if name not in launch]):
        raise ArgumentError(
            f'is a kernel, so it needs {missing[0]}=, as a number or an expression like "cdiv(n, 256)".'
        )
