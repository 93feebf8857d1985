"""Finds a function's default arguments in the scan, and generates the glue with which the compiler evaluates them.

The compiler confirms that the declaration is the bound function's. A default is left unapplied if there is any doubt
about its text, and the caller must then pass that argument.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from kilnjit._bindings import diagnostics, glue, scan
from kilnjit._bindings.declaration import Declaration, split_head
from kilnjit._bindings.glue import Request
from kilnjit._recipe.recipe import Source
from kilnjit.errors import CompileError

# The compiler reports an error in a default's glue in a file of this name. The default's tag follows.
_FILE = f"{glue.FILE_PREFIX}default "
_UNDEFINED_MACRO = re.compile(rb"#[ \t]*undef[ \t]+(\w+)")
_DEPENDS_ON_ITS_PLACE = r"\b(__LINE__|__FILE__|__COUNTER__|__builtin_(LINE|FILE|FUNCTION)|source_location)\b"
# This matches the declaration of a variable, or of an enumerator, whose name is put in place of the %(name)s.
_VARIABLE = r"(?<=[\w>*&])[\s*&]+%(name)s\s*[={;\[]|\benum\s+(?!class|struct)[^{;]*\{[^}]*\b%(name)s\b"


class Written(NamedTuple):
    """A default argument as the source writes it."""

    position: int
    text: str
    template_parameters: str
    declaration: Declaration
    source: bytes


def declarations_of(name: str, texts: Sequence[bytes]) -> list[tuple[bytes, Declaration]]:
    """Return each declaration of the function with this qualified name, together with the text that has it."""
    word = name.rpartition("::")[2].encode()
    return [(text, item) for text in texts if word in text for item in scan.declarations(text) if item.name == name]


def written_in(source: bytes, declaration: Declaration) -> list[Written]:
    if declaration.has_directive or not any(parameter.has_default for parameter in declaration.parameters):
        return []
    tokens = scan.Tokens(source, declaration)
    head = split_head(tokens.words)
    if head is None:
        return []
    template_parameters = tokens.text(head.template_tokens())
    return [
        Written(position, tokens.text(indices), template_parameters, declaration, source)
        for position, indices in enumerate(head.default_tokens())
        if indices
    ]


def of_request(request: Request, texts: Sequence[bytes]) -> list[Written]:
    """Return the defaults of a requested function. `texts` are the files that may declare it."""
    name, bracket, _ = request.name.partition("<")
    found = [(text, item) for text, item in declarations_of(name, texts) if item.template == bool(bracket)]
    if request.overload is not None:
        overload = request.overload.replace(" ", "")
        same_spelling = [(text, item) for text, item in found if item.types.replace(" ", "") == overload]
        found = same_spelling or found
    by_position = collections.defaultdict(list)
    for text, item in found:
        for default in written_in(text, item):
            by_position[default.position].append(default)
    sure = [same[0] for same in by_position.values() if len({default.text for default in same}) == 1]
    if not sure:
        return []
    return [default for default in sure if not _may_change_meaning(default, texts)]


def _may_change_meaning(default: Written, texts: Sequence[bytes]) -> bool:
    """Say whether a default's text could mean something else after the source, where the glue repeats it."""
    code = scan.code_of(default.text.encode(errors="surrogateescape"))
    if re.search(_DEPENDS_ON_ITS_PLACE, code):
        return True
    for name in set(re.findall(r"\b[A-Za-z_]\w*", code)):
        with_name = [text for text in texts if name.encode() in text]
        if any(name.encode() in _UNDEFINED_MACRO.findall(text) for text in with_name):
            return True
        # A later variable can hide an outer one only for an unqualified name in a namespace.
        can_be_hidden = bool(default.declaration.scope) and bool(re.search(rf"(?<!::)\b{name}\b(?!\s*::)", code))
        found = [place for text in with_name for place in _declarations_of_name(name, text, can_be_hidden)]
        end = default.declaration.span[0]
        earlier = {what for text, offset, what in found if text is default.source and offset < end}
        later = {what for text, offset, what in found if text is default.source and offset > end} - earlier
        elsewhere = {what for text, _, what in found if text is not default.source} - earlier
        if later or (elsewhere and len(earlier | elsewhere) > 1):
            return True
    return False


def _declarations_of_name(name: str, text: bytes, with_variables: bool) -> list[tuple[bytes, int, object]]:
    """Return the text, the offset and an identity for each function, and perhaps each variable, of this name."""
    functions = [item for item in scan.declarations(text) if item.name.rpartition("::")[2] == name]
    found: list[tuple[bytes, int, object]] = [(text, item.span[0], (item.name, item.types)) for item in functions]
    if with_variables:
        for match in re.finditer(_VARIABLE % {"name": name}, scan.without_function_bodies(text)):
            found.append((text, match.start(), (id(text), match.start())))
    return found


def bindings(source: Source, requests: Sequence[Request], texts: Sequence[bytes], failed: Collection[str]) -> str:
    """Return the glue for the requests' defaults, apart from those whose tags are in `failed`."""
    lines = []
    prefix = glue.symbol_prefix(source)
    for number, request in enumerate(requests):
        function_tag = f"{prefix}_{number}"
        defaults = [] if request.problem else of_request(request, texts)
        defaults = [default for default in defaults if f"{function_tag}_{default.position + 1}" not in failed]
        own_lines = [line for default in defaults for line in _bind(function_tag, request, default)]
        if own_lines:
            lines += glue.under_conditions(request, own_lines)
    if not lines:
        return ""
    return "".join(f"{line}\n" for line in [f'#line 1 "{_FILE}"', "#include <kilnjit/detail/bind_defaults.h>", *lines])


def failed_in(error: CompileError) -> set[str]:
    """Return the tags of the defaults that did not compile. It is empty if the first error is about something else."""
    failed = set()
    for file, _, context in diagnostics.errors(error.log):
        # An error in a template is followed back to the line that has instantiated it.
        is_in_glue = file.startswith(glue.FILE_PREFIX)
        place = file if is_in_glue or glue.BINDING in context else context
        tag = re.search(rf"{_FILE}(\w+)", place)
        if not tag:
            break
        failed.add(tag[1])
    return failed


def _bind(function_tag: str, request: Request, default: Written) -> list[str]:
    index = default.position + 1  # In the compiler's tables, the result comes first.
    tag = f"{function_tag}_{index}"
    function_type = f"kilnjit_type_{function_tag}"
    parameters = ["class KjFunction", "class KjStored", default.template_parameters]
    own_arguments = request.name.partition("<")[2].removesuffix(">")
    arguments = [function_type, f"kilnjit_bind::KjStoredAt<{index}, {function_type}>", own_arguments]
    holder = (
        f"template <{', '.join(filter(None, parameters))}> struct kilnjit_holder_{tag} {{"
        f" KILNJIT_CHECK_DECLARATION({default.declaration.types}); KILNJIT_DEFAULT_IS({default.text}); }};"
    )
    scope = default.declaration.scope
    instance = "::".join((*scope, f"kilnjit_holder_{tag}<{', '.join(filter(None, arguments))}>"))
    return [
        f'#line 1 "{_FILE}{tag}"',
        glue.in_namespace(scope, holder),
        f"KILNJIT_DEFAULT({function_tag}, {index}, {instance})",
        f"KILNJIT_DEFAULT_TEXT({function_tag}, {index}, {glue.literal(default.text)})",
    ]
