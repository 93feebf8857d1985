"""Compiles a source with its glue, and mends the glue where the scan misled it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kilnjit._bindings import diagnostics, glue, include_scan, scan, symbols
from kilnjit._bindings.glue import Request
from kilnjit._bindings.user_code import UserCode
from kilnjit._recipe import template_args
from kilnjit._recipe.recipe import Recipe, Source
from kilnjit._system.elf import Elf
from kilnjit._system.paths import resolve
from kilnjit.errors import CompileError, InterruptedBuildError, UnboundError

T = TypeVar("T")
_MAX_REPAIRS = 4
_ONLY_INLINED = r"inlined from|inlining failed|always_inline function|must be an integer constant|impossible constraint"


def compile_bound(
    recipe: Recipe,
    path: str,
    compile: Callable[[str, str], tuple[T, Elf | None]],
    user_code: Callable[[], UserCode],
    preprocess: Callable[[], bytes] | None = None,
) -> T:
    """`compile` takes the unit's includes and its bindings.

    `path` is how the unit names the recipe's one source. `user_code` gives the user's files that it has read so far.
    """
    (source,), kernels = recipe.sources, recipe.kind == "cubin"
    if recipe.entries is None:
        return compile(f'#include "{path}"\n', "")[0]

    def attempt(requests: list[Request]) -> tuple[T, Elf | None]:
        bindings = glue.bindings(source, requests, with_torch=recipe.framework is not None)
        return compile(glue.head(source, path, requests, kernels), bindings)

    if recipe.entries:
        requests = [glue.asked_request(entry, source) for entry in recipe.entries]
        try:
            return attempt(_declared(requests, source, preprocess))[0]
        except CompileError as error:
            raise _explained(error, requests, source) from None

    requests = glue.plain_requests(source, kernels)
    for header in _headers_with_state(recipe):
        named = {request.name for request in requests}
        requests += [request for request in glue.plain_requests(source, kernels, header) if request.name not in named]
    result, elf = _with_repairs(attempt, requests, source)
    # Macros and headers hide functions from the scan. One that is asked for later gets a binary of its own, which
    # will not do if they share state, or if it is the only kernel and so needs no name.
    if elf and (hidden := symbols.hidden_functions(elf, source, kernels)):
        only_kernel = kernels and len(symbols.kernels(elf)) == 1
        if only_kernel or symbols.has_state(elf, user_code()):
            more = [request for request in _declared(hidden, source, preprocess) if request.hint or source.lang != "c"]
            return _with_repairs(attempt, requests + more, source)[0]
    return result


def _headers_with_state(recipe: Recipe) -> Iterator[bytes]:
    """Static and inline functions leave no symbol to be found by, so those that may share a variable are bound now."""
    (source,), links = recipe.sources, recipe.links
    folders = [os.path.dirname(source.path), *(flag[2:] for flag in recipe.preprocessor if flag.startswith("-I"))]
    for name, quoted in sorted(include_scan.included_names(source.text)):
        paths = (resolve(f"{folder}/{name}", links) for folder in folders[not quoted :] if folder in links)
        if path := next(filter(os.path.isfile, paths), None):
            with open(path, "rb") as file:
                if scan.has_state(text := file.read()):
                    yield text


def _declared(requests: Sequence[Request], source: Source, preprocess: Callable[[], bytes] | None) -> list[Request]:
    """C's glue needs each function's declaration. The preprocessed source has them all."""
    if source.lang != "c" or preprocess is None or all(request.hint for request in requests):
        return list(requests)
    found = {item.name: item._replace(conditions=()) for item in scan.declarations(preprocess())}
    return [request._replace(hint=found.get(request.name)) for request in requests]


def is_in_the_source(error: CompileError) -> bool:
    """Whether the first error is in the user's own text, whichever function or variant is bound."""
    found = diagnostics.errors(error.log)
    return bool(found) and glue.BINDING not in found[0][0] + found[0][2]


def _blamed(error: CompileError) -> dict[int, str]:
    """The requests whose glue failed, and why. Empty if the fault is the source's."""
    blamed: dict[int, str] = {}
    for file, message, context in diagnostics.errors(error.log):
        number = re.search(rf"{glue.BINDING}(\d+)", file if file.startswith(glue.BINDING) else context)
        if not number or not (file.startswith(glue.BINDING) or "kilnjit/detail/" in file):
            break
        blamed.setdefault(int(number[1]), message)
    return blamed


def _with_repairs(attempt: Callable[[list[Request]], T], requests: list[Request], source: Source) -> T:
    """A function that cannot be bound never fails its neighbours."""
    for _ in range(_MAX_REPAIRS):
        try:
            return attempt(requests)
        except CompileError as error:
            blamed = {number: why for number, why in _blamed(error).items() if not requests[number].problem}
            callable_alone = [request for request in requests if not (request.hint and request.hint.helper)]
            # A helper may be valid only where it is inlined, as one that passes a constant to an intrinsic is.
            if not blamed and len(callable_alone) < len(requests) and re.search(_ONLY_INLINED, error.log):
                requests[:] = callable_alone
            elif not blamed:
                raise _explained(error, [], source) from None
        for number, why in blamed.items():
            request = requests[number]
            if request.hint and request.overload is None and source.lang != "c":  # A header may overload it.
                requests[number] = request._replace(overload=request.hint.types)
            else:
                requests[number] = request._replace(problem=why)
    # Compilers stop after so many errors. Whatever is left can still be asked for by name.
    return attempt([])


def _explained(error: CompileError, asked: Sequence[Request], source: Source) -> CompileError:
    if isinstance(error, InterruptedBuildError):
        return error
    found = diagnostics.errors(error.log)
    blamed = _blamed(error)
    if found and (found[0][0] == glue.END or (not asked and found[0][0].startswith(glue.BINDING))):
        last_line = len(source.text.splitlines())
        message = f"{source.name}:{last_line}: the file ends inside a definition. Is a '}}' or ';' missing?"
        return CompileError(message, command=error.command, log=error.log)
    if not asked or not blamed:
        return error
    number, why = next(iter(blamed.items()))
    request = asked[number]
    defined = [item for item in scan.declarations(source.text) if item.defined and not item.member]
    base, arguments, _ = template_args.split_name(request.name)
    namesakes, why = [item for item in defined if item.name == base], why.rstrip(".?")
    if arguments and namesakes and not any(item.template for item in namesakes):
        why = f"{base} is not a template"
    elif request.overload is None and re.search(r"overload|cannot determine which instance", why):
        pick = f"it is overloaded, give the parameter types, as in '{request.name}(float*, int)'"
        fit = "its template arguments do not fit. Check their number, and which are types and which are values"
        why = f"{fit}. Or, if {pick}" if arguments and len(namesakes) < 2 else f"{why}. If {pick}"
    if request.hint is None and (known := sorted({item.name for item in defined})):
        why += f". The source defines {', '.join(known[:20])}{', ...' * (len(known) > 20)}"
    shown = request.name + (f"({request.overload})" if request.overload is not None else "")
    return UnboundError(f"{source.name} has no {shown} to call: {why}.", command=error.command, log=error.log)
