"""Defines `op` and `Op`. `Op` extends the basic operator with tuning, JAX support and memory checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._op import spec
from kilnjit._op.family import BaseFamily, Callee
from kilnjit._op.op import BaseOp
from kilnjit._op.spec import Spec
from kilnjit._system import log
from kilnjit._tune.trials import NEEDS_REAL_DATA, Tuning, Tunings
from kilnjit.errors import ArgumentError, Error

if TYPE_CHECKING:
    from kilnjit._sandbox.check.plain_reference import GivenCall
    from kilnjit._tune.tuned_family import ChosenVariant, TunedFamily
    from kilnjit._tune.tuned_op import OpCandidates

Number = int | str
Extent = Number | Sequence[Number]


class Op(BaseOp):
    """An operator. Call it with the input arrays, followed by the remaining C++ arguments. It returns the outputs."""

    def __init__(self, callee: Callee, declared: Spec, tuned: OpCandidates | None = None) -> None:
        self._tuned = tuned
        if tuned:  # Only a candidate has values for the names in `tune=`, so initialise from the first candidate.
            super().__init__(tuned.first._callee, tuned.first._spec, tuned.first._scanned)
        else:
            super().__init__(callee, declared)

    def variants(self, **choices: Iterable[object]) -> list[Function | Kernel]:
        """Return the callables for every combination of these template arguments or dimensions, for `precompile`."""
        return self._tuned.variants(choices) if self._tuned else super().variants(**choices)

    @property
    def tunings(self) -> list[Tuning]:
        """Return the tuning results for each value of `key=` that this process has seen. The list prints as tables."""
        return Tunings(self._tuned.tunings(self._families.values()) if self._tuned else ())

    def _make_family(self, dtypes: tuple[str, ...], device: int, green_sms: int) -> BaseFamily:
        if self._tuned:
            return self._tuned.make_family(dtypes, device, green_sms)
        return super()._make_family(dtypes, device, green_sms)

    def _steps_to_check(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> Mapping[str, _core.Step | None]:
        from kilnjit._jax.staging import bind_to_check

        if self._tuned:
            return self._tuned.bind_each(lambda candidate: bind_to_check(candidate, args, keywords))
        return {"": bind_to_check(self, args, keywords)}

    def _given_call(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> GivenCall:
        from kilnjit._sandbox.check.plain_reference import GivenCall

        inputs = [array.name for array in self._spec.inputs]
        outputs = [array.name for array in self._spec.outputs]
        arrays = {name: keywords.get(spec.python_name(name)) for name in inputs} | dict(zip(inputs, args, strict=False))
        for_outputs = set(map(spec.python_name, outputs))
        passed = {name: value for name, value in keywords.items() if name not in for_outputs}
        return GivenCall(args, passed, arrays, outputs)

    # The methods below are called from C++, by `_core`.

    def _choose(self, family: TunedFamily, *call: Any) -> ChosenVariant:
        return family.choose_variant(*call)

    def _refuse_lasting_use(self) -> NoReturn:
        raise self._callee.error(NEEDS_REAL_DATA)

    def _is_traced(self, value: object) -> bool:
        from kilnjit._jax.call import is_traced

        return is_traced(value)

    def _call_through_jax(self, /, *args: Any, **keywords: Any) -> Any:
        from kilnjit._jax import ffi, staging
        from kilnjit._jax.call import match_call

        with self._callee.labelling_errors():
            call = match_call(self, args, keywords)
            if self._tuned:
                from kilnjit._jax.tuning import with_chosen_family

                call = with_chosen_family(call)
            staging.check_if_asked(self, call)
            return ffi.run(call)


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
    """Wrap a function or kernel as an operator, which checks shapes, deduces types and allocates the outputs.

    `shapes` is like "x[..., cols], w[cols] -> y[..., cols]", where x, w and y are C++ parameter names. Nothing is
    compiled until the first call. docs/operators.md and docs/tuning.md describe the other arguments.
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
                from kilnjit._tune.tuned_op import OpCandidates

                return Op(
                    callee, declared, OpCandidates(callee, declared, tune, reference, as_given, rtol, atol, timeout)
                )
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
            f"takes no {next(iter(launch))}= as a host function. For a kernel, pass lib.kernel(name) to op."
        )
    if isinstance(entry, Kernel) and (missing := [name for name in ("grid", "block") if name not in launch]):
        raise ArgumentError(
            f'is a kernel, so it needs {missing[0]}=, as a number or an expression like "cdiv(n, 256)".'
        )
