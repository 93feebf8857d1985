"""Finds a function's declarations with a token scan of the library's sources, without compiling.

The scan may be wrong, so `proposals.py` checks the result against what the compiler reports.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kilnjit._build import make_recipe
from kilnjit._cpp import defaults, include_scan, scan, templates
from kilnjit._cpp.declaration import Declaration, DeclaredParameter
from kilnjit._cpp.templates import TemplateParameter
from kilnjit._model import template_args
from kilnjit._model.options import Options
from kilnjit._model.sources import Sources
from kilnjit._system import settings

_CPP_LITERALS = {"true": True, "false": False, "nullptr": None, "NULL": None}
UNKNOWN_DEFAULT = "?"
_NUMBER_WITH_SUFFIX = r"(-?[\d.]+(?:e[-+]?\d+)?)[fFuUlL]*"  # Matches "1e-6f", and captures "1e-6".


class Prototype(NamedTuple):
    name: str
    result: str
    parameters: tuple[DeclaredParameter, ...]
    defaults: Mapping[int, str]  # The text of each default argument, by its parameter's position.
    template_parameters: tuple[TemplateParameter, ...] = ()
    is_template: bool = False
    is_certain: bool = True  # The declaration is not inside an #if that could disable it.
    # The remaining fields are set only if the prototype comes from the compiler rather than the scan.
    is_one_of_several: bool = False  # The name has other overloads, counting any that Python cannot call.
    # The dtypes that each parameter accepts, or None for a parameter that is not an array.
    array_dtypes: tuple[tuple[str, ...] | None, ...] = ()
    kinds: tuple[str, ...] = ()  # The `Type.kind` of each parameter, such as "pointer".

    @property
    def types(self) -> str:
        return ", ".join(parameter.type for parameter in self.parameters)


class CppText(str):
    """C++ text, which a signature shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def find(sources: Sources, options: Options, name: str) -> list[Prototype]:
    """Return one prototype for each overload or template that the name may mean."""
    base, arguments, overload = template_args.split_name(name)
    texts = _nearest_texts(sources, options)
    found = [(text, item) for text, item in _declarations_of(base, texts) if item.template or not arguments]
    if overload is not None:
        found = [(text, item) for text, item in found if item.is_spelled_as(overload)]
    # Skip explicit specialisations (`template<>`): they are instances of a template, not separate candidates.
    found = [(text, item) for text, item in found if not re.match(r"template<>", item.result)]
    # A definition names the parameters, so it wins over a declaration with the same types.
    by_types = {item.types: (text, item) for text, item in sorted(found, key=lambda pair: pair[1].defined)}
    definitions = [(text, item) for text, item in by_types.values() if item.defined]
    prototypes = []
    for text, item in definitions or by_types.values():
        alike = [(source, other) for source, other in found if other.types == item.types]
        rivals = [(other.defined, _template_parameters(source, other)) for source, other in alike]
        template_parameters = _agreed(_template_parameters(text, item), [parameters for _, parameters in rivals])
        # If two definitions name the template parameters differently, the names are unreliable, so drop them.
        namings = {tuple(parameter.name for parameter in parameters) for is_defined, parameters in rivals if is_defined}
        if len(namings) > 1:
            template_parameters = ()
        written = [defaults.written_in(source, other) for source, other in alike]
        by_position = [set(spellings) - {""} for spellings in zip(*written, strict=False)]
        agreed = {position: min(spellings) for position, spellings in enumerate(by_position) if len(spellings) == 1}
        prototypes.append(
            Prototype(item.name, item.result, item.parameters, agreed, template_parameters, item.template, item.certain)
        )
    return prototypes


def _declarations_of(name: str, texts: Sequence[bytes]) -> list[tuple[bytes, Declaration]]:
    """Return a (source text, declaration) pair for each declaration of the function with this qualified name."""
    word = name.rpartition("::")[2].encode()
    return [(text, item) for text in texts if word in text for item in scan.declarations(text) if item.name == name]


def python_value(text: str) -> object:
    """Return a literal's value, and any other expression as its CppText."""
    if text in _CPP_LITERALS:
        return _CPP_LITERALS[text]
    if number := re.fullmatch(_NUMBER_WITH_SUFFIX, text):
        with contextlib.suppress(SyntaxError):
            return ast.literal_eval(number[1])
    return CppText(text)


def _agreed(
    own: tuple[TemplateParameter, ...], rivals: list[tuple[TemplateParameter, ...]]
) -> tuple[TemplateParameter, ...]:
    """Return the template parameters that all declarations agree on, since the scan cannot evaluate an #if."""
    if any([item.is_type for item in rival] != [item.is_type for item in own] for rival in rivals):
        return ()
    agreed = []
    for position, parameter in enumerate(own):
        written = {rival[position].default for rival in rivals} - {None}
        agreed.append(parameter._replace(default=UNKNOWN_DEFAULT if len(written) > 1 else next(iter(written), None)))
    return tuple(agreed)


def _template_parameters(source: bytes, declaration: Declaration) -> tuple[TemplateParameter, ...]:
    text = scan.template_parameters(source, declaration)
    return () if "#" in text else templates.parameters(text)  # An #if in the list makes the parameters uncertain.


def _nearest_texts(sources: Sources, options: Options) -> list[bytes]:
    environment = settings.read()
    options = options.under(environment)._replace(lineinfo=False, debug=False)
    recipe = make_recipe.from_sources("object", sources.origins, sources.peek(), options, environment, ())
    return [text for source in recipe.sources for text in include_scan.nearest_texts(recipe, source)]
