"""Makes sure that a source's #if guards leave its kernels something to do on the simulator.

A kernel whose body is guarded for another chip, or for the other kind of core, compiles, runs and writes nothing.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from kilnjit.backends.ascend.launches import masked
from kilnjit.errors import CompileError

Lines = Set[tuple[str, int]]  # The files and lines that the preprocessor kept.

_TARGET_MACROS = r"__CCE\w*|__DAV\w*|__NPU\w*|__CPU_SIM|PTO_NPU_ARCH\w*"
_TOKEN = re.compile(r"^[ \t]*#(?:\\\r?\n|.)*|[;{}]", re.M)
# A call or a store, as opposed to a declaration. Flags and barriers do nothing by themselves.
_WORK = re.compile(r"^\s*(?:else\s+)?(?:[\w:.>-]+\s*(?:<.*>\s*)?\(|[^=]*\]\s*\S?=|\*[^=]*=)", re.S)
_IDLE = re.compile(r"^\s*(?:for|static_assert|assert|printf|set_\w+|wait_flag|pipe_barrier)\b")
_QUIT = re.compile(r"\breturn\s*$")
_WAY_OUT = "If that is intended, give defines={'KILNJIT_TRUST_GUARDS': 1}."


class _Statement(NamedTuple):
    file: str
    lines: range
    function: str
    role: str  # "head", "work" or "quit"
    guarded: bool

    def is_in(self, live: Lines) -> bool:
        return any((self.file, line) in live for line in self.lines)


def choose(texts: Mapping[str, str], passes: Sequence[Lines]) -> int:
    """The first pass that does the work of all. They are for both kinds of core, and then for each, if it matters."""
    codes = {file: masked(text) for file, text in texts.items()}
    macros = _TARGET_MACROS
    for _ in range(3):  # Those of the user's macros that follow from the target's.
        found = {name for code in codes.values() for name in _derived_macros(code, macros)}
        macros = "|".join([_TARGET_MACROS, *sorted(found)])
    statements = [item for file, code in codes.items() for item in _statements(file, code, macros)]
    kept = [{item for item in statements if item.is_in(live)} for live in passes]
    everywhere = set.intersection(*kept)
    # A core that a guard sends home at once adds nothing.
    quits = [
        {item.function for item in live - everywhere if item.role == "quit" and _is_first(item, live)} for live in kept
    ]
    work = [
        {item for item in live if item.role == "work" and item.function not in idle}
        for live, idle in zip(kept, quits, strict=True)
    ]
    needed = set().union(*work[1:])
    chosen = next((index for index, done in enumerate(work) if done >= needed), None)
    if chosen is None:
        lost = min(needed - work[0])
        raise CompileError(
            f"{lost.file}:{lost.lines[0]}: cube and vector cores take different branches in {lost.function}, and the "
            "simulator can run only one. Guard each part with an #if of its own."
        )
    busy = {item.function for item in work[chosen]}
    present = {item.function for item in kept[chosen] if item.role == "head"}
    for item in statements:
        left_out = item.role == "work" and (item.guarded or item.function in quits[chosen])
        sent_home = item.role == "quit" and item.guarded and item in everywhere and _is_first(item, kept[chosen])
        if (left_out and item.function in present - busy) or sent_home:
            raise CompileError(
                f"{item.file}:{item.lines[0]}: its guards leave {item.function} nothing to do on the simulator, which "
                f"stands for dav-2201 (__CCE_AICORE__ is 220). {_WAY_OUT}"
            )
    return chosen


def _is_first(quit: _Statement, live: Set[_Statement]) -> bool:
    return not any(
        item.role == "work" and item.function == quit.function and item.lines[0] < quit.lines[0] for item in live
    )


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
                yield _Statement(file, range(line, line + 1), function, "head", guarded)
        elif token[0] in "{}" and function:
            depth += 1 if token[0] == "{" else -1
            function = function if depth else ""
        elif token[0] == ";" and function:
            if text.strip() == "return" and depth == 1:
                yield _Statement(file, lines, function, "quit", guarded)
            elif _WORK.match(text) and not _IDLE.match(text) and not _QUIT.search(text):
                yield _Statement(file, lines, function, "work", guarded)
        head = head if directive else ""
