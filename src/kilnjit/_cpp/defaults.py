"""Finds the text of default arguments, and decides whether that text can be repeated at the end of the source.

C++ has no way to refer to a default argument, so `confirmation.py` copies the default's text into the *glue*, the code
that kilnjit appends to the source. If a later macro or declaration could change the meaning of the text, the default is
not used, and the caller must pass the argument.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kilnjit._cpp import scan, templates
from kilnjit._cpp.declaration import Declaration
from kilnjit._cpp.tokens import code_of, identifiers, without_directives

if TYPE_CHECKING:  # Saves import time: a `kilnjit.op` whose build is cached needs only `written_in`.
    from kilnjit._cpp.macros import Macros

_DEPENDS_ON_ITS_PLACE = frozenset(
    "__LINE__ __FILE__ __COUNTER__ __builtin_LINE __builtin_FILE __builtin_FUNCTION source_location".split()
)
_KEYWORDS = frozenset(
    "true false nullptr NULL sizeof const static_cast bool char short int long signed unsigned float double".split()
)
# The ways to declare a name, other than as a function.
_OTHER_DECLARATIONS = (
    r"(?<=[\w>*&}])[\s*&]+%(name)s\s*(?:[={;\[(,]|:(?!:))",  # A variable, a type, an alias or a namespace.
    r",[\s*&]*%(name)s\s*(?:=(?!=)|[;\[])",  # A later declarator, like the b in `int a, b;`.
    r"\benum\b(?!\s+class|\s+struct)[^{;]*\{[^}]*\b%(name)s\b",
)
_USING = r"\busing\s+[\w:]*::%s\s*;"
# Matches `.n`, `->n` and `::n`, none of which can be a parameter.
_MEMBER = re.compile(r"(?:(?<!\.)\.|(?<!-)->|::)\s*\w+")


class Place(NamedTuple):
    text: bytes  # The content of the file that has the declaration.
    declaration: Declaration


def written_in(source: bytes, declaration: Declaration) -> tuple[str, ...]:
    """Return the text of each parameter's default, or "" if it has none."""
    nothing = ("",) * len(declaration.parameters)
    if declaration.has_directive or not any(parameter.has_default for parameter in declaration.parameters):
        return nothing
    tokens = scan.HeadTokens(source, declaration)
    return tuple(map(tokens.text, tokens.head.default_tokens())) if tokens.head else nothing


def may_name_parameter(default: str, position: int, declaration: Declaration, macros: Macros) -> bool:
    """Say whether a default may refer to a parameter, as in `sizeof(a)`. The glue has no parameters in scope."""
    code = code_of(default.encode(errors="surrogateescape"))
    words = identifiers(code)
    in_macros = macros.expansion_words(macros.used_by(words))
    unqualified = identifiers(_MEMBER.sub(" ", code)) | in_macros
    in_scope = [parameter.name for parameter in declaration.parameters[: position + 1] if parameter.name]
    return any(name in unqualified or macros.may_paste(name, words) for name in in_scope)


def may_change_meaning(default: str, place: Place, texts: Sequence[bytes], macros: Macros) -> bool:
    """Say whether a default could mean something else in the glue. `texts` are the files to search."""
    code = code_of(default.encode(errors="surrogateescape"))
    own_names = {parameter.name for parameter in templates.parameters(scan.template_parameters(*place))}
    written = {word for word in identifiers(code) - _KEYWORDS if word not in own_names}
    if not written:
        return False
    words = macros.expansion_words(written) - _KEYWORDS
    if words & _DEPENDS_ON_ITS_PLACE or macros.may_change(written, place.text, place.declaration.span[0]):
        return True
    texts = list(dict.fromkeys([place.text, *texts]))
    for name in words:
        with_name = [text for text in texts if name.encode() in text]
        # If the name is both declared and a macro in another file, the default could mean either, as order is unknown.
        is_other_files_macro = any(directive.text != place.text for directive in macros.directives(name))
        if is_other_files_macro and any(_declarations_of(name, text, with_others=True) for text in with_name):
            return True
        # A later variable or type can hide the name only if the name is unqualified and used inside a namespace.
        can_be_hidden = bool(place.declaration.scope) and not re.search(rf"::\s*{name}\b", code)
        if _may_be_declared_later(name, place, with_name, can_be_hidden):
            return True
        if _later_macro_may_declare(name, place, macros):
            return True
    return False


def _may_be_declared_later(name: str, place: Place, texts: Sequence[bytes], can_be_hidden: bool) -> bool:
    end = place.declaration.span[0]
    found = [(text, *each) for text in texts for each in _declarations_of(name, text, can_be_hidden)]
    earlier = {what for text, offset, what in found if text == place.text and offset < end}
    later = {what for text, offset, what in found if text == place.text and offset > end} - earlier
    elsewhere = {what for text, _, what in found if text != place.text} - earlier
    # A later using-directive may bring in a better overload.
    is_function = any(isinstance(what, str) for what in earlier | elsewhere)
    has_later_using = is_function and "using namespace" in _outside_functions(place.text)[end:]
    return bool(later or (elsewhere and len(earlier | elsewhere) > 1) or has_later_using)


def _later_macro_may_declare(name: str, place: Place, macros: Macros) -> bool:
    words = _words_outside_functions(place.text, place.declaration.span[1])
    if not macros.used_by(words) or macros.directives(name):
        return False
    return name in macros.expansion_words(words) or macros.may_paste(name, words)


def _words_outside_functions(text: bytes, start: int) -> set[str]:
    """Return the words after `start`, leaving out the parameters and bodies of functions."""
    heads = [f"{item.result} {item.name}" for item in scan.declarations(text) if item.span[0] >= start]
    return identifiers(" ".join([_outside_functions(text)[start:], *heads]))


@functools.lru_cache(maxsize=4)
def _outside_functions(text: bytes) -> str:
    """Return the code with its functions and directives blanked out."""
    return without_directives(scan.without_function_bodies(text))


def _declarations_of(name: str, text: bytes, with_others: bool) -> list[tuple[int, object]]:
    """Return (offset, key) for each function called `name`. With `with_others`, include variables and types too.

    Redeclarations of one entity have equal keys. Only a function's key is a string.
    """
    functions = [item for item in scan.declarations(text) if item.name.rpartition("::")[2] == name]
    found: list[tuple[int, object]] = [(item.span[0], f"{item.name}({item.types})") for item in functions]
    patterns = [_USING % name]
    if with_others:
        patterns += [pattern % {"name": name} for pattern in _OTHER_DECLARATIONS]
    code = _outside_functions(text)
    for match in re.finditer("|".join(patterns), code):
        is_reopened_namespace = code.endswith("namespace", 0, match.start()) and match[0].endswith("{")
        found.append((match.start(), (name,) if is_reopened_namespace else (id(text), match.start())))
    return found
