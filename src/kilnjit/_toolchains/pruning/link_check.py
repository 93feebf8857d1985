"""Asks the linker whether pruning (removing unused code from headers) has dropped a definition that is needed."""

from __future__ import annotations

import re

from kilnjit import _core
from kilnjit._cpp import demangling
from kilnjit._model.recipe import Recipe
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.setbacks import BodiesNeeded, giving_up_on_errors
from kilnjit._toolchains.workspace import Workspace

# With these flags, the linker warns about each undefined symbol, but still succeeds.
FLAGS = ("-Wl,-z,defs", "-Wl,--warn-unresolved-symbols", "-Wl,--no-demangle")
_UNDEFINED_CPP_SYMBOL = r"undefined (?:reference to .|symbol: )(_Z\w+)"
# The log lines that FLAGS cause. Every extension has some, since Python's own functions are resolved at load time.
_ADDED_LINE = r"(?m)^.*(undefined (reference|symbol)|: in function|referenced by|^>>>).*\n"
NAMES_FILE = "library.names"  # The pruner lists the identifiers in the libraries' headers here.


def check_object(workspace: Workspace, compiler: Compiler, name: str) -> None:
    """Raise BodiesNeeded if pruning may have left a symbol undefined in an object that another build system links.

    The package's other objects are not at hand. But only libraries are pruned, so a symbol is the package's own if part
    of its name occurs in no library.
    """
    if workspace.settings.keeps_all_bodies:
        return
    framework = workspace.recipe.framework
    libraries = framework.link_flags if framework else ()
    # An executable, unlike a shared library, can be linked from code that is not position-independent.
    flags = ["-no-pie", "-Wl,--allow-shlib-undefined", *FLAGS[1:]]
    with giving_up_on_errors("its pruned object could not be checked"):
        log = workspace.run_apart([*compiler.command, *flags, name, *libraries, "-lstdc++", "-o", "checked"]).errors
    library_names = set(workspace.read(NAMES_FILE).decode(errors="replace").split())
    for symbol in re.findall(_UNDEFINED_CPP_SYMBOL, log):
        if library_names.issuperset(demangling.leading_names(symbol)):
            raise BodiesNeeded(f"its pruned source left {_core.demangle(symbol)} undefined")


def check(log: str, recipe: Recipe) -> str:
    """Raise BodiesNeeded if pruning may have left a symbol undefined. Otherwise return `log` minus what FLAGS added."""
    if recipe.kind == "executable" and "undefined" in log:
        raise BodiesNeeded("its pruned source left a symbol undefined")
    user_code = b"\n".join(source.text for source in recipe.sources)
    for symbol in re.findall(_UNDEFINED_CPP_SYMBOL, log):
        readable = _core.demangle(symbol)
        # Allow a plain global function that the user declared but never defined. An unpruned build would lack it too.
        plain_function = re.match(r"(\w+)(\[abi:\w+\])?\(", readable)
        if not (plain_function and re.search(rb"\b%s\b" % plain_function[1].encode(), user_code)):
            raise BodiesNeeded(f"its pruned source left {readable} undefined")
    return re.sub(_ADDED_LINE, "", log)
