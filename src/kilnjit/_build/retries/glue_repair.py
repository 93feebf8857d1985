"""Compiles a source with its glue (generated bindings), and repairs the glue if the token scan misread the code."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kilnjit._build.retries import query_glue
from kilnjit._build.retries.binder import Binder
from kilnjit._cpp import diagnostics, glue, glue_text, include_scan, scan, symbols, variables
from kilnjit._cpp.glue import Binding
from kilnjit._model import queries, template_args
from kilnjit._model.recipe import Recipe, Source
from kilnjit._system.paths import resolve
from kilnjit._toolchains.workspace import CompileUnit, Preprocess, Workspace
from kilnjit.errors import CompileError, InterruptedBuildError, UnboundError

T = TypeVar("T")
_MAX_REPAIRS = 4
_MAX_LISTED_NAMES = 20
# Compilers print one of these for a function that is valid only when it is inlined.
_ONLY_INLINED = r"inlined from|inlining failed|always_inline function|must be an integer constant|impossible constraint"


def compile_with_glue(
    workspace: Workspace,
    recipe: Recipe,
    compile: CompileUnit[T],
    preprocess: Preprocess | None,
    as_cpp20: CompileUnit[T] | None,
) -> T:
    (source,) = recipe.sources
    path = workspace.spell(source.path)
    kernels = recipe.is_device_code
    if recipe.entries is None:
        implicit_includes, _ = recipe.split_implicit_includes(source)
        return compile(f'{implicit_includes}#include "{path}"\n', "")[0]

    if query := queries.of(recipe):
        return query_glue.compile_query(workspace, recipe, query, compile, as_cpp20)

    attempt = Binder(workspace, recipe, compile, preprocess).attempt
    if recipe.entries:
        requests = [glue.asked_request(entry, source) for entry in recipe.entries]
        try:
            return attempt(_with_c_declarations(requests, source, path, preprocess))[0]
        except CompileError as error:
            raise _explain(error, requests, source) from None

    requests = glue.plain_requests(source, kernels)
    for header in _headers_with_state(recipe):
        named = {request.name for request in requests}
        requests += [request for request in glue.plain_requests(source, kernels, header) if request.name not in named]
    requests = _with_c_declarations(requests, source, path, preprocess)
    result, elf = _compile_with_repairs(attempt, requests, source)
    # The scan misses functions that come from macros or headers. Normally, such a function gets its own binary when the
    # user asks for it by name. But bind it now in two cases: if it may share variables with the other functions, or if
    # it is the only kernel, since the user may then ask for it without a name.
    if elf and (hidden := symbols.hidden_functions(elf, source, kernels)):
        only_kernel = kernels and len(symbols.kernels(elf)) == 1
        if only_kernel or any(variable.is_state for variable in variables.of(elf, workspace.user_code())):
            hidden = _with_c_declarations(hidden, source, path, preprocess)
            bindable = [request for request in hidden if request.hint or source.lang != "c"]
            return _compile_with_repairs(attempt, requests + bindable, source)[0]
    return result


def _headers_with_state(recipe: Recipe) -> Iterator[bytes]:
    """Yield the text of each directly included user header that seems to define a variable.

    Functions in such a header may share the variable, so they belong in the same binary. They are bound in the first
    compile, because static and inline functions leave no symbols that would reveal them afterwards.
    """
    (source,) = recipe.sources
    for path in include_scan.direct_includes(recipe, source.path, source.text):
        text = include_scan.content(resolve(path, recipe.links))
        if scan.has_state(text):
            yield text


def _with_c_declarations(
    requests: Sequence[Binding], source: Source, path: str, preprocess: Preprocess | None
) -> list[Binding]:
    """For C, attach each function's declaration. If any is missing or contains an #if, scan the preprocessed text."""
    are_clear = all(request.hint and not request.hint.has_directive for request in requests)
    if source.lang != "c" or preprocess is None or are_clear:
        return list(requests)
    text = re.sub(rb"(?m)^# \d.*", b"", preprocess(f'#include "{path}"\n'))
    found = {item.name: item._replace(conditions=()) for item in scan.declarations(text)}
    # Drop conditional functions that are missing from the preprocessed text: an #if has disabled them.
    live = [request for request in requests if request.name in found or not request.conditions]
    return list(dict.fromkeys(request._replace(hint=found.get(request.name, request.hint)) for request in live))


def _failed_requests(error: CompileError) -> dict[int, str]:
    """Return the compiler's message for each request whose glue failed, by the request's number.

    The result is empty if the first error is in the user's source rather than in the glue.
    """
    failed: dict[int, str] = {}
    for file, message, context in diagnostics.errors(error.log):
        is_in_binding = file.startswith(glue_text.BINDING)
        number = re.search(rf"{glue_text.BINDING}(\d+)", file if is_in_binding else context)
        if not number or not (is_in_binding or "kilnjit/detail/" in file):
            break
        failed.setdefault(int(number[1]), message)
    return failed


def _compile_with_repairs(attempt: Callable[[list[Binding]], T], requests: list[Binding], source: Source) -> T:
    """Retry until the glue compiles, so that one function that cannot be bound does not break the others.

    The repairs are made to `requests` in place.
    """
    for _ in range(_MAX_REPAIRS):
        try:
            return attempt(requests)
        except CompileError as error:
            failed = {number: why for number, why in _failed_requests(error).items() if not requests[number].problem}
            if not failed:
                # Retry without binding static and inline helpers, which may compile only when inlined. For example,
                # a helper may pass its parameter to an intrinsic that needs a constant.
                without_helpers = [request for request in requests if not (request.hint and request.hint.helper)]
                if len(without_helpers) == len(requests) or not re.search(_ONLY_INLINED, error.log):
                    raise _explain(error, [], source) from None
                requests[:] = without_helpers
        for number, why in failed.items():
            request = requests[number]
            if request.hint and request.overload is None and source.lang != "c":  # A header may overload the function.
                requests[number] = request._replace(overload=request.hint.types)
            else:
                requests[number] = request._replace(problem=why)
    # Compilers report a limited number of errors per run, so some may remain. Bind nothing: each function is then
    # built separately when it is requested.
    return attempt([])


def _explain(error: CompileError, asked: Sequence[Binding], source: Source) -> CompileError:
    """If the error is in the glue, reword it in terms of the user's source. Otherwise return it unchanged."""
    if isinstance(error, InterruptedBuildError):
        return error
    found = diagnostics.errors(error.log)
    first_file = found[0].file if found else ""
    if first_file == glue_text.END or (not asked and first_file.startswith(glue_text.BINDING)):
        last_line = len(source.text.splitlines())
        message = f"{source.name}:{last_line}: the file ends inside a definition. Is a '}}' or ';' missing?"
        return CompileError(message, command=error.command, log=error.log)
    failed = _failed_requests(error)
    if not asked or not failed:
        return error
    number, compiler_message = next(iter(failed.items()))
    request = asked[number]
    why = _why_unbound(request, compiler_message, source)
    shown = request.name if request.overload is None else f"{request.name}({request.overload})"
    return UnboundError(f"{source.name} has no {shown} to call: {why}.", command=error.command, log=error.log)


def _why_unbound(request: Binding, compiler_message: str, source: Source) -> str:
    defined = [item for item in scan.declarations(source.text) if item.defined and not item.member]
    base, arguments, _ = template_args.split_name(request.name)
    same_name = [item for item in defined if item.name == base]
    why = compiler_message.rstrip(".?")
    if arguments and same_name and not any(item.template for item in same_name):
        why = f"{base} is not a template"
    elif request.overload is None and re.search(r"overload|cannot determine which instance", why):
        overload_advice = f"it is overloaded, give the parameter types, as in '{request.name}(float*, int)'"
        if arguments and len(same_name) < 2:
            why = (
                "its template arguments do not fit. Check their number, and which are types and which are values. "
                f"Or, if {overload_advice}"
            )
        else:
            why = f"{why}. If {overload_advice}"
    if request.hint is None and defined:
        names = sorted({item.name for item in defined})
        why += f". The source defines {', '.join(names[:_MAX_LISTED_NAMES])}"
        if len(names) > _MAX_LISTED_NAMES:
            why += ", ..."
    return why
