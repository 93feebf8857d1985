"""Makes sure that a source's #if guards leave its kernels something to do on the simulator.

A kernel whose body is guarded for another chip, or for the other kind of core, compiles, runs and writes nothing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from kilnjit._backends.ascend.simulator.launches import masked
from kilnjit.errors import CompileError

Lines = Mapping[tuple[str, int], str]  # What the preprocessor kept of each file and line.

TILE_STORES = r"\b(TSTORE\w*|MSCATTER|TPUT\w*)\b"

_TARGET_MACROS = r"__CCE\w*|__DAV\w*|__NPU\w*|__CPU_SIM|PTO_NPU_ARCH\w*"
_TOKEN = re.compile(r"^[ \t]*#(?:\\\r?\n|.)*|[;{}]", re.M)
# A call or a store, as opposed to a declaration. Flags and barriers do nothing by themselves.
_WORK = re.compile(r"^\s*(?:else\s+)?(?:[\w:.>-]+\s*(?:<.*>\s*)?\(|[^=]*\]\s*\S?=|\*[^=]*=)", re.S)
_IDLE = re.compile(r"^\s*(?:for|static_assert|assert|printf|set_\w+|wait_flag|pipe_barrier)\b")
_STORE = re.compile(r"\bT[A-Z_]{2,}\s*[<(]|^\s*(?:[^=(]*\]|\*[^=]*)\s*\S?=(?!=)")
_CONSTANT = re.compile(r"\bconst(expr)?\s+(bool|int|auto|u?int\d+_t)\s+\w+\s*=\s*(true|false|\d+)\s*$")
_CUBE = re.compile(r"\b(TMATMUL|TGEMV|Tile(Left|Right|Acc)\b|TileType::(Mat|Left|Right|Acc)\b)")
_HEADS = ("kernel", "helper")
_QUIT = re.compile(r"\breturn\s*$")
_WAY_OUT = "If that is intended, give defines={'KILNJIT_TRUST_GUARDS': 1}."


class _Statement(NamedTuple):
    file: str
    lines: range
    function: str
    role: str  # "kernel" or "helper" for a head; "store", "work", "quit" or "constant".
    guarded: bool

    def is_in(self, live: Lines) -> bool:
        return any((self.file, line) in live for line in self.lines)


def choose(texts: Mapping[str, str], passes: Sequence[Lines]) -> int:
    """The pass that does the work of all. They are for both kinds of core and then, if it matters, vector and cube."""
    codes = {file: masked(text) for file, text in texts.items()}
    macros = _TARGET_MACROS
    for _ in range(3):  # Those of the user's macros that follow from the target's.
        found = {name for code in codes.values() for name in _derived_macros(code, macros)}
        macros = "|".join([_TARGET_MACROS, *sorted(found)])
    statements = [item for file, code in codes.items() for item in _statements(file, code, macros)]
    kept = [{item for item in statements if item.is_in(live)} for live in passes]
    everywhere = set.intersection(*kept)
    # A core that a guard sends home at once adds nothing.
    quits = [{item.function for item in _early_quits(live) - everywhere} for live in kept]
    work = [
        {item for item in live if item.role in ("work", "store") and item.function not in idle}
        for live, idle in zip(kept, quits, strict=True)
    ]
    needed = set().union(*work[1:])
    constants = [item for item in statements if item.role == "constant" and any(item in live for live in kept)]
    chosen = next((index for index in _order(passes, constants, everywhere) if work[index] >= needed), None)
    if chosen is None:
        lost = min(needed - work[0] or needed)
        raise CompileError(
            f"{lost.file}:{lost.lines[0]}: cube and vector cores take different branches in {lost.function}, and the "
            "simulator can run only one. Guard each part with an #if of its own."
        )
    busy = {item.function for item in work[chosen]}
    idle = {item.function: item.role for item in kept[chosen] if item.role in _HEADS and item.function not in busy}
    sent_home = _early_quits(kept[chosen]) & everywhere
    for item in statements:
        # A helper with only a fence or the like for other chips is fine.
        matters = item.role == "store" or (item.role == "work" and idle.get(item.function) == "kernel")
        left_out = matters and item.function in idle and (item.guarded or item.function in quits[chosen])
        if left_out or (item.guarded and item in sent_home):
            raise CompileError(
                f"{item.file}:{item.lines[0]}: its guards leave {item.function} nothing to do on the simulator, which "
                f"stands for dav-2201 (__CCE_AICORE__ is 220). {_WAY_OUT}"
            )
    return chosen


def uses_cube(lines: Lines) -> bool:
    return any(_CUBE.search(line) for line in lines.values())


def _order(passes: Sequence[Lines], constants: Sequence[_Statement], everywhere: Set[_Statement]) -> list[int]:
    """The passes that may do, best first. The kinds of tile say which core a source is for."""
    if len(passes) == 1:
        return [0]
    _, vector, cube = passes
    kinds = any("TileType::Vec" in line for line in vector.values()), uses_cube(cube)
    one_kind = {(True, False): [1], (False, True): [2]}.get(kinds, [])
    # A constant or macro that says which core this is cannot say both.
    telling = [(item.file, item.lines[0]) for item in constants if item not in everywhere]
    telling += (place for place, line in vector.items() if cube.get(place, line) != line)
    if telling and not one_kind:
        raise CompileError(
            f"{telling[0][0]}:{telling[0][1]}: this tells cube cores from vector cores, and the simulator has one pass "
            f"for both. Guard each part with an #if of its own. {_WAY_OUT}"
        )
    return one_kind if telling else [*one_kind, 1, 2, 0]


def _early_quits(live: Set[_Statement]) -> set[_Statement]:
    """The returns that come before all of their function's work."""
    work = [item for item in live if item.role in ("work", "store")]
    quits = (item for item in live if item.role == "quit")
    return {
        quit
        for quit in quits
        if not any(item.function == quit.function and item.lines[0] < quit.lines[0] for item in work)
    }


def must_store_tiles(texts: Mapping[str, str]) -> bool:
    """Whether the source writes its results only by tile instructions, so that a launch with none has done nothing."""
    code = "\n".join(map(masked, texts.values()))
    pointers = "|".join(
        {
            r"\)",
            *re.findall(r"(?:__gm__[^;,()=]*\*[\w\s]*?|GM_ADDR\s+)\b(\w+)\s*[,;)=]", code),
            *re.findall(r"(\w+)\s*=[^;=]*__gm__", code),
        }
    )
    by_pointer = re.search(rf"(?:(?:{pointers})\s*\[[^;]*\]|[;{{}})]\s*\*[^;=]*)\s*[-+*/|&^]?=(?!=)", code)
    return bool(re.search(TILE_STORES, code)) and not by_pointer


def _walk(code: str, macros: str) -> Iterator[tuple[re.Match[str], str, bool]]:
    """Each directive, brace and semicolon; the directive's name; and whether a guard on the target encloses it."""
    open_groups: list[bool] = []
    for token in _TOKEN.finditer(code):
        directive = (re.match(r"\s*#\s*(\w+)", token[0]) or ["", ""])[1]
        on_target = bool(directive and re.search(rf"\b({macros})\b", token[0]))
        if directive.startswith("if"):
            open_groups.append(on_target)
        elif directive.startswith("el") and open_groups:
            open_groups[-1] |= on_target
        elif directive == "endif":
            del open_groups[-1:]
        yield token, directive, any(open_groups) or on_target


def _derived_macros(code: str, macros: str) -> Iterator[str]:
    for token, directive, guarded in _walk(code, macros):
        if directive == "define" and guarded:
            yield from re.findall(r"define\s+(\w+)", token[0])[:1]


def _statements(file: str, code: str, macros: str) -> Iterator[_Statement]:
    function, depth, at, line, head = "", 0, 0, 1, ""
    at_if: list[tuple[str, int]] = []
    for token, directive, guarded in _walk(code, macros):
        text = code[at : token.start()]
        first = line + text[: len(text) - len(text.lstrip())].count("\n")
        at, line = token.end(), line + code.count("\n", at, token.end())
        lines = range(first, line + 1)
        head += text
        if directive.startswith("if"):
            at_if.append((function, depth))
        elif directive.startswith("el") and at_if:  # Each branch may open the same brace.
            function, depth = at_if[-1]
        elif directive == "endif":
            del at_if[-1:]
        elif token[0] == "{" and not function:
            if names := [name for name in re.findall(r"(\w+)\s*\(", head) if not name.startswith("__")]:
                function, depth = names[0], 1
                yield _Statement(file, range(line, line + 1), function, _HEADS["__global__" not in head], guarded)
        elif token[0] in "{}" and function:
            depth += 1 if token[0] == "{" else -1
            function = function if depth else ""
        elif token[0] == ";" and guarded and _CONSTANT.search(text):
            yield _Statement(file, lines, function, "constant", guarded)
        elif token[0] == ";" and function:
            if text.strip() == "return" and depth == 1:
                yield _Statement(file, lines, function, "quit", guarded)
            elif _WORK.match(text) and not _IDLE.match(text) and not _QUIT.search(text):
                yield _Statement(file, lines, function, "store" if _STORE.search(text) else "work", guarded)
        head = head if directive else ""
