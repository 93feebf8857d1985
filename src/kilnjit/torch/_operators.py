"""Defines `custom_op`, which makes a Function or Kernel a torch operator, with a schema from its C++ signature."""

from __future__ import annotations

import inspect
import keyword
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from kilnjit._api.callables import Function, Kernel
from kilnjit._call.signature import Signature, Type
from kilnjit._core import CURRENT_STREAM
from kilnjit.errors import ArgumentError, suggestion

if TYPE_CHECKING:
    from torch._library.custom_ops import CustomOpDef

Values = dict[str, Any]

_LAUNCH_KEYWORDS = ("grid", "block", "smem", "cluster", "cooperative", "pdl")
_SCALARS = {"integer": "SymInt", "real": "float", "complex": "Scalar"}
_NO_RESULT = ("none", "status")


def custom_op(
    name: str,
    function: Function | Kernel,
    /,
    *,
    outputs: Mapping[str, Callable[..., Any]] | None = None,
    computed: Mapping[str, object] | None = None,
    **launch: object,
) -> CustomOpDef:
    """Register `function` as the operator `name`, such as "mylib::add". This builds it, to learn its signature.

    The operator takes the C++ parameters, apart from streams and those in `outputs` and `computed`. `outputs` gives
    a function that makes each tensor that the operator returns. `computed` and the launch keywords each give a
    constant or a function. All these functions take any of the parameters, by name.
    """
    import torch

    if not isinstance(function, Function | Kernel):
        raise ArgumentError(f"custom_op needs a kilnjit Function or Kernel, but got {function!r}.")
    if not isinstance(name, str) or name.count("::") != 1:
        raise ArgumentError(f"custom_op needs a name such as 'mylib::add', but got {name!r}.")
    _check_launch(function, launch)
    if not isinstance(computed or {}, Mapping):
        raise ArgumentError(f"computed needs a dict by parameter name, but got {computed!r}.")
    if outputs and not (isinstance(outputs, Mapping) and all(map(callable, outputs.values()))):
        example = "{'out': lambda x: torch.empty_like(x)}"
        raise ArgumentError(f"outputs needs a function for each, which makes a new tensor at every call: {example}.")
    signature = function._program.resolve(function._name, isinstance(function, Kernel))[1].signature
    assert signature is not None
    call = _Call(function, signature, outputs or {}, computed or {}, launch)
    operator = torch.library.custom_op(name, call.run, mutates_args=call.mutated, schema=call.schema())
    operator.register_fake(call.describe)
    if call.mutated:
        _keep_from_autograd(operator, name, call.mutated)
    return operator


def _check_launch(function: Function | Kernel, launch: Collection[str]) -> None:
    allowed = _LAUNCH_KEYWORDS if isinstance(function, Kernel) else ()
    if unknown := [name for name in launch if name not in allowed]:
        advice = suggestion(unknown[0], ["outputs", "computed", *allowed])
        raise ArgumentError(f"custom_op takes no {unknown[0]}= for {function!r}.{advice}")
    if missing := [name for name in allowed[:2] if name not in launch]:
        raise ArgumentError(f"custom_op needs {missing[0]}= for a kernel: a number, or a function of its parameters.")


class _Call:
    """Turns the operator's arguments into the function's arguments, and the function's outputs into its results."""

    def __init__(
        self,
        function: Function | Kernel,
        signature: Signature,
        outputs: Mapping[str, Callable[..., Any]],
        computed: Mapping[str, object],
        launch: Mapping[str, object],
    ) -> None:
        self._function: Callable[..., Any] = function
        self._signature = signature
        self._outputs = list(outputs)
        names = [name or f"arg{index}" for index, name in enumerate(signature.names)]
        names = [f"{name}_" if keyword.iskeyword(name) else name for name in names]
        self._types = dict(zip(names, signature.types, strict=True))
        for name in (*computed, *outputs):
            if name not in self._types:
                raise self._error(f"has no parameter {name!r}.")
            if name in outputs and (name in computed or not _is_written(self._types[name])):
                raise self._error(
                    f"{name!r} cannot be an output: it must be a non-const pointer, and not computed too."
                )
        streams = {name: CURRENT_STREAM for name, type in self._types.items() if _is_stream(name, type)}
        self._inputs = [name for name in self._types if name not in {**streams, **computed, **outputs}]
        self.mutated = [name for name in self._inputs if _is_written(self._types[name])]
        if not (self.mutated or outputs or signature.result.kind not in _NO_RESULT):
            raise self._error("writes through no pointer and returns nothing, so torch.compile would drop its call.")
        self._dense = sys.modules["torch"].strided
        self._pointers = [name for name in self._inputs if self._types[name].kind == "pointer"]
        known = list(self._inputs)
        self._rules = {}
        for name, rule in {**streams, **computed, **outputs}.items():
            self._rules[name] = self._by_name(name, rule, known)
            known.append(name)
        self._launch = {name: self._by_name(name, rule, known) for name, rule in launch.items()}

    def _error(self, text: str) -> ArgumentError:
        return ArgumentError(f"{self._signature}\n  {text}")

    def _by_name(self, purpose: str, rule: Any, known: Sequence[str]) -> Callable[[Values], Any]:
        """Wrap a user's constant or function, so that it can be called with the dict of all values known so far."""
        if not callable(rule):
            return lambda values: rule
        try:
            parameters = inspect.signature(rule).parameters.values()
        except ValueError:
            raise self._error(f"{purpose} needs a function whose parameters have names, such as a lambda.") from None
        names = [item.name for item in parameters if item.name in known or item.default is item.empty]
        if unknown := [name for name in names if name not in known]:
            raise self._error(f"the function for {purpose} takes {unknown[0]!r}. It can take {', '.join(known)}.")
        return lambda values: rule(**{name: values[name] for name in names})

    def schema(self) -> str:
        result = self._signature.result
        if result.kind not in (*_NO_RESULT, *_SCALARS):
            raise self._error(f"returns {result.text}, which an operator cannot.")
        results = ["Tensor" for _ in self._outputs]
        if result.kind in _SCALARS:
            results.append("Tensor")
        parameters = ", ".join(f"{self._schema_type(name)} {name}" for name in self._inputs)
        return f"({parameters}) -> {results[0] if len(results) == 1 else '(' + ', '.join(results) + ')'}"

    def _schema_type(self, name: str) -> str:
        type = self._types[name]
        if type.kind in _SCALARS:
            return "bool" if type.dtype == "bool" else _SCALARS[type.kind]
        if type.kind not in ("pointer", "tensor"):
            raise self._error(f"an operator cannot take {type.text}. Make {name!r} from its tensors, with computed=.")
        if type.dtype == "char" and type.const and isinstance(self._function, Function):
            return "str"
        alias = f"(a{self.mutated.index(name)}!)" if name in self.mutated else ""
        optional = "?" if type.kind == "pointer" else ""
        return f"Tensor{alias}{optional}"

    def run(self, *arguments: object) -> Any:
        values = dict(zip(self._inputs, arguments, strict=True))
        strided = self._make_contiguous(values)
        for name, rule in self._rules.items():
            values[name] = rule(values)
        launch = {name: rule(values) for name, rule in self._launch.items()}
        returned = self._function(*(values[name] for name in self._types), **launch)
        for name, original in strided.items():
            if name in self.mutated:
                original.copy_(values[name])
        return self._results(values, returned)

    def _make_contiguous(self, values: Values) -> Values:
        """Replace each strided tensor that goes to a plain pointer by a contiguous copy. Return the originals."""
        strided = {}
        for name in self._pointers:
            tensor = values[name]
            # A sparse tensor is left for the call to refuse.
            if getattr(tensor, "layout", None) is self._dense and not tensor.is_contiguous():
                strided[name] = tensor
                values[name] = tensor.contiguous()
        return strided

    def describe(self, *arguments: object) -> Any:
        """Return the operator's results for fake tensors, which have shapes but no data.

        Only the rules that the results depend on are run, because another rule might read a tensor's data.
        """
        values = _Lazy(zip(self._inputs, arguments, strict=True))
        values.rules = self._rules
        self._make_contiguous(values)
        return self._results(values, 0)

    def _results(self, values: Values, returned: object) -> Any:
        results = [values[name] for name in self._outputs]
        if self._signature.result.kind in _SCALARS:
            import torch

            results.append(torch.full((), returned, dtype=getattr(torch, self._signature.result.dtype), device="cpu"))  # type: ignore[call-overload]
        return results[0] if len(results) == 1 else tuple(results) or None


class _Lazy(Values):
    """A dict of values that computes a missing one from its rule."""

    rules: Mapping[str, Callable[[Values], Any]]

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.rules[name](self))


def _is_stream(name: str, type: Type) -> bool:
    return type.kind == "stream" or (type.text == "void*" and "stream" in name.lower())


def _is_written(type: Type) -> bool:
    return type.kind in ("pointer", "tensor") and not type.const


def _keep_from_autograd(operator: CustomOpDef, name: str, mutated: Sequence[str]) -> None:
    """Make an in-place operator refuse tensors that need a gradient.

    Such an operator has no derivative. torch would leave it out of the backward pass, and so give wrong gradients.
    """
    import torch
    from torch.autograd.forward_ad import unpack_dual

    def guard(proceed: Any) -> Callable[..., Any]:
        def check(keys: object, *arguments: object) -> Any:
            recording = torch.is_grad_enabled()
            for tensor in (item for item in arguments if isinstance(item, torch.Tensor)):
                if (recording and tensor.requires_grad) or unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
                    raise ArgumentError(
                        f"{name} writes to {', '.join(mutated)}, which autograd cannot follow, but got a tensor that "
                        "requires a gradient. Call it under torch.no_grad() or in an autograd.Function, or define it "
                        "with outputs= and register_autograd."
                    )
            return proceed(keys, *arguments)

        return check

    def below_autograd(keys: Any, *arguments: object) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator._opoverload.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    for key in ("AutogradCPU", "AutogradCUDA", "AutogradPrivateUse1"):
        # torch.library.get_kernel is new in torch 2.9. When no gradient is needed, `below_autograd` does the same.
        proceed = (
            torch.library.get_kernel(name, key).call_boxed if hasattr(torch.library, "get_kernel") else below_autograd
        )
        operator._lib.impl(name, guard(proceed), key, with_keyset=True)  # type: ignore[no-untyped-call]
