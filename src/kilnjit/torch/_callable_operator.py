"""Wraps a Function or Kernel as a torch operator. The user's Python functions compute the outputs and launch sizes."""

from __future__ import annotations

import ast
import gc
import inspect
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from kilnjit import _core
from kilnjit._api.callables import Function, Kernel
from kilnjit._api.deduction import ARRAY_KINDS, NUMBER_KINDS
from kilnjit._call.outputs import has_tangent, note_write
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._op.spec import python_name
from kilnjit.errors import ArgumentError, suggestion
from kilnjit.torch import _reached_state, _schemas

Values = dict[str, Any]  # The values of the C++ parameters, by name.


def _check_keywords(function: Function | Kernel, outputs: object, computed: object, launch: Collection[str]) -> None:
    allowed = LAUNCH_KEYWORDS if isinstance(function, Kernel) else ()
    if unknown := [name for name in launch if name not in allowed]:
        advice = suggestion(unknown[0], ["outputs", "computed", *allowed])
        raise ArgumentError(f"custom_op takes no {unknown[0]}= for {function!r}.{advice}")
    if missing := [name for name in ("grid", "block") if name in allowed and name not in launch]:
        raise ArgumentError(f"custom_op needs {missing[0]}= for a kernel: a number, or a function of its parameters.")
    if not isinstance(computed, Mapping):
        raise ArgumentError(f"computed needs a dict keyed by parameter name, but got {computed!r}.")
    if not (isinstance(outputs, Mapping) and all(map(callable, outputs.values()))):
        example = "{'out': lambda x: torch.empty_like(x)}"
        raise ArgumentError(f"outputs needs a dict of functions that make a new tensor at every call: {example}.")


class CallableOperator:
    """Runs a C++ function as a torch operator. A *rule* is a user's function or constant that yields one argument."""

    is_native = False

    def __init__(
        self,
        function: Function | Kernel,
        outputs: Mapping[str, Callable[..., Any]],
        computed: Mapping[str, object],
        launch: Mapping[str, object],
    ) -> None:
        _check_keywords(function, outputs, computed, launch)
        is_kernel = isinstance(function, Kernel)
        self.program = function._program
        signature = self.program.resolve(function._name, is_kernel)[1].signature
        assert signature is not None
        self._function: Callable[..., Any] = function
        self._signature = signature
        names = [python_name(signature.label(position)) for position in range(len(signature.types))]
        self._types = dict(zip(names, signature.types, strict=True))
        self._check_signature(outputs, computed)
        streams = {name: _core.CURRENT_STREAM for name, type in self._types.items() if type.is_stream(name)}
        rules = {**streams, **computed, **outputs}
        self._inputs = [name for name in names if name not in rules]
        self._outputs = list(outputs)
        self._number_dtype = signature.result.dtype if signature.result.kind in NUMBER_KINDS else ""
        self.schema = self._schema(is_kernel)

        torch = sys.modules["torch"]
        self._torch_core, self._tensor_type, self._dense = torch._C, torch.Tensor, torch.strided
        self._defaults = [item.default and ast.literal_eval(item.default) for item in self.schema.arguments]
        self._tensors = [item.name for item in self.schema.arguments if item.type.startswith("Tensor")]
        self._pointers = [name for name in self._tensors if self._types[name].kind != "tensor"]
        mutated = self.schema.mutated
        self._overlap_pairs = [(written, other) for written in mutated for other in self._tensors if other != written]
        self._mutated_positions = list(map(self._inputs.index, mutated))
        self._tensor_positions = list(map(self._inputs.index, self._tensors))
        self._returns_one_output = len(outputs) == 1 and not self._number_dtype

        self._names_taken: dict[str, Sequence[str]] = {}  # The parameters that each rule depends on.
        self._rules: dict[str, Callable[[Values], Any]] = {}
        for name, rule in rules.items():
            self._rules[name] = self._by_name(name, rule)
        self._launch = {name: self._by_name(name, rule) for name, rule in launch.items()}
        needed = set(outputs)  # Grows to include everything that the outputs depend on.
        for name in reversed(rules):
            if name in needed:
                needed.update(self._names_taken.get(name, ()))
        self._output_rules = {name: rule for name, rule in rules.items() if name in needed}

    def _check_signature(self, outputs: Collection[str], computed: Collection[str]) -> None:
        for name in (*computed, *outputs):
            if name not in self._types:
                raise self._error(f"has no parameter {name!r}.")
            is_writable = self._types[name].kind in ARRAY_KINDS and not self._types[name].const
            if name in outputs and (name in computed or not is_writable):
                raise self._error(f"{name!r} cannot be an output: it must be a non-const array, and not in computed=.")
        if self._signature.result.kind not in ("none", "status", *NUMBER_KINDS):
            raise self._error(f"returns {self._signature.result.text}, which a torch operator cannot return.")

    def _schema(self, is_kernel: bool) -> _schemas.Schema:
        names = list(self._types)
        defaults = {names[default.position]: default.text for default in self._signature.defaults}
        # This form of operator always requires a span or a kilnjit::Tensor argument, even if C++ gives it a default.
        defaults = {name: text for name, text in defaults.items() if self._types[name].kind not in ("span", "tensor")}
        try:
            arguments = [
                _schemas.argument(name, self._types[name], defaults.get(name), is_kernel, "computed=")
                for name in self._inputs
            ]
            return _schemas.build(arguments, len(self._outputs) + bool(self._number_dtype))
        except ArgumentError as error:
            raise self._error(str(error)) from None

    def _error(self, text: str) -> ArgumentError:
        return ArgumentError(f"{self._signature}\n  {text}")

    def _by_name(self, purpose: str, rule: Any) -> Callable[[Values], Any]:
        """Wrap a rule as a function of the dict of values. A rule may use the inputs and earlier rules' results."""
        if not callable(rule):
            return lambda values: rule
        try:
            parameters = inspect.signature(rule).parameters.values()
        except ValueError:
            raise self._error(f"{purpose} needs a function whose parameters have names, such as a lambda.") from None
        known = [*self._inputs, *self._rules]
        names = [item.name for item in parameters if item.name in known or item.default is item.empty]
        if unknown := [name for name in names if name not in known]:
            raise self._error(f"the function for {purpose} takes {unknown[0]!r}. It can take {', '.join(known)}.")
        self._names_taken.setdefault(purpose, names)
        leading = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD][: len(names)]
        if len(names) == 1 and names == leading:  # Fast path for the common case of a rule with one parameter.
            name = names[0]
            return lambda values: rule(values[name])
        return lambda values: rule(**{name: values[name] for name in names})

    def output_facts(self) -> object:
        """Return the data that determines the outputs' dtypes and shapes, for torch.compile's cache key."""
        return [self._number_dtype, _reached_state.fingerprint(self._output_rules)]

    def _with_defaults(self, given: Sequence[object]) -> list[object]:
        """Fill in trailing arguments, which torch omits when they equal their defaults."""
        values = [*given, *self._defaults[len(given) :]]
        for position, name in enumerate(self._inputs):
            if values[position] is None and self._types[name].kind in NUMBER_KINDS:  # None means the default.
                values[position] = _core.DEFERRED if self._defaults[position] is None else self._defaults[position]
        return _schemas.defer_cpp_defaults(values)

    def run(self, *arguments: object) -> Any:
        """Run the operator inside torch's wrappers, which disable autograd. Re-enable autograd for `_apply_rules`."""
        core = self._torch_core
        if core.is_inference_mode_enabled():
            return self._run(arguments)
        with core._SetExcludeDispatchKeyGuard(core.DispatchKey.AutogradFunctionality, False):
            return self._run(arguments)

    def run_directly(self, *arguments: object) -> Any:
        """Run the operator without torch's wrappers, and do their work: record in-place writes and check outputs."""
        for position in self._mutated_positions:
            if position < len(arguments):  # torch omits trailing arguments that equal their defaults.
                note_write(arguments[position])
        results = self._run(arguments)
        if self._outputs:
            self._check_outputs_are_new(results if isinstance(results, tuple) else (results,), arguments)
        return results

    def _run(self, arguments: Sequence[Any]) -> Any:
        given = self._with_defaults(arguments) if self._signature.defaults else arguments
        values: Values = dict(zip(self._inputs, given, strict=True))
        for name in self._tensors:
            if values[name] is not None and values[name].requires_grad:
                values[name] = values[name].detach()  # The backward from register_autograd provides this gradient.
        if self._overlap_pairs:
            self._separate_overlaps(values)
        strided = self._make_contiguous(values)
        self._apply_rules(values)
        with self._torch_core._AutoDispatchBelowAutograd():
            launch = {name: rule(values) for name, rule in self._launch.items()} if self._launch else self._launch
            returned = self._function(*map(values.__getitem__, self._types), **launch)
            for name, original in strided.items():
                if name in self.schema.mutated:
                    original.copy_(values[name])
        return self._results(values, returned)

    def _apply_rules(self, values: Values) -> None:
        """Run the rules, and store their results in `values`. Raise if a result needs a gradient, which would be lost.

        To detect such a result, enable gradients even under no_grad, since torch.compile uses no_grad in training too.
        """
        core = self._torch_core
        was_off = not (core.is_grad_enabled() or core.is_inference_mode_enabled())
        if was_off:
            core._set_grad_enabled(True)
        try:
            for name, rule in self._rules.items():
                value = values[name] = rule(values)
                if type(value) is not int and _needs_gradient(value) and not core.is_inference_mode_enabled():
                    raise self._error(
                        f"{name!r} is made from a tensor that needs a gradient, but autograd follows only the "
                        "operator's arguments. Pass that tensor as an argument, or detach the tensor."
                    )
        finally:
            if was_off:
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
        """Clone each read-only tensor that partly overlaps a written tensor. `kilnjit.Op` does the same."""
        for written, other in self._overlap_pairs:
            overlap = _core.overlap(values[written], values[other])
            if overlap and other in self.schema.mutated and not (overlap == "whole" and values[other].is_contiguous()):
                raise self._error(f"{written} may share memory with {other}, and both are written. Pass a copy.")
            if overlap == "part":
                values[other] = values[other].clone(memory_format=sys.modules["torch"].contiguous_format)

    def _make_contiguous(self, values: Values) -> Values:
        """Replace strided tensors by contiguous copies where the parameter is a plain pointer. Return the originals."""
        strided = {}
        for name in self._pointers:
            tensor = values[name]
            # Skip sparse tensors, which kilnjit rejects later, when it calls the function.
            if getattr(tensor, "layout", None) is self._dense and not tensor.is_contiguous():
                strided[name] = tensor
                values[name] = tensor.contiguous()
        return strided

    def run_fake(self, *arguments: object) -> Any:
        """Return the operator's results for fake tensors, which have shapes but no data.

        Run only the rules that the outputs depend on, because the other rules might read a tensor's data.
        """
        values = dict(zip(self._inputs, self._with_defaults(arguments), strict=True))
        self._make_contiguous(values)
        for name in self._output_rules:
            values[name] = self._rules[name](values)
        return self._results(values, 0)

    def _results(self, values: Values, returned: object) -> Any:
        if self._returns_one_output:
            return values[self._outputs[0]]
        tensors = [values[name] for name in self._outputs]
        if self._number_dtype:
            tensors.append(_schemas.number_tensor(returned, self._number_dtype))
        return _schemas.results(tensors)


def _needs_gradient(value: Any) -> bool:
    """Say whether a value is, or holds, a tensor that requires a gradient or has a tangent."""
    torch = sys.modules["torch"]
    if isinstance(value, torch.Tensor):
        return bool(value.requires_grad or (torch.autograd.forward_ad._current_level >= 0 and has_tangent(value)))
    if isinstance(value, dict | tuple | list):
        return any(map(_needs_gradient, value.values() if isinstance(value, dict) else value))
    # For a tensor map, check the array behind it, which gc.get_referents finds.
    return isinstance(value, _core.TensorMap) and _needs_gradient(gc.get_referents(value))
