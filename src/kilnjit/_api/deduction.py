"""Deduces type template arguments, and picks among overloads, from the dtypes of a call's arrays.

A token scan of the source proposes a *variant* (a template instance), but the scan can be wrong. So the proposal is
checked against the signature that the compiler reports, and so is each argument of a call.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeVar, cast

from kilnjit._api import proposals, prototypes
from kilnjit._api.name_errors import how_to_get
from kilnjit._api.program import Program
from kilnjit._api.prototypes import Prototype
from kilnjit._call.plan import LAUNCH_KEYWORDS, make_plan
from kilnjit._cpp import templates
from kilnjit._cpp.declaration import DeclaredParameter
from kilnjit._model import template_args
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.dtypes import DTYPE_SIZES
from kilnjit._model.signature import is_stream
from kilnjit.errors import AmbiguousNameError, ArgumentError

T = TypeVar("T")

ARRAY_KINDS = ("pointer", "tensor", "span")
NUMBER_KINDS = ("integer", "real", "complex")
# A pointer to one of these types also accepts arrays of other dtypes.
_LOOSE_DTYPES = ("uint8", "uint16")
_BYTES = ("uint8", "int8")
# The C++ core describes each argument by a *class*: the dtype for an array, _NUMBER for a number, and otherwise "".
_NUMBER = "number"


def choose(
    make: Callable[[Program, str], T],
    program: Program,
    name: str,
    on_device: bool,
    classes: Sequence[str],
    keywords: Sequence[str],
    device: int,
) -> T:
    """Return a callable for the one overload or variant that fits a call. `classes` describes each argument."""
    positional_count = len(classes) - len(keywords)
    by_keyword = dict(zip(keywords, classes[positional_count:], strict=True))
    if on_device:
        for keyword in (*LAUNCH_KEYWORDS, "stream"):
            by_keyword.pop(keyword, None)
    gpu = device if device >= 0 else None
    candidates = overloads(program, name, on_device, gpu)

    def try_one(prototype: Prototype) -> tuple[str, Prototype, dict[int, str]]:
        by_position = _match(prototype, classes[:positional_count], by_keyword)
        dtypes = {position: value for position, value in by_position.items() if value not in (_NUMBER, "")}
        check_dtypes(program, prototype, dtypes)
        arguments = _template_arguments(program, prototype, deduce(prototype, dtypes))
        return variant_name(prototype, arguments, is_overloaded(prototype, candidates)), prototype, dtypes

    try:
        variant, chosen, array_dtypes = pick(name, candidates, try_one)
    except ArgumentError as error:
        lines = [str(error)]
        if plain := [f"{name}({item.types})" for item in candidates if not item.is_template]:
            lines += [f"{name} is overloaded. Pick one:", *(f"  {how_to_get(item, on_device)}" for item in plain)]
        if any(item.is_template for item in candidates):
            lines.append(
                f"{name} is a template. Give its arguments, as in {how_to_get(name, on_device)}[np.float32, 4]."
            )
        raise ArgumentError("\n".join(lines)) from None
    if chosen.is_template:
        proposals.check_deduction(chosen, program.resolve(variant, on_device, gpu)[1], array_dtypes)
    return make(program, variant)


def overloads(program: Program, name: str, on_device: bool, device: int | None) -> list[Prototype]:
    """Return the candidates for a name. Non-templates come from the compiler, and templates from the source scan."""
    scanned = prototypes.find(program.sources, program.options, name)
    found = [prototype for prototype in scanned if prototype.is_template]
    if found and len(found) == len(scanned):
        return found
    try:
        entries = [program.resolve(name, on_device, device)[1]]
    except AmbiguousNameError as error:
        entries = cast("list[EntryPoint]", error._overloads)
    usable = [entry for entry in entries if entry.signature and not entry.problem]
    return [*(compiled_prototype(program, entry, is_one_of_several=len(entries) > 1) for entry in usable), *found]


def compiled_prototype(program: Program, entry: EntryPoint, is_one_of_several: bool = False) -> Prototype:
    assert entry.signature is not None
    signature = entry.signature
    planned = make_plan(signature, program.dtypes_for(entry)).parameters
    accepted: list[tuple[str, ...] | None] = []
    for item in planned:
        if item.kind not in ARRAY_KINDS:
            accepted.append(None)
        elif is_one_of_several and item.dtype in ("byte", "char"):
            accepted.append(_BYTES)  # A byte pointer accepts any dtype, but choose its overload only for bytes.
        else:
            accepted.append(item.accepted_dtypes)
    pairs = zip(signature.types, signature.names, strict=True)
    return Prototype(
        name=entry.name,
        result=signature.result.text,
        parameters=tuple(DeclaredParameter(type.text, name) for type, name in pairs),
        defaults={default.position: default.text for default in signature.defaults},
        is_one_of_several=is_one_of_several,
        array_dtypes=tuple(accepted),
        kinds=tuple(type.kind for type in signature.types),
    )


def pick(name: str, candidates: Sequence[Prototype], try_one: Callable[[Prototype], T]) -> T:
    """Return `try_one(candidate)` for the one candidate where it succeeds. As in C++, non-templates beat templates."""
    if len(candidates) == 1:
        return try_one(candidates[0])
    fitting = []
    reasons = []
    for prototype in candidates:
        try:
            fitting.append((prototype, try_one(prototype)))
        except ArgumentError as error:
            reasons.append(f"{prototype.name}({prototype.types}): {error}")
    fitting = [(prototype, result) for prototype, result in fitting if not prototype.is_template] or fitting
    if len(fitting) == 1:
        return fitting[0][1]
    if fitting:
        listed = [f"{prototype.name}({prototype.types})" for prototype, _ in fitting]
        raise ArgumentError("\n  ".join([f"the arrays' dtypes fit several overloads of {name}:", *listed]))
    raise ArgumentError("\n  ".join([f"no overload of {name} takes these arguments.", *reasons]))


def is_overloaded(prototype: Prototype, candidates: Sequence[Prototype]) -> bool:
    """Say whether the name needs parameter types to be unambiguous. A template competes only with other templates."""
    rivals = [other for other in candidates if other.is_template or not prototype.is_template]
    return prototype.is_one_of_several or len(rivals) > 1


def check_dtypes(program: Program, prototype: Prototype, dtypes: Mapping[int, str]) -> None:
    """Raise ArgumentError if the prototype clearly cannot take these arrays. `dtypes` maps positions to dtypes."""
    for position, dtype in dtypes.items():
        type = prototype.parameters[position].type
        if _is_number(prototype, position):
            raise ArgumentError(f"{_label(prototype, position)} needs a number, but got an array.")
        if prototype.array_dtypes:
            accepted = prototype.array_dtypes[position]
        else:
            only = element_dtype(program, type, {})
            accepted = (only,) if only else None
        if accepted is not None and dtype not in accepted and "any" not in accepted:
            wanted = f"{accepted[0]} elements" if accepted else type
            message = f"{_label(prototype, position)} needs {wanted}, but got {dtype} elements."
            if accepted[1:] and accepted[-1] == "record":  # The parameter points to a vector type, such as float4.
                message += f" It is a {type}. If the function only copies the bytes, allow {dtype!r} with dtypes=."
            raise ArgumentError(message)


def element_dtype(program: Program, type: str, type_arguments: Mapping[str, str]) -> str | None:
    """Return the dtype that an array parameter requires, or None if the type's text does not determine one."""
    array = templates.array_type(type)
    if not array:
        return None
    dtype = template_args.dtype_of(type_arguments.get(array.element, array.element), program.backend.dtype_names)
    return None if dtype in _LOOSE_DTYPES and array.element not in type_arguments else dtype


def deduce(prototype: Prototype, dtypes: Mapping[int, str], given: Collection[str] = ()) -> dict[str, str]:
    """Deduce template type parameters from the arrays' dtypes, as `T` from `T* x`. Skip the names in `given`."""
    open_names = {item.name for item in prototype.template_parameters if item.is_type and item.name not in given}
    deduced: dict[str, str] = {}
    origins: dict[str, str] = {}
    for position, dtype in dtypes.items():
        array = templates.array_type(prototype.parameters[position].type)
        if not array or array.element not in open_names:
            continue
        name = array.element
        label = prototype.parameters[position].name or _label(prototype, position)
        if dtype not in DTYPE_SIZES:
            raise ArgumentError(f"{name} cannot be deduced from {label}, whose elements are not plain numbers.")
        if deduced.setdefault(name, dtype) != dtype:
            raise ArgumentError(f"{label} has {dtype} elements, but {name} is {deduced[name]}, from {origins[name]}.")
        origins.setdefault(name, label)
    return deduced


def variant_name(prototype: Prototype, arguments: Sequence[str], with_types: bool) -> str:
    """Return a name such as `f`, `f<float, 4>` or `f(float*, int)`. `arguments` are template arguments, as C++ text."""
    if not prototype.is_template:
        return template_args.join_name(prototype.name, "", prototype.types if with_types else None)
    by_name = {item.name or "": text for item, text in zip(prototype.template_parameters, arguments, strict=False)}
    types = templates.substitute(prototype.types, by_name) if with_types else None
    return template_args.join_name(prototype.name, f"<{', '.join(arguments)}>", types)


def _template_arguments(program: Program, prototype: Prototype, deduced: Mapping[str, str]) -> list[str]:
    arguments: list[str] = []
    left_out = None
    for parameter in prototype.template_parameters:
        if parameter.name and parameter.name in deduced and not left_out:
            arguments.append(template_args.spell_dtype(deduced[parameter.name], program.backend.dtype_names))
        elif parameter.name in deduced or parameter.default is None:
            raise ArgumentError(f"no array's dtype decides the template argument {(left_out or parameter).name}.")
        else:
            left_out = left_out or parameter
    return arguments


def _match(prototype: Prototype, positional: Sequence[str], by_keyword: Mapping[str, str]) -> dict[int, str]:
    """Map each parameter's position to the class of its argument. Raise ArgumentError if the arguments cannot fit."""
    names = [parameter.name for parameter in prototype.parameters]
    if len(positional) > len(names):
        raise ArgumentError(f"{prototype.name} takes {len(names)} arguments, but got {len(positional)}.")
    by_position = dict(enumerate(positional))
    for keyword, value in by_keyword.items():
        if keyword not in names:
            raise ArgumentError(f"{prototype.name} has no parameter {keyword!r}.")
        by_position[names.index(keyword)] = value
    for position, parameter in enumerate(prototype.parameters):
        is_optional = position in prototype.defaults or is_stream(parameter.type, None)
        if position not in by_position and not is_optional:
            raise ArgumentError(f"{_label(prototype, position)} is missing.")
    for position, value in by_position.items():
        type, name = prototype.parameters[position].type, names[position]
        if value == _NUMBER and templates.array_type(type) and not is_stream(type, name):
            raise ArgumentError(f"{_label(prototype, position)} needs an array, but got a number.")
    return by_position


def _is_number(prototype: Prototype, position: int) -> bool:
    if prototype.kinds:
        return prototype.kinds[position] in NUMBER_KINDS
    type = prototype.parameters[position].type
    return templates.is_integer_type(type) or templates.is_real_type(type)


def _label(prototype: Prototype, position: int) -> str:
    name = prototype.parameters[position].name
    return f"argument {name!r}" if name else f"argument {position + 1}"
