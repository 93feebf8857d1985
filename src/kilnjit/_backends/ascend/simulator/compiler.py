"""Builds an NPU source for PTO's CPU simulator: preprocess, check the guards, rewrite the launches, compile."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kilnjit._backends.ascend.simulator import guards, launches
from kilnjit._backends.ascend.toolchain import PTO_LINK
from kilnjit._backends.host import compiler as host
from kilnjit._backends.host.toolchain import Compiler
from kilnjit._backends.toolchain import PACKAGE_LINK
from kilnjit._backends.workspace import Workspace
from kilnjit._bindings import include_scan
from kilnjit._bindings.glue import literal
from kilnjit._recipe.recipe import TEXT_FOLDER, Recipe
from kilnjit.errors import ArgumentError, CompileError

_MARKER = re.compile(r'^# (\d+) "((?:\\.|[^"\\])*)"(.*)\n', re.M)
# An NPU compiles a source once for each kind of core. One pass must do here.
_CORES = (("VEC", "CUBE"), ("VEC",), ("CUBE",))
_WAITS = r"\b(SYNCALL|TPUSH|TPOP|TWAIT|ffts_cross_core_sync|wait_flag_dev)\b"
_NEEDS_BFLOAT16 = (
    'static_assert(!std::is_same_v<bfloat16_t, _Float16>, "this compiler would simulate bfloat16 as fp16. '
    'Use g++ 13 or later, with std=23.");'
)


class _Piece(NamedTuple):
    """The preprocessor's output from one line marker to the next."""

    marker: str
    file: str  # Empty unless it is the user's.
    line: int
    text: str


class _Pass(NamedTuple):
    pieces: list[_Piece]

    def lines(self) -> guards.Lines:
        found: dict[tuple[str, int], str] = {}
        for piece in (piece for piece in self.pieces if piece.file):
            for number, line in enumerate(launches.masked(piece.text).split("\n"), piece.line):
                if line.strip():
                    found[piece.file, number] = found.get((piece.file, number), "") + line
        return found


def build(recipe: Recipe, compiler: Compiler, workspace: Workspace, unit: bytes, output: str) -> None:
    if recipe.sources[0].name.endswith(".asc"):
        raise ArgumentError("the simulator runs PTO kernels, not Ascend C (.asc).")
    standard = recipe.std if recipe.std[-2:-1] == "2" else "c++20"
    own = host.compile_flags(recipe._replace(std=standard), compiler, "c++")
    # Tiles of different types share the simulated buffers.
    flags = [f"-I{PACKAGE_LINK}/_backends/ascend/simulator/include", "-D__CPU_SIM", "-fno-strict-aliasing"]
    flags += (workspace.spell(flag) for flag in own if flag != "-O3")
    if PTO_LINK in workspace.links:  # A project's own copy of PTO, among its include folders, comes first.
        flags.append(f"-I{PTO_LINK}/include")
    start = [*compiler.command, "-O2", *flags]
    unit = b"#include <kilnjit_simulator.h>\n" + unit
    workspace.write("unit.cpp", unit)

    def preprocess(cores: tuple[str, ...]) -> _Pass:
        chosen = [f"-DKILNJIT_{core}" for core in cores]
        workspace.run([*start, *chosen, *host.DEPFILE_FLAGS, "-E", "unit.cpp", "-o", "unit.ii"])
        workspace.check_against_depfile("unit.cpp")
        return _Pass(list(_pieces(os.fsdecode(workspace.read("unit.ii")), workspace)))

    passes = [preprocess(_CORES[0])]
    texts = _own_texts(passes, workspace)
    if any(re.search(r"__DAV_\w*(VEC|CUBE)__", text) for text in texts.values()):
        passes += map(preprocess, _CORES[1:])
        texts = _own_texts(passes, workspace)
    live = [each.lines() for each in passes]
    trusted = any(flag.startswith("-DKILNJIT_TRUST_GUARDS") for flag in flags)
    try:
        at = 0 if trusted else guards.choose(texts, live)
        has_cube_work = guards.uses_cube(live[at]) or (len(passes) > 1 and "CUBE" in _CORES[at])
        facts = {
            "KILNJIT_HAS_CUBE_WORK": has_cube_work,
            "KILNJIT_HAS_HALVES": not has_cube_work and any("::subblock()" in line for line in live[at].values()),
            "KILNJIT_MUST_STORE": not trusted and guards.must_store_tiles(texts),
        }
        code = _translated(passes[at], live[at], facts, '# 1 "a template argument"' * (b"bfloat16" in unit))
    except CompileError as error:
        raise CompileError(workspace.with_real_paths(str(error))) from None
    mode = ["-c"] if recipe.kind == "object" else [*host.link_flags(recipe), "-pthread", "-ldl"]
    quiet = ["-Wno-unused-command-line-argument"] * (compiler.family == "clang")
    workspace.run([*start, *quiet, workspace.write("unit.ii", code), *mode, "-o", output])


def _pieces(text: str, workspace: Workspace) -> Iterator[_Piece]:
    markers = list(_MARKER.finditer(text))
    for marker, end in zip(markers, [*(later.start() for later in markers[1:]), len(text)], strict=True):
        # Markers are C strings, with octal escapes for what is not ASCII.
        name = os.fsdecode(os.fsencode(marker[2]).decode("unicode_escape").encode("latin-1")).removeprefix("./")
        own = name.startswith((TEXT_FOLDER, *(f"{top}/" for pair in workspace.recipe.links.items() for top in pair)))
        of_pto = "/pto/" in name and os.path.isfile(workspace.real(name.rpartition("/pto/")[0] + "/pto/pto-inst.hpp"))
        yield _Piece(marker[0], name if own and not of_pto else "", int(marker[1]), text[marker.end() : end])


def _own_texts(passes: list[_Pass], workspace: Workspace) -> dict[str, str]:
    files = {piece.file for each in passes for piece in each.pieces if piece.file}
    return {file: os.fsdecode(include_scan.content(workspace.real(file))) for file in sorted(files)}


def _translated(chosen: _Pass, lines: guards.Lines, facts: Mapping[str, bool], bfloat16_at: str) -> bytes:
    """`facts` are kilnjit_simulator.h's constants. `bfloat16_at` is a line marker for a use of that type, if any."""
    for (file, number), line in lines.items():
        if wait := re.search(_WAITS, line):
            raise CompileError(
                f"{file}:{number}: {wait[1]} waits for other cores, but the simulator runs one at a time."
            )
        if re.search(r"\bbfloat16_t\b", line) and not bfloat16_at:
            bfloat16_at = f"# {number} {literal(file)}"
    text = "".join(piece.marker + piece.text for piece in chosen.pieces)
    for name, holds in facts.items():
        text = text.replace(name, str(holds).lower())
    text = _with_pto_edited(text, facts["KILNJIT_MUST_STORE"])
    first = next((text.index(piece.marker) for piece in chosen.pieces if piece.file), 0)
    check = f"\n{bfloat16_at}\n{_NEEDS_BFLOAT16}\n" if bfloat16_at else ""
    return os.fsencode(text[:first] + launches.rewrite(text[first:]) + check)


def _with_pto_edited(text: str, must_store: bool) -> str:
    """Make PTO's checks raise an error instead of ending the process, and make its stores say that they ran."""
    text, checks = re.subn(r"(?s)(\[PTO\]\[CA\].{0,2000}?)std::abort\(\)", r"\1::kilnjit_simulator::fail()", text)
    text = re.sub(r"(?<!void )\b__assert_fail\b", "::kilnjit_simulator::fail", text)
    text, stores = re.subn(
        rf"(RecordEvent {guards.TILE_STORES}\s*\([^;{{]*\{{)", r"\1 ::kilnjit_simulator::stored = true;", text
    )
    if not checks or (must_store and not stores):
        raise CompileError(
            f"this version of PTO words its {'stores' if checks else 'checks'} in a way that kilnjit's simulator does "
            "not know, so a broken kernel could pass. Set PTO_LIB_PATH to a version that docs/ascend.md names."
        )
    return text
