"""Decides whether a source may take the short route, and what a compile error on that route means."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from kilnjit._backends.host.toolchain import Compiler
from kilnjit._backends.pruning import preprocessor_flags
from kilnjit._backends.pruning.unit import Unit
from kilnjit._backends.workspace import FullBuildNeeded, Workspace
from kilnjit._bindings import diagnostics, glue_text
from kilnjit._system import parallel
from kilnjit.errors import CompileError, InterruptedBuildError

_ATTEMPTS = 3
# A flag of the host compiler must have one of these beginnings, and none of the exceptions.
_KNOWN_FLAG = r"-(f|g|m|O|W|w$|std=|pthread$|pipe$|pedantic|-param|-sysroot=)"
_EXCEPTION = r"-(f(lto|keep-|modules|plugin|no-implicit|no-weak|directives|preprocessed|debug-cpp|\w+-charset)|Wp,)"
# These messages say that a name is unknown, or that the syntax is wrong. No choice between overloads leads to them.
_ABOUT_NAME_OR_SYNTAX = (
    r"identifier .* is undefined|has no member|was not declared|is not a member of|has not been declared"
    r"|does not name a type|^expected |^missing (closing|terminating)|^stray |^unrecognized token"
)


def check_compiler(compiler: Compiler, flags: Sequence[str]) -> None:
    """Raise FullBuildNeeded unless it is known that this compiler, with these flags, builds a pruned unit alike."""
    if compiler.family != "gcc":
        raise FullBuildNeeded("its host compiler is not g++")
    for flag in preprocessor_flags.without_any(flags):
        if not re.match(_KNOWN_FLAG, flag) or re.match(_EXCEPTION, flag):
            raise FullBuildNeeded(f"the flag {flag} might give a pruned source another meaning")


def compile_units(workspace: Workspace, units: Sequence[Unit], compile: Callable[[], None]) -> None:
    """Prune the units and call `compile`. Raise a CompileError only if the user's own code is at fault.

    An error may come from a declaration that was wrongly dropped. So the units are pruned again, keeping all that the
    message names, and every overload if the message might be about one. The error is believed if that changes nothing,
    or if it then comes again.
    """
    parallel.side_by_side(*(unit.prepare for unit in units))
    earlier_message = None
    for _ in range(_ATTEMPTS):
        try:
            return compile()
        except InterruptedBuildError:
            raise
        except CompileError as error:
            if _is_about_machine_code(error):
                raise
            message = _message_about_user_code(error, workspace)
            if message == earlier_message:
                raise
            earlier_message = message
            for unit in units:
                unit.kept_names |= _names_in(message)
                if not re.search(_ABOUT_NAME_OR_SYNTAX, message):
                    unit.uses_gates = False
            changed = parallel.side_by_side(*(unit.prune for unit in units))
            if not any(changed):
                raise
    raise FullBuildNeeded("its pruned source gave a different error at each attempt")


def _is_about_machine_code(error: CompileError) -> bool:
    """Say whether ptxas has refused the device code itself, which pruning does not change."""
    return error.log.startswith("ptxas") and "Unresolved extern" not in error.log


def _message_about_user_code(error: CompileError, workspace: Workspace) -> str:
    """Return the first error's message. Raise FullBuildNeeded if it is not in a file of the user's."""
    found = diagnostics.errors(error.log)
    # A kernel's glue is repaired or reported by its caller, and no kernel that it could name is ever dropped.
    if found and found[0].file.startswith(glue_text.FILE_PREFIX) and workspace.recipe.kind == "cubin":
        return found[0].message
    # Kernels are quick to build in full, so no error is believed that a dropped declaration could cause in other ways.
    if found and workspace.recipe.kind == "cubin" and not re.search(_ABOUT_NAME_OR_SYNTAX, found[0].message):
        raise FullBuildNeeded(f"its pruned source did not compile ({first_line(error)})")
    # A compiler warns more readily about preprocessed code, so a warning that was made an error proves nothing.
    if not found or not workspace.is_users_file(found[0].file) or "[-Werror" in found[0].message:
        raise FullBuildNeeded(f"its pruned source did not compile ({first_line(error)})")
    return found[0].message


def first_line(error: CompileError) -> str:
    return str(error).partition("\n")[0]


def _names_in(message: str) -> set[str]:
    """Return the name that each quotation in a compiler's message is about, such as `add` for 'at::add(int)'."""
    names = set()
    for _, quotation in re.findall(r"""(['"])(.*?)\1""", message):
        before_arguments = re.split(r"[(<]", quotation)[0]
        names.update(re.findall(r"[A-Za-z_]\w*", before_arguments)[-1:])
    if re.search(r"operator|conver", message):
        names.add("operator")
    return names
