"""Matches the arguments of a `kilnjit.op` call to its parameters, and builds the error messages for bad arguments."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit import _core
from kilnjit._call import refusals
from kilnjit._call.plan import LAUNCH_KEYWORDS
from kilnjit._op.family import BaseFamily
from kilnjit._op.rules import MAX_RANK
from kilnjit._op.spec import python_name
from kilnjit.errors import suggestion

_ABOUT_ARGUMENT = {
    "twice": "was given twice.",
    "missing": "is missing.",
    "missing_integer": "is missing. It is used in an expression, so only a literal C++ default can replace it.",
    "integer": "is used in an expression, so it needs an integer of at most 64 bits.",
    "traced": "is used in an expression, so JAX must not trace it. Make it static, as with static_argnames=.",
    "gradient": (
        "needs a gradient or has a tangent, which autograd cannot follow through an unregistered operator. Detach it, "
        "or register the operator with kilnjit.torch.custom_op and add a backward with register_autograd."
    ),
}
CONST_ADVICE = "If the function only reads it, write `const` before its name in the shapes."


class Arguments(NamedTuple):
    positional: Sequence[Any]
    keywords: Mapping[str, Any]


def match(family: BaseFamily, args: Sequence[object], keywords: Mapping[str, object]) -> list[Any]:
    """Return the arguments after the input arrays, in parameter order. An omitted argument is `_core.DEFERRED`."""
    names = family.rules.parameter_names
    if len(args) > len(names):
        raise family.callee.error(about_call(family, "too_many", len(family.roles.spec.inputs) + len(args)))
    passed = [*args, *(_core.DEFERRED for _ in names[len(args) :])]
    for name, value in keywords.items():
        if name not in names:
            raise family.callee.error(about_call(family, "keyword", name))
        if passed[names.index(name)] is not _core.DEFERRED:
            raise family.callee.error(about_argument("twice", name))
        passed[names.index(name)] = value
    return passed


def integers(family: BaseFamily, passed: Sequence[Any]) -> list[Any]:
    """Return the values of the integer parameters used in expressions, as in grid=. A SymInt stays symbolic."""
    values = []
    for parameter in family.rules.integers:
        name = family.rules.parameter_names[parameter.position]
        value = passed[parameter.position]
        if value is _core.DEFERRED or value is None:
            value = parameter.default
        if value is None:
            raise family.callee.error(about_argument("missing_integer", name))
        if "Tracer" in type(value).__name__:
            raise family.callee.error(about_argument("traced", name))
        if not hasattr(value, "__index__") or hasattr(value, "__len__"):
            raise family.callee.error(about_argument("integer", name))
        values.append(value if type(value).__name__ == "SymInt" else operator.index(value))
    return values


def about_argument(reason: str, name: str | None) -> str:
    label = f"argument {name!r}" if name else "an argument"
    return f"{label} {_ABOUT_ARGUMENT[reason]}"


def about_array(reason: str, name: str, value: object, detail: Any) -> str:
    match reason:
        case "type":
            problem = f"needs an array, but got {refusals.show(value)}."
        case "rank":
            problem = f"has more than {MAX_RANK} dimensions."
        case "output_dtype":
            problem = f"needs {detail} elements, but got {refusals.show(value)}."
        case "readonly":
            problem = f"may be written to, but got {refusals.show(value)} that is read-only. {CONST_ADVICE}"
        case "broadcast":
            problem = f"may be written to, but got {refusals.show(value)} that repeats its elements. {CONST_ADVICE}"
        case "cleared_overlap":
            problem = f"is cleared before the call, but may share memory with {detail}. Pass another array."
        case "written_overlap":
            problem = f"may share memory with {detail}, and both are written. Pass separate arrays. {CONST_ADVICE}"
        case "unshaped_overlap":
            problem = (
                f"may share memory with {detail}, and one of them may be written to. "
                "Pass a copy, or list both arrays in the operator's shapes."
            )
        case "unreadable" if type(value).__name__ in ("FakeTensor", "FunctionalTensor"):
            problem = "is being traced by torch. Call the operator through kilnjit.torch.custom_op instead."
        case _:
            problem = refusals.about_array(reason, value, detail)
    return f"argument {name!r} {problem}"


def about_call(family: BaseFamily, reason: str, detail: Any) -> str:
    spec = family.roles.spec
    names = [*(python_name(array.name) for array in spec.inputs), *family.rules.parameter_names]
    outputs = [python_name(array.name) for array in spec.outputs]
    if reason == "too_many":
        advice = f" Pass an output by name, as in {outputs[0]}=." if outputs else ""
        listed = ", ".join(name or "an unnamed one" for name in names)
        return f"takes {len(names)} argument{'' if len(names) == 1 else 's'} ({listed}), but got {detail}.{advice}"
    if detail in (*family.roles.parameter_names, *LAUNCH_KEYWORDS, "stream"):
        return f"takes no {detail}=, since its declaration and its arrays decide that."
    return f"has no parameter {detail!r}.{suggestion(detail, [*names, *outputs])}"
