"""Builds the errors for a wrong or ambiguous function name. A token scan finds some such names without compiling."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence

from kilnjit import _toolchains
from kilnjit._api import prototypes
from kilnjit._cpp import demangling, scan, symbols
from kilnjit._cpp.declaration import Declaration
from kilnjit._cpp.tokens import code_of
from kilnjit._model.artifact import EntryPoint
from kilnjit._model.options import Options
from kilnjit._model.sources import Sources
from kilnjit.errors import AmbiguousNameError, ArgumentError


def _declarations(sources: Sources) -> list[Declaration]:
    return [item for text in sources.peek() for item in scan.declarations(text)]


def _kernels(sources: Sources) -> list[Declaration]:
    return [item for item in _declarations(sources) if item.defined and item.space.startswith("kernel")]


def how_to_get(name: str, on_device: bool) -> str:
    """Return the Python expression with which a user gets this function or kernel, such as `lib.f`."""
    if on_device:
        return f"lib.kernel({name!r})"
    return f"lib.{name}" if name.isidentifier() and name != "kernel" else f"lib[{name!r}]"


def plain_names(sources: Sources) -> set[str]:
    """Return the unqualified names of the host functions and the kernels that the sources seem to define."""
    functions = [item for item in _declarations(sources) if item.defined and item.space == "host" and not item.member]
    return {item.name for item in (*functions, *_kernels(sources)) if item.name.isidentifier()}


def has_host_functions(sources: Sources) -> bool:
    """Say whether the sources seem to define a host function that Python could call."""
    defined = (item for item in _declarations(sources) if item.defined and not (item.member or item.template))
    return any(item.space == "host" and item.name != "main" for item in defined)


def own_kernels(sources: Sources, kernels: Sequence[str]) -> list[str]:
    """Return the kernel symbols that come from the sources and not from headers. If there are none, return all."""
    # A macro may hide a kernel's definition, so treat any mention of the name, other than a launch, as a definition.
    code = " ".join(map(code_of, sources.peek()))
    mentioned = set(re.findall(r"\b\w+\b(?!\s*<)", code))
    own = [symbol for symbol in kernels if _kernel_name(symbol).partition("<")[0].rpartition("::")[2] in mentioned]
    return own or list(kernels)


def _kernel_name(symbol: str) -> str:
    return symbols.split_function(demangling.readable(symbol))[0]


def defines(text: bytes, name: str) -> bool:
    return any(item.defined and item.name == name for item in scan.declarations(text))


def check(sources: Sources, options: Options, name: str, has_arguments: bool, on_device: bool) -> None:
    """Raise ArgumentError if `name` is the wrong kind of function (such as host for kernel), or needs `<...>`."""
    found = [item for item in _declarations(sources) if item.name == name]
    spaces = {item.space for item in found}
    if problem := _toolchains.get(sources.backend).why_not_callable(name, spaces, on_device):
        raise ArgumentError(problem)
    if on_device and spaces == {"host"} and all(item.has_plain_result for item in found):
        raise ArgumentError(f"{name} is a host function, not a kernel. Call it as {how_to_get(name, False)}(...).")
    if not has_arguments and _is_only_a_template(sources, options, name, found):
        ways = f"{how_to_get(name, on_device)}[np.float32, 4] or '{name}<float, 4>'"
        raise AmbiguousNameError(f"{name} is a template. Give its template arguments, as in {ways}.")


def _is_only_a_template(sources: Sources, options: Options, name: str, in_sources: Sequence[Declaration]) -> bool:
    if in_sources:
        return all(item.template for item in in_sources)
    in_headers = prototypes.find(sources, options, name)
    return all(item.is_template for item in in_headers) and any(item.is_certain for item in in_headers)


def only_template(sources: Sources) -> str:
    """Return the name of the sources' only kernel, for `lib.kernel()[...]`, which gives no name."""
    names = sorted({item.name for item in _kernels(sources)})
    if len(names) != 1:
        raise _name_needed(sources, names)
    return names[0]


def check_unnamed(sources: Sources, options: Options) -> None:
    """Raise ArgumentError if the scan shows that `lib.kernel()` needs a name or template arguments."""
    kernels = [item for item in _kernels(sources) if item.space == "kernel" and not item.conditions]
    names = sorted({item.name for item in kernels})
    if len(names) > 1:
        raise _name_needed(sources, names)
    if names and not any(map(scan.instantiations, sources.peek())):
        check(sources, options, names[0], has_arguments=False, on_device=True)


def _name_needed(sources: Sources, names: Sequence[str]) -> ArgumentError:
    if not names:
        return ArgumentError(f"{sources.label} defines no kernel. Name one from a header: lib.kernel('ns::f<float>').")
    return ArgumentError(
        f"{sources.label} has {len(names)} kernels: {', '.join(names)}. Name one, as in {how_to_get(names[0], True)}."
    )


def not_one_kernel(sources: Sources, kernels: Sequence[str], entries: Sequence[EntryPoint]) -> ArgumentError:
    """Explain why `lib.kernel()` did not find exactly one callable kernel among the symbols in `kernels`."""
    names = list(map(_kernel_name, kernels))
    if len(names) == 1:
        cause = next((f": {entry.problem}" for entry in entries if entry.problem), ".")
        return ArgumentError(f"the only kernel of {sources.label}, {names[0]}, cannot be called from Python{cause}")
    return _name_needed(sources, sorted(names))


def ambiguous(entries: Sequence[EntryPoint], on_device: bool) -> ArgumentError:
    def types(entry: EntryPoint) -> str:
        if entry.signature:
            return ", ".join(type.text for type in entry.signature.types)
        return entry.overload or ""

    choices = [how_to_get(f"{entry.name}({types(entry)})", on_device) for entry in entries]
    if len(set(choices)) == 1:
        return ArgumentError(
            f"{entries[0].name} is defined in several of the source files. Load the one that you mean."
        )
    error = AmbiguousNameError("\n  ".join([f"{entries[0].name} is overloaded. Pick one:", *choices]))
    error._overloads = entries
    return error


def unusable(entry: EntryPoint) -> ArgumentError:
    advice = ""
    if entry.problem == symbols.NOT_A_KERNEL:
        advice = f" Call it as {how_to_get(entry.name, False)}(...)."
    return ArgumentError(f"{entry.signature or entry.name}\n  cannot be called from Python: {entry.problem}{advice}")


def check_dtypes(sources: Sources, names: Sequence[str], entries: Sequence[EntryPoint]) -> None:
    """Raise an error if a key of `dtypes=` is not a parameter name. A typo would otherwise silently disable a check."""
    signatures = [entry.signature for entry in entries if entry.signature]
    known = {name for signature in signatures for name in signature.names}
    without_names = {signature.name.partition("<")[0] for signature in signatures if not any(signature.names)}
    owners = collections.defaultdict(set)
    for declaration in _declarations(sources):
        for parameter in declaration.parameters:
            owners[parameter.name].add(declaration.name)
    for name in names:
        if name not in known and name not in owners:
            raise ArgumentError(f"dtypes= names {name!r}, but no function of {sources.label} has such a parameter.")
        if unconfirmed := owners[name] & without_names:
            raise ArgumentError(
                f"dtypes= names {name!r}, but the compiler does not confirm the parameter names of {min(unconfirmed)}. "
                "Give that function a single declaration, outside any macro."
            )


def no_kernels(sources: Sources, name: str | None) -> ArgumentError:
    if problem := _toolchains.get(sources.backend).why_no_kernels():
        return ArgumentError(problem)
    call = f"lib[{name!r}](...)" if name else "lib.name(...)"
    return ArgumentError(
        f"{sources.label} is host code, so it has no kernels. Call a function as {call}, "
        "or load CUDA source with lang='cuda'."
    )
