"""Decides whether unused declarations may be *pruned* from a source's headers, and whether pruning caused an error."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

from kilnjit._cpp import diagnostics, glue_text
from kilnjit._cpp.diagnostics import Diagnostic
from kilnjit._system import parallel
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import preprocessor_flags
from kilnjit._toolchains.pruning.unit import Unit
from kilnjit._toolchains.setbacks import Adjustments, BodiesNeeded, FullBuildNeeded, Reason, Setback
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import CompileError, InterruptedBuildError

# A host compiler flag is safe for pruning if it matches _KNOWN_FLAG and does not match _EXCEPTION.
_KNOWN_FLAG = r"-(B/|f|g|m|O|W|w$|std=|pthread$|pipe$|pedantic|-param|-sysroot=)"
_EXCEPTION = r"-(f(lto|keep-|modules|plugin|no-implicit|no-weak|directives|preprocessed|debug-cpp|\w+-charset)|Wp,)"
# Syntax errors and unknown names. Pruning can cause these only by removing the very names that they mention. So if the
# error persists once those names are restored, pruning is not the cause.
_ABOUT_SYNTAX = r"^expected |^missing (closing|terminating)|^stray |^unrecognized token"
_ABOUT_NAME_OR_SYNTAX = (
    r"identifier .* is undefined|has no member|was not declared|is not a member of|has not been declared"
    rf"|does not name a type|{_ABOUT_SYNTAX}"
)


def check_compiler(compiler: Compiler, flags: Sequence[str]) -> None:
    """Raise FullBuildNeeded unless pruning is known to be safe with this compiler and these flags."""
    if compiler.brand != "gcc":
        raise FullBuildNeeded("its host compiler is not g++")
    for flag in preprocessor_flags.without(flags):
        if not re.match(_KNOWN_FLAG, flag) or re.match(_EXCEPTION, flag):
            raise FullBuildNeeded(f"the flag {flag} is not known to be safe with pruned headers")


def compile_units(workspace: Workspace, units: Sequence[Unit], compile: Callable[[], None]) -> None:
    """Call `compile` for these pruned sources. Raise CompileError only if the unpruned text would fail too.

    After a syntax error or an unknown name in the user's files, restore all declarations of the names involved, and
    retry. If the error persists, it is real. Most other errors raise FullBuildNeeded.
    """

    def attempt(_: Adjustments) -> None:
        try:
            compile()
        except CompileError as error:
            if isinstance(error, InterruptedBuildError) or _is_about_machine_code(error):
                raise
            names = _names_in(_error_about_names(error, workspace))
            if any(parallel.side_by_side(*(functools.partial(unit.keep, names) for unit in units))):
                raise Setback(Reason.NAMES_WERE_PRUNED, error) from None
            raise

    workspace.retries.repeat(attempt)


def _is_about_machine_code(error: CompileError) -> bool:
    """Say whether ptxas rejected the device code itself. Pruning cannot cause that kind of error."""
    return error.log.startswith("ptxas") and "Unresolved extern" not in error.log


def _error_about_names(error: CompileError, workspace: Workspace) -> Diagnostic:
    """Return the first error if it is about a name or the syntax in the user's code, or else raise FullBuildNeeded."""
    first_line = str(error).partition("\n")[0]
    problem = f"its pruned source did not compile ({first_line})"
    found = diagnostics.errors(error.log)
    # An error in a kernel's generated binding is real: it names only the user's declarations, which are never pruned.
    if found and found[0].file.startswith(glue_text.FILE_PREFIX) and workspace.recipe.is_device_code:
        return found[0]
    if not found or not workspace.is_users_file(found[0].file):
        raise BodiesNeeded(problem) from None
    if not re.search(_ABOUT_NAME_OR_SYNTAX, found[0].message):
        raise FullBuildNeeded(problem) from None
    return found[0]


def _names_in(error: Diagnostic) -> set[str]:
    """Return the names that an error quotes. For a syntax error, add all the names on its source line."""
    quoted = [text for _, text in re.findall(r"""(['"])(.*?)\1""", error.message)]
    if re.search(_ABOUT_SYNTAX, error.message):
        quoted += error.context.partition(error.message)[2].splitlines()[1:2]
    return set(re.findall(r"[A-Za-z_]\w*", " ".join(quoted)))
