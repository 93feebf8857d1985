"""Has the compiler confirm which scanned declarations really belong to a bound function (one exposed to Python).

A function's type lacks parameter names, array bounds and defaults, so these come from a fallible scan of the text.
`bindings` generates a compile-time test for each declaration that the scan suggests, and `read` returns those that
pass. The tests are compiled with the function. If a test fails to compile, the build is retried without that test.
"""

from __future__ import annotations

import itertools
import json
import struct
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from kilnjit._cpp import glue, glue_c, templates
from kilnjit._cpp.glue import Binding, GlueSymbols
from kilnjit._cpp.glue_text import in_namespace, literal, optional_part, under_conditions
from kilnjit._cpp.tokens import identifiers, masked
from kilnjit._model.artifact import Declared
from kilnjit._model.recipe import Source

if TYPE_CHECKING:  # Not imported at run time: a `kj.op` that loads from the cache does not need this module.
    from kilnjit._cpp.suggestions import Suggestion


class Confirmed(NamedTuple):
    tag: str  # Identifies this declaration in the symbol names of the glue (the generated C++).
    names: tuple[str | None, ...]
    types: tuple[str, ...]  # As written in the source.
    template_parameters: str
    defaults: tuple[str, ...]
    is_definition: bool
    array_sizes: tuple[int, ...]  # Each parameter's size in bytes if it is declared as an array, otherwise 0.


def bindings(
    source: Source, requests: Sequence[Binding], suggestions: Sequence[Sequence[Suggestion]], failed: Collection[str]
) -> str:
    """Return C++ that tests the declarations suggested for each function. Omit the parts whose tags are in `failed`."""
    lines = []
    prefix = glue.symbol_prefix(source)
    for number, request in enumerate(requests):
        function_tag = f"{prefix}_{number}"
        own_lines = _tests(function_tag, request, suggestions[number], source.lang, failed)
        if source.lang == "c" and not request.problem:
            own_lines += glue_c.measurements(function_tag, request.hint, failed)
        if own_lines:
            lines += under_conditions(request.conditions, own_lines)
    if any(line.startswith("KILNJIT_DEFAULT") for line in lines):
        lines = [optional_part(""), "#include <kilnjit/detail/bind_defaults.h>", *lines]
    return "".join(f"{line}\n" for line in lines)


def _tests(
    function_tag: str, request: Binding, suggestions: Sequence[Suggestion], lang: str, failed: Collection[str]
) -> list[str]:
    tagged = {f"{function_tag}_{number}": item for number, item in enumerate(suggestions) if item.parameters}
    # A suggestion whose test failed to compile could be the real declaration. The remaining suggestions might then all
    # be wrong, so keep only the sure ones: those that no #if can skip, and whose namespace is known.
    if any(tag in failed for tag in tagged):
        tagged = {tag: item for tag, item in tagged.items() if item.is_sure and tag not in failed}
    lines = []
    for tag, suggestion in tagged.items():
        if lang == "c":
            test = glue_c.test(tag, function_tag, suggestion.name, suggestion.parameters)
        else:
            test = _test(tag, function_tag, request, suggestion)
        own_lines = [optional_part(tag), *test, f"KILNJIT_TEXT(suggestion_{tag}, {literal(_label(suggestion))})"]
        for position in suggestion.repeatable_defaults:
            if f"{tag}_{position + 1}" not in failed:
                own_lines += _default(tag, function_tag, request, suggestion, position)
        if suggestion.is_preprocessed:
            own_lines = _without_macros(_words_in(suggestion), own_lines)
        lines += under_conditions(suggestion.conditions, own_lines)
    # Skip the tests if any name turns out to be a macro, since the scan has then misread the declaration.
    names = {name for item in tagged.values() if not item.is_preprocessed for name in _names_in(item)}
    names.add(request.word)
    if not lines:
        return []
    return under_conditions([f"#if {' && '.join(f'!defined({name})' for name in sorted(names))}"], lines)


def _names_in(suggestion: Suggestion) -> set[str]:
    names = [parameter.name for parameter in suggestion.parameters]
    names += [parameter.name for parameter in templates.parameters(suggestion.template_parameters)]
    return set(filter(None, names))


def _words_in(suggestion: Suggestion) -> list[str]:
    types = [parameter.type for parameter in suggestion.parameters]
    texts = [suggestion.name, suggestion.template_parameters, *types, *suggestion.written_defaults]
    return sorted(identifiers(masked(" ".join(texts))) - {"defined"})


def _without_macros(names: Sequence[str], lines: Sequence[str]) -> list[str]:
    """Undefine these macros around `lines`, so that already preprocessed text is not expanded again."""
    before = [line for name in names for line in (f'#pragma push_macro("{name}")', f"#undef {name}")]
    return [*before, *lines, *(f'#pragma pop_macro("{name}")' for name in names)]


def _label(suggestion: Suggestion) -> str:
    names = [parameter.name for parameter in suggestion.parameters]
    types = [parameter.type for parameter in suggestion.parameters]
    fields = [names, types, suggestion.template_parameters, suggestion.written_defaults, suggestion.is_definition]
    return json.dumps(fields, separators=(",", ":"))


def _test(tag: str, function_tag: str, request: Binding, suggestion: Suggestion) -> list[str]:
    """Declare a "twin" function from the suggestion's parameter types, and test that they match the bound function."""
    name, bracket, arguments = request.name.partition("<")
    types = [parameter.type or f"KjAny{index}" for index, parameter in enumerate(suggestion.parameters)]
    deduced = [f"class KjAny{index}" for index, parameter in enumerate(suggestion.parameters) if not parameter.type]
    template_parameters = ", ".join(filter(None, [suggestion.template_parameters, *deduced, "class = void"]))
    # An explicit specialisation has no template parameters.
    twin_arguments = arguments.removesuffix(">") if suggestion.template_parameters else ""
    twin = f"kilnjit_twin_{tag}"
    function_type = f"kilnjit_type_{function_tag}"
    is_same_function = "true"
    if suggestion.name != name:  # A `using`, an alias or an inline namespace can give one function two names.
        other = f"::{suggestion.name}{bracket}{arguments}"
        is_same_function = f"KILNJIT_IS_SAME_FUNCTION({function_type}, (&{other}), (&::{request.name}))"
    lines = [
        in_namespace(suggestion.scope, f"template <{template_parameters}> KILNJIT_TWIN({twin}, {', '.join(types)})"),
        f"KILNJIT_TEST({tag}, {function_type}, {is_same_function}, "
        f"::{'::'.join((*suggestion.scope, twin))}<{twin_arguments}>)",
    ]
    # A macro in a type may expand to __grid_constant__, which is an error outside a kernel.
    if any(word.isupper() and len(word) > 1 for type in types for word in identifiers(type)):
        return _without_macros(["__grid_constant__"], ["#define __grid_constant__", *lines, "#undef __grid_constant__"])
    return lines


def _default(tag: str, function_tag: str, request: Binding, suggestion: Suggestion, position: int) -> list[str]:
    index = position + 1  # Index 0 is the function's result.
    function_type = f"kilnjit_type_{function_tag}"
    parameters = ["class KjFunction", "class KjStored", suggestion.template_parameters]
    own_arguments = request.name.partition("<")[2].removesuffix(">")
    arguments = [function_type, f"kilnjit_bind::KjStoredAt<{index}, {function_type}>", own_arguments]
    holder = f"kilnjit_holder_{tag}_{index}"
    definition = (
        f"template <{', '.join(filter(None, parameters))}> struct {holder} {{"
        f" KILNJIT_CHECK_DEFAULT({tag}); KILNJIT_DEFAULT_IS({suggestion.written_defaults[position]}); }};"
    )
    instance = "::".join((*suggestion.scope, f"{holder}<{', '.join(filter(None, arguments))}>"))
    return [
        optional_part(f"{tag}_{index}"),
        in_namespace(suggestion.scope, definition),
        f"KILNJIT_DEFAULT({tag}, {function_tag}, {index}, {instance})",
    ]


def read(symbols: GlueSymbols) -> dict[str, list[Confirmed]]:
    """Map each function's tag to its confirmed declarations."""
    confirmed: dict[str, list[Confirmed]] = {}
    for tag in sorted(symbols.tags("kilnjit_verdict_")):
        fits, *sizes = (number for (number,) in struct.iter_unpack("<Q", symbols.value(f"kilnjit_verdict_{tag}")))
        names, types, template, defaults, is_definition = symbols.parsed(f"kilnjit_suggestion_{tag}")
        found = Confirmed(tag, tuple(names), tuple(types), template, tuple(defaults), is_definition, tuple(sizes))
        found = _with_pack_expanded(found)
        if fits and len(sizes) == len(found.names):  # The counts differ if a macro expands to several parameters.
            confirmed.setdefault(tag.rpartition("_")[0], []).append(found)
    return confirmed


def _with_pack_expanded(declaration: Confirmed) -> Confirmed:
    """Expand a trailing parameter pack into unnamed parameters."""
    count = len(declaration.array_sizes) - len(declaration.names) + 1
    if not declaration.types[-1].endswith("...") or count == 1:
        return declaration
    return declaration._replace(
        names=declaration.names[:-1] + (None,) * count,
        types=declaration.types[:-1] + ("",) * count,
        defaults=declaration.defaults[:-1] + ("",) * count,
    )


def naming(confirmed: Sequence[Confirmed]) -> Confirmed | None:
    """Return the declaration to take parameter names from, or None if there is none or several disagree."""
    preferred = _definitions_if_any(confirmed)
    return preferred[0] if len({item.names for item in preferred}) == 1 else None


def _definitions_if_any(confirmed: Sequence[Confirmed]) -> Sequence[Confirmed]:
    return [item for item in confirmed if item.is_definition] or confirmed


def array_sizes(confirmed: Sequence[Confirmed], count: int) -> list[int]:
    """Return each array parameter's minimum size in bytes. A prototype may have a bound that the definition lacks."""
    definitions = [item.array_sizes for item in confirmed if item.is_definition]
    prototypes = [item.array_sizes for item in confirmed if not item.is_definition]
    return [
        max(min((sizes[position] for sizes in group), default=0) for group in (definitions, prototypes))
        for position in range(count)
    ]


def default_text(confirmed: Sequence[Confirmed], position: int) -> str:
    """Return a parameter's default, or "" if it has none, or if declarations in different #if branches disagree."""
    confirmed = [item for item in confirmed if item.template_parameters] or confirmed  # Skip specialisations.
    texts = {item.defaults[position] for item in confirmed} - {""}
    definitions = {item.defaults[position] for item in confirmed if item.is_definition}
    return texts.pop() if len(texts) == 1 and len(definitions) <= 1 else ""


def declared(confirmed: Sequence[Confirmed], count: int) -> Declared:
    """Return the template parameters and defaults that all confirmed declarations agree on."""
    parameter_lists = [templates.parameters(item.template_parameters) for item in confirmed]
    definitions = [templates.parameters(item.template_parameters) for item in _definitions_if_any(confirmed)]
    # An explicit specialisation has no template parameters of its own.
    namings = {tuple(parameter.name or "" for parameter in each) for each in definitions if each}
    template_defaults = []
    for same_position in itertools.zip_longest(*parameter_lists):
        texts = {parameter.default for parameter in same_position if parameter and parameter.default}
        template_defaults.append(texts.pop() if len(texts) == 1 else "")
    return Declared(
        template_names=namings.pop() if len(namings) == 1 else (),
        template_defaults=tuple(template_defaults),
        defaults=tuple(default_text(confirmed, position) for position in range(count)),
    )
