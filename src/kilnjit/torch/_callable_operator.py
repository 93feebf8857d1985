"""Makes a torch operator of a Function or Kernel, with Python functions for its outputs and its launch."""

from __future__ import annotations

import inspect
import keyword
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._call.outputs import note_write
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._core import CURRENT_STREAM
from kilnjit._cpp import templates
from kilnjit._model.signature import Type
from kilnjit.errors import ArgumentError, suggestion
from kilnjit.torch import _compile_cache, _gradients, _schemas
from kilnjit.torch._reached_state import ReachedState
from kilnjit.torch._schemas import Argument

Values = dict[str, Any]

_SCALARS = ("integer", "real", "complex")
_NO_RESULT = ("none", "status")


def _check_keywords(function: Function | Kernel, outputs: object, computed: object, launch: Collection[str]) -> None:
    allowed = LAUNCH_KEYWORDS if isinstance(function, Kernel) else ()
    if unknown := [name for name in launch if name not in allowed]:
        advice = suggestion(unknown[0], ["outputs", "computed", *allowed])
        raise ArgumentError(f"custom_op takes no {unknown[0]}= for {function!r}.{advice}")
    if missing := [name for name in allowed[:2] if name not in launch]:
        raise ArgumentError(f"custom_op needs {missing[0]}= for a kernel: a number, or a function of its parameters.")
    if not isinstance(computed, Mapping):
        raise ArgumentError(f"computed needs a dict by parameter name, but got {computed!r}.")
    if not (isinstance(outputs, Mapping) and all(map(callable, outputs.values()))):
        example = "{'out': lambda x: torch.empty_like(x)}"
        raise ArgumentError(f"outputs needs a function for each, which makes a new tensor at every call: {example}.")


class CallableOperator:
    """Turns the operator's arguments into the function's arguments, and the function's outputs into its results."""

    def __init__(
        self,
        function: Function | Kernel,
        outputs: Mapping[str, Callable[..., Any]],
        computed: Mapping[str, object],
        launch: Mapping[str, object],
    ) -> None:
        _check_keywords(function, outputs, computed, launch)
        signature = function._program.resolve(function._name, isinstance(function, Kernel))[1].signature
        assert signature is not None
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
        self._torch_core = sys.modules["torch"]._C
        self._tensor_type = sys.modules["torch"].Tensor
        self._dense = sys.modules["torch"].strided
        self._pointers = [name for name in self._inputs if self._types[name].kind == "pointer"]
        self.arguments = _schemas.with_trailing_defaults(list(map(self._argument, self._inputs)))
        self._mutated_positions = list(map(self._inputs.index, self.mutated))
        self._returns_one_output = len(outputs) == 1 and signature.result.kind not in _SCALARS
        self._has_defaults = bool(signature.defaults)
        self._tensors = [argument.name for argument in self.arguments if argument.type.startswith("Tensor")]
        self._tensor_positions = list(map(self._inputs.index, self._tensors))
        self._pairs = [(written, other) for written in self.mutated for other in self._tensors if other != written]
        self._names_taken: dict[str, Sequence[str]] = {}  # The values that each rule is a function of.
        known = list(self._inputs)
        self._rules = {}
        for name, rule in {**streams, **computed, **outputs}.items():
            self._rules[name] = self._by_name(name, rule, known)
            known.append(name)
        self._launch = {name: self._by_name(name, rule, known) for name, rule in launch.items()}
        needed = set(outputs)
        for name in reversed(self._rules):
            if name in needed:
                needed.update(self._names_taken.get(name, ()))
        self._output_rules = {name: rule for name, rule in {**computed, **outputs}.items() if name in needed}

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
        self._names_taken.setdefault(purpose, names)
        leading = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD][: len(names)]
        if len(names) == 1 and names == leading:  # Most rules take one value, and this is the quickest way to pass it.
            name = names[0]
            return lambda values: rule(values[name])
        return lambda values: rule(**{name: values[name] for name in names})

    def schema(self) -> str:
        result = self._signature.result
        if result.kind not in (*_NO_RESULT, *_SCALARS):
            raise self._error(f"returns {result.text}, which an operator cannot.")
        return _schemas.text(self.arguments, len(self._outputs) + (result.kind in _SCALARS))

    def fingerprint(self) -> object:
        """Describe the schema, and the code and the values that make the outputs."""
        from torch.utils._python_dispatch import _disable_current_modes

        # The functions may use real tensors, which a fake mode would refuse to read.
        with _disable_current_modes():
            reached = ReachedState(self._output_rules)
        if reached.unreadable:
            return os.urandom(16).hex()
        sources = list(map(_compile_cache.source_digest, reached.programs))
        return [self.schema(), self._signature.result.dtype, reached.code, reached.state, sources]

    def _argument(self, name: str) -> Argument:
        type = self._types[name]
        schema_type = self._schema_type(name)
        enum = _schemas.possible_enum(schema_type, type.text) if type.kind == "integer" else ""
        argument = Argument(name, schema_type, name in self.mutated, enum=enum)
        position = list(self._types).index(name)
        default = next((item.text for item in self._signature.defaults if item.position == position), None)
        return _schemas.with_default(argument, type.text, default)

    def _schema_type(self, name: str) -> str:
        type = self._types[name]
        if type.kind == "integer":
            return "Scalar" if type.dtype == "uint64" else _schemas.integer_type(type.text)
        if type.kind in _SCALARS:
            return "float" if type.kind == "real" else "Scalar"
        if type.kind not in ("pointer", "tensor"):
            raise self._error(f"an operator cannot take {type.text}. Make {name!r} from its tensors, with computed=.")
        if type.dtype == "char" and type.const and isinstance(self._function, Function):
            return "str?"
        return "Tensor?" if type.kind == "pointer" else "Tensor"

    def _with_defaults(self, given: Sequence[object]) -> list[object]:
        """Return every argument. One whose default only C++ can evaluate is `_core.DEFERRED`."""
        values = [*given, *map(_schemas.default_value, self.arguments[len(given) :])]
        for position, argument in enumerate(self.arguments):
            if values[position] is None and self._types[argument.name].kind in _SCALARS:
                default = _schemas.default_value(argument) if argument.default else None
                values[position] = _core.DEFERRED if default is None else default
        return _schemas.without_markers(values)

    def run(self, *arguments: object) -> Any:
        """Run the operator for torch's own kernels, which have turned autograd off."""
        core = self._torch_core
        if core.is_inference_mode_enabled():
            return self._run(arguments)
        with core._SetExcludeDispatchKeyGuard(core.DispatchKey.AutogradFunctionality, False):
            return self._run(arguments)

    def run_directly(self, *arguments: object) -> Any:
        """Run the operator, and do what torch's own kernels would do around it."""
        for position in self._mutated_positions:
            if position < len(arguments):  # torch leaves out the last arguments if they equal their defaults.
                note_write(arguments[position])
        results = self._run(arguments)
        if self._outputs:
            self._check_outputs_are_new(results if isinstance(results, tuple) else (results,), arguments)
        return results

    def _run(self, arguments: Sequence[Any]) -> Any:
        given = self._with_defaults(arguments) if self._has_defaults else arguments
        values: Values = dict(zip(self._inputs, given, strict=True))
        for name in self._tensors:
            if values[name] is not None and values[name].requires_grad:
                values[name] = values[name].detach()  # register_autograd deals with this gradient.
        if self._pairs:
            self._separate_overlaps(values)
        strided = self._make_contiguous(values)
        self._apply_rules(values)
        with self._torch_core._AutoDispatchBelowAutograd():
            launch = {name: rule(values) for name, rule in self._launch.items()} if self._launch else self._launch
            returned = self._function(*map(values.__getitem__, self._types), **launch)
            for name, original in strided.items():
                if name in self.mutated:
                    original.copy_(values[name])
        return self._results(values, returned)

    def _apply_rules(self, values: Values) -> None:
        """Add the computed values and the outputs, and refuse any that depends on a tensor that needs a gradient.

        Autograd records the rules even under no_grad, since that is how a compiled graph runs while it is trained.
        """
        core = self._torch_core
        turns_on = not (core.is_grad_enabled() or core.is_inference_mode_enabled())
        if turns_on:
            core._set_grad_enabled(True)
        try:
            for name, rule in self._rules.items():
                value = values[name] = rule(values)
                if type(value) is not int and _gradients.is_within(value) and not core.is_inference_mode_enabled():
                    raise self._error(
                        f"{name!r} is made from a tensor that needs a gradient, which autograd cannot follow unless "
                        "it is an argument of the operator. Pass it as one, or detach it."
                    )
        finally:
            if turns_on:
                core._set_grad_enabled(False)

    def _check_outputs_are_new(self, results: Sequence[Any], arguments: Sequence[Any]) -> None:
        storages = []
        for position in self._tensor_positions:
            tensor = arguments[position] if position < len(arguments) else None
            if tensor is not None and tensor.layout is self._dense:
                storages.append(tensor.untyped_storage())
        for position, name in enumerate(self._outputs):
            result = results[position]
            if not isinstance(result, self._tensor_type):
                raise self._error(f"the function for {name} must return a tensor, but returned {result!r}.")
            storage = result.untyped_storage()
            for other in storages:
                if other is storage:
                    raise self._error(f"the function for {name} must return a new tensor, and not a view of another.")
            storages.append(storage)

    def _separate_overlaps(self, values: Values) -> None:
        """Copy each tensor that is read while a part of it is written, as an Op does."""
        for written, other in self._pairs:
            overlap = _core.overlap(values[written], values[other])
            if overlap and other in self.mutated and not (overlap == "whole" and values[other].is_contiguous()):
                raise self._error(f"{written} may share memory with {other}, and both are written. Pass a copy.")
            if overlap == "part":
                values[other] = values[other].clone(memory_format=sys.modules["torch"].contiguous_format)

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
        values = _Lazy(zip(self._inputs, self._with_defaults(arguments), strict=True))
        values.rules = self._rules
        self._make_contiguous(values)
        return self._results(values, 0)

    def _results(self, values: Values, returned: object) -> Any:
        if self._returns_one_output:
            return values[self._outputs[0]]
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
    return type.kind == "stream" or templates.is_stream(type.text, name)


def _is_written(type: Type) -> bool:
    return type.kind in ("pointer", "tensor") and not type.const
