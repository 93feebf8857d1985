"""Checks that a source's #if conditions (*guards*) do not leave its kernels empty on the Ascend CPU simulator.

If a kernel's body is guarded for a different chip or kind of core, the kernel compiles and runs, but writes nothing.

An NPU has cube (matrix) cores and vector cores, and a source is preprocessed and compiled once for each kind. Each such
run is a *pass*. The simulator can compile only one pass, so this module also chooses a pass that keeps all the kernels'
*work*, meaning their calls and stores.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from kilnjit._cpp.tokens import masked
from kilnjit.errors import CompileError

# Maps (file, line number) to that line's text after one preprocessor pass. Dropped lines are absent.
Lines = Mapping[tuple[str, int], str]

# Indices into a list of passes. BOTH_CORES defines the macros of both kinds of core at once. The other two passes
# exist only if the source tests the kind of core.
BOTH_CORES = 0
VECTOR_CORE = 1
CUBE_CORE = 2

TILE_STORES = r"\b(TSTORE\w*|MSCATTER|TPUT\w*)\b"

_TARGET_MACROS = r"__CCE\w*|__DAV\w*|__NPU\w*|__CPU_SIM|PTO_NPU_ARCH\w*"
_MAX_MACRO_DEPTH = 3
# Matches a whole directive, a semicolon or a brace.
_TOKEN = re.compile(r"^[ \t]*#(?:\\\r?\n|.)*|[;{}]", re.M)
# Matches a call or a store, such as `f<T>(x)`, `y[i] += 1` or `*p = 0`, but not a declaration.
_WORK = re.compile(r"^\s*(?:else\s+)?(?:[\w:.>-]+\s*(?:<.*>\s*)?\(|[^=]*\]\s*\S?=|\*[^=]*=)", re.S)
# These look like calls, but compute nothing. Flags and barriers only order other work.
_NO_WORK = re.compile(r"^\s*(?:for|static_assert|assert|printf|set_\w+|wait_flag|pipe_barrier)\b")
# Matches a tile instruction such as `TADD(`, or a store such as `y[i] =` or `*p =`.
_STORE = re.compile(r"\bT[A-Z_]{2,}\s*[<(]|^\s*(?:[^=(]*\]|\*[^=]*)\s*\S?=(?!=)")
# Matches a definition such as `constexpr bool is_cube = true`.
_CONSTANT = re.compile(r"\bconst(expr)?\s+(bool|int|auto|u?int\d+_t)\s+\w+\s*=\s*(true|false|\d+)\s*$")
_CUBE_OPERATION = re.compile(r"\b(TMATMUL|TGEMV|Tile(Left|Right|Acc)\b|TileType::(Mat|Left|Right|Acc)\b)")
_ENDS_IN_RETURN = re.compile(r"\breturn\s*$")
# These capture the name of a pointer to global memory: in `__gm__ float* x,` or `GM_ADDR x,`, and in `x = (__gm__ ...`.
_DECLARED_POINTER = r"(?:__gm__[^;,()=]*\*[\w\s]*?|GM_ADDR\s+)\b(\w+)\s*[,;)=]"
_ASSIGNED_POINTER = r"(\w+)\s*=[^;=]*__gm__"
_OVERRIDE_ADVICE = "To skip this check, pass defines={'KILNJIT_TRUST_GUARDS': 1}."


class _Role(enum.StrEnum):
    KERNEL = enum.auto()  # The opening brace of a __global__ function.
    HELPER = enum.auto()  # The opening brace of any other function.
    STORE = enum.auto()  # A tile instruction, or a store through a pointer.
    WORK = enum.auto()  # Any other call or store.
    RETURN = enum.auto()  # A bare `return` at the top level of its function.
    CONSTANT = enum.auto()  # The definition of a constant under a guard.


class _Statement(NamedTuple):
    file: str
    lines: range
    function: str
    role: _Role
    guarded: bool  # True inside an #if that tests the target: the chip or the kind of core.

    @property
    def does_work(self) -> bool:
        return self.role in (_Role.WORK, _Role.STORE)

    def is_in(self, kept: Lines) -> bool:
        return any((self.file, line) in kept for line in self.lines)


class _Token(NamedTuple):
    match: re.Match[str]
    directive: str  # A name such as "ifdef". It is empty for a brace or a semicolon.
    guarded: bool


class _Pass(NamedTuple):
    """The statements that survive one preprocessor pass."""

    statements: set[_Statement]
    skipped_functions: set[str]  # The functions that return immediately in this pass, but not in every pass.
    work: set[_Statement]  # The calls and stores outside the skipped functions.


def choose(texts: Mapping[str, str], passes: Sequence[Lines]) -> int:
    """Return the index of a pass that keeps the work of both kinds of core, or raise CompileError.

    `texts` maps each of the user's files to its text. `passes` is indexed by BOTH_CORES, VECTOR_CORE and CUBE_CORE.
    """
    statements = _all_statements(texts)
    kept = [{item for item in statements if item.is_in(lines)} for lines in passes]
    in_every_pass = set.intersection(*kept)
    in_some_passes = set.union(*kept) - in_every_pass
    summaries = [_summarize(kept_by_pass, in_every_pass) for kept_by_pass in kept]
    needed: set[_Statement] = set()
    for summary in summaries[VECTOR_CORE:]:
        needed |= summary.work

    core_constants = [item for item in statements if item.role is _Role.CONSTANT and item in in_some_passes]
    for index in _candidates(passes, core_constants):
        if summaries[index].work >= needed:
            _check_has_work(statements, summaries[index], in_every_pass)
            return index
    lost = min(needed - summaries[BOTH_CORES].work or needed)
    raise CompileError(
        f"{lost.file}:{lost.lines[0]}: cube and vector cores take different branches in {lost.function}, and the "
        "simulator can run only one branch. Put each kind of core's code under a separate #if, without #else or #elif."
    )


def uses_cube(lines: Lines) -> bool:
    return any(_CUBE_OPERATION.search(line) for line in lines.values())


def must_store_tiles(texts: Mapping[str, str]) -> bool:
    """Say whether the source writes its results only with tile store instructions.

    If so, a launch that executes no tile store has done nothing.
    """
    code = "\n".join(map(masked, texts.values()))
    # `\)` matches the end of any parenthesised pointer expression, such as a cast.
    pointers = "|".join({r"\)", *re.findall(_DECLARED_POINTER, code), *re.findall(_ASSIGNED_POINTER, code)})
    element = rf"(?:{pointers})\s*\[[^;]*\]"
    dereference = r"[;{})]\s*\*[^;=]*"
    assignment = r"\s*[-+*/|&^]?=(?!=)"
    stores_by_pointer = re.search(f"(?:{element}|{dereference}){assignment}", code)
    return bool(re.search(TILE_STORES, code)) and not stores_by_pointer


def _summarize(kept: set[_Statement], in_every_pass: Set[_Statement]) -> _Pass:
    # If a guard makes a function return immediately on this core, ignore the function's work.
    skipped = {item.function for item in _early_returns(kept) - in_every_pass}
    work = {item for item in kept if item.does_work and item.function not in skipped}
    return _Pass(kept, skipped, work)


def _early_returns(kept: Set[_Statement]) -> set[_Statement]:
    """Return the `return` statements that come before all of their function's work."""
    work = [item for item in kept if item.does_work]

    def follows_work(statement: _Statement) -> bool:
        return any(item.function == statement.function and item.lines[0] < statement.lines[0] for item in work)

    return {item for item in kept if item.role is _Role.RETURN and not follows_work(item)}


def _candidates(passes: Sequence[Lines], core_constants: Sequence[_Statement]) -> list[int]:
    """Return the indices of the passes that could be used, best first.

    `core_constants` are the constants that only some of the passes define.
    """
    if len(passes) == 1:
        return [BOTH_CORES]
    vector = passes[VECTOR_CORE]
    cube = passes[CUBE_CORE]
    # The kinds of tile in a source show which core the source was written for.
    has_vector_tiles = any("TileType::Vec" in line for line in vector.values())
    has_cube_tiles = uses_cube(cube)
    preferred = []
    if has_vector_tiles != has_cube_tiles:
        preferred.append(VECTOR_CORE if has_vector_tiles else CUBE_CORE)

    # A constant or macro that differs between the cores, such as `is_cube`, cannot have both values in one pass.
    core_specific = [(item.file, item.lines[0]) for item in core_constants]
    core_specific += [place for place, line in vector.items() if place in cube and cube[place] != line]
    if not core_specific:
        return [*preferred, VECTOR_CORE, CUBE_CORE, BOTH_CORES]
    if not preferred:
        file, number = core_specific[0]
        raise CompileError(
            f"{file}:{number}: this line tells cube cores from vector cores, but the simulator compiles the source "
            f"only once for both. Put each kind of core's code under a separate #if. {_OVERRIDE_ADVICE}"
        )
    return preferred


def _check_has_work(statements: Sequence[_Statement], chosen: _Pass, in_every_pass: Set[_Statement]) -> None:
    """Raise CompileError if the guards leave a function with nothing to do in the chosen pass."""
    busy = {item.function for item in chosen.work}
    idle_roles = {
        item.function: item.role
        for item in chosen.statements
        if item.role in (_Role.KERNEL, _Role.HELPER) and item.function not in busy
    }
    returns_on_every_core = _early_returns(chosen.statements) & in_every_pass

    def is_lost_work(item: _Statement) -> bool:
        if item.function not in idle_roles:
            return False
        if not item.guarded and item.function not in chosen.skipped_functions:
            return False
        # In a helper, count only stores. A helper may rightly be empty, as when it is a fence for another chip only.
        return item.does_work if idle_roles[item.function] is _Role.KERNEL else item.role is _Role.STORE

    for item in statements:
        if is_lost_work(item) or (item.guarded and item in returns_on_every_core):
            raise CompileError(
                f"{item.file}:{item.lines[0]}: its #if conditions leave {item.function} nothing to do. "
                f"The simulator models the dav-2201 chip, where __CCE_AICORE__ is 220. {_OVERRIDE_ADVICE}"
            )


def _all_statements(texts: Mapping[str, str]) -> list[_Statement]:
    codes = {file: masked(text) for file, text in texts.items()}
    # A macro defined under a target guard also depends on the target, and may in turn guard further definitions.
    macros = _TARGET_MACROS
    for _ in range(_MAX_MACRO_DEPTH):
        derived = {name for code in codes.values() for name in _guarded_macros(code, macros)}
        macros = "|".join([_TARGET_MACROS, *sorted(derived)])
    return [item for file, code in codes.items() for item in _statements(file, code, macros)]


def _tokens(code: str, macros: str) -> Iterator[_Token]:
    """Yield each directive, brace and semicolon. `macros` is a pattern for the macros that depend on the target."""
    open_conditionals: list[bool] = []  # For each open #if, whether it tests the target.
    for match in _TOKEN.finditer(code):
        name = re.match(r"\s*#\s*(\w+)", match[0])
        directive = name[1] if name else ""
        mentions_target = bool(directive and re.search(rf"\b({macros})\b", match[0]))
        if directive.startswith("if"):
            open_conditionals.append(mentions_target)
        elif directive.startswith("el") and open_conditionals:
            open_conditionals[-1] |= mentions_target
        elif directive == "endif" and open_conditionals:
            open_conditionals.pop()
        yield _Token(match, directive, guarded=mentions_target or any(open_conditionals))


def _guarded_macros(code: str, macros: str) -> Iterator[str]:
    for token in _tokens(code, macros):
        if token.directive == "define" and token.guarded and (name := re.search(r"define\s+(\w+)", token.match[0])):
            yield name[1]


def _statements(file: str, code: str, macros: str) -> Iterator[_Statement]:
    """Yield each statement that has a _Role, from all branches of the file's conditionals."""
    function = ""  # Empty outside a function.
    depth = 0  # Counts the open braces of the function.
    position = 0
    line = 1
    declaration = ""  # The code since the last brace or semicolon, without directives.
    state_at_if: list[tuple[str, int]] = []
    for match, directive, guarded in _tokens(code, macros):
        text = code[position : match.start()]
        leading_space = text[: len(text) - len(text.lstrip())]
        first_line = line + leading_space.count("\n")
        line += code.count("\n", position, match.end())
        position = match.end()
        declaration += text
        if directive.startswith("if"):
            state_at_if.append((function, depth))
        elif directive.startswith("el") and state_at_if:  # Restore the depth: each branch may open the same brace.
            function, depth = state_at_if[-1]
        elif directive == "endif" and state_at_if:
            state_at_if.pop()
        elif match[0] == "{" and function:
            depth += 1
        elif match[0] == "{":
            function = _function_name(declaration)
            if function:
                depth = 1
                kind = _Role.KERNEL if "__global__" in declaration else _Role.HELPER
                yield _Statement(file, range(line, line + 1), function, kind, guarded)
        elif match[0] == "}" and function:
            depth -= 1
            if depth == 0:
                function = ""
        elif match[0] == ";" and (role := _role_of(text, function, depth, guarded)):
            yield _Statement(file, range(first_line, line + 1), function, role, guarded)
        if not directive:
            declaration = ""


def _function_name(declaration: str) -> str:
    """Return the declared function's name, or "". Names such as __attribute__ are skipped."""
    names: list[str] = re.findall(r"(\w+)\s*\(", declaration)
    return next((name for name in names if not name.startswith("__")), "")


def _role_of(text: str, function: str, depth: int, guarded: bool) -> _Role | None:
    """Return the role of a statement that ends in a semicolon, or None if the statement does not matter."""
    if guarded and _CONSTANT.search(text):
        return _Role.CONSTANT
    if not function:
        return None
    if text.strip() == "return" and depth == 1:
        return _Role.RETURN
    if not _WORK.match(text) or _NO_WORK.match(text) or _ENDS_IN_RETURN.search(text):
        return None
    return _Role.STORE if _STORE.search(text) else _Role.WORK
