"""Builds an NPU source for the CPU simulator of PTO, Ascend's tile library.

It preprocesses, checks that no #if has emptied a kernel, rewrites each <<<...>>> launch as a call, and compiles.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from kilnjit._cpp import include_scan, tokens
from kilnjit._cpp.glue_text import literal
from kilnjit._model.recipe import TEXT_FOLDER, Recipe
from kilnjit._toolchains.ascend.simulator import guards, launches
from kilnjit._toolchains.ascend.toolchain import PTO_LINK
from kilnjit._toolchains.host import compiler as host
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.toolchain import PACKAGE_LINK
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import ArgumentError, CompileError

# Matches a line marker of the preprocessor, such as `# 12 "kernel.cpp" 2`.
_LINE_MARKER = re.compile(r'^# (?P<line>\d+) "(?P<file>(?:\\.|[^"\\])*)".*\n', re.M)
# These flags make kilnjit_simulator.h define the macros of each kind of core.
_CORE_FLAGS = {
    guards.BOTH_CORES: ("-DKILNJIT_VEC", "-DKILNJIT_CUBE"),
    guards.VECTOR_CORE: ("-DKILNJIT_VEC",),
    guards.CUBE_CORE: ("-DKILNJIT_CUBE",),
}
_CORE_MACRO = r"__DAV_\w*(VEC|CUBE)__"
_WAIT_FOR_OTHER_CORES = r"\b(SYNCALL|TPUSH|TPOP|TWAIT|ffts_cross_core_sync|wait_flag_dev)\b"
# Matches one of PTO's run-time checks, from the "[PTO][CA]" in the message to the std::abort call.
_PTO_CHECK = r"(?s)(\[PTO\]\[CA\].{0,2000}?)std::abort\(\)"
# Matches the head of one of PTO's store functions, such as `RecordEvent TSTORE(...) {`.
_PTO_STORE_HEAD = rf"(RecordEvent {guards.TILE_STORES}\s*\([^;{{]*\{{)"
# PTO does not check these run-time extents. Each replacement adds a check from kilnjit_extents.h.
_EXTENT_CHECKS = {
    r"return (Row|Col)MaskInternal;": (
        r'return ::kilnjit_simulator::checked_extent("the Valid\1 of a tile", \1MaskInternal, \1s);'
    ),
    r"RecordEvent TLOAD\(TileData &dst, GlobalData &src[^;{]*\{": r"\g<0> ::kilnjit_simulator::check_copy(dst, src);",
    r"RecordEvent TSTORE\w*\(GlobalData &dst, TileData &src[^;{]*\{": (
        r"\g<0> ::kilnjit_simulator::check_copy(src, dst);"
    ),
    r"[GS]etValue\(const uint32_t offset[^;{]*\{": (
        r'\g<0> ::kilnjit_simulator::checked_extent("an offset in a tile", offset, Numel - 1);'
    ),
    r"GetPointer\(std::size_t byteOffset, size_t numel\)[^;{]*\{": (
        r'\g<0> EnsureInitialized(); ::kilnjit_simulator::check_range("the address of a tile", byteOffset, '
        r"sizes_[region] - numel * sizeof(T));"
    ),
}
_NEEDS_BFLOAT16 = (
    'static_assert(!std::is_same_v<bfloat16_t, _Float16>, "this compiler would simulate bfloat16 as fp16. '
    'Use g++ 13 or later, with std=23.");'
)


class _Piece(NamedTuple):
    """The preprocessor's output from one line marker to the next."""

    marker: str
    file: str  # Empty unless the file is one of the user's.
    line: int
    text: str


def build(recipe: Recipe, compiler: Compiler, workspace: Workspace, unit: bytes, output: str) -> None:
    if recipe.sources[0].name.endswith(".asc"):
        raise ArgumentError("the simulator runs PTO kernels, not Ascend C (.asc).")
    flags = _flags(recipe, compiler, workspace)
    command = [*compiler.command, "-O2", *flags]
    workspace.write("unit.cpp", b"#include <kilnjit_simulator.h>\n" + unit)

    # An NPU build has two passes, for cube (matrix) cores and for vector cores. A simulator build must choose one pass.
    passes = [_preprocess(command, guards.BOTH_CORES, workspace)]
    texts = _user_texts(passes, workspace)
    if any(re.search(_CORE_MACRO, text) for text in texts.values()):
        passes.append(_preprocess(command, guards.VECTOR_CORE, workspace))
        passes.append(_preprocess(command, guards.CUBE_CORE, workspace))
        texts = _user_texts(passes, workspace)
    trust_guards = any(flag.startswith("-DKILNJIT_TRUST_GUARDS") for flag in flags)
    try:
        code = _translate(passes, texts, trust_guards, unit)
    except CompileError as error:
        raise CompileError(workspace.with_real_paths(str(error))) from None

    mode = ["-c"] if recipe.kind == "object" else [*host.link_flags(recipe), "-pthread", "-ldl"]
    if compiler.brand == "clang":
        command.append("-Wno-unused-command-line-argument")
    workspace.write("unit.ii", code)
    workspace.run([*command, "unit.ii", *mode, "-o", output])


def _flags(recipe: Recipe, compiler: Compiler, workspace: Workspace) -> list[str]:
    is_at_least_cpp20 = recipe.std[-2:].startswith("2")  # As in c++20, gnu++23 and c++2b.
    standard = recipe.std if is_at_least_cpp20 else "c++20"
    host_flags = host.compile_flags(recipe._replace(std=standard), compiler, "c++")
    flags = [
        f"-I{PACKAGE_LINK}/_toolchains/ascend/simulator/include",
        "-D__CPU_SIM",
        "-fno-strict-aliasing",  # Tiles of different types share the simulated buffers.
    ]
    flags += [workspace.spell(flag) for flag in host_flags if flag != "-O3"]
    if PTO_LINK in workspace.links:  # Last, so that a project's own copy of PTO takes precedence.
        flags.append(f"-I{PTO_LINK}/include")
    return flags


def _preprocess(command: list[str], cores: int, workspace: Workspace) -> list[_Piece]:
    workspace.run([*command, *_CORE_FLAGS[cores], *host.DEPFILE_FLAGS, "-E", "unit.cpp", "-o", "unit.ii"])
    workspace.check_against_depfile("unit.cpp")
    return list(_split_at_markers(os.fsdecode(workspace.read("unit.ii")), workspace))


def _split_at_markers(text: str, workspace: Workspace) -> Iterator[_Piece]:
    links = workspace.recipe.links
    user_prefixes = (TEXT_FOLDER, *(f"{folder}/" for folder in (*links.keys(), *links.values())))
    markers = list(_LINE_MARKER.finditer(text))
    ends = [marker.start() for marker in markers[1:]] + [len(text)]
    for marker, end in zip(markers, ends, strict=True):
        # A marker's file name is a C string, with octal escapes for the bytes that are not ASCII.
        name_bytes = os.fsencode(marker["file"]).decode("unicode_escape").encode("latin-1")
        name = os.fsdecode(name_bytes).removeprefix("./")
        is_users = name.startswith(user_prefixes) and not _is_pto_header(name, workspace)
        yield _Piece(marker[0], name if is_users else "", int(marker["line"]), text[marker.end() : end])


def _is_pto_header(path: str, workspace: Workspace) -> bool:
    include_folder, found, _ = path.rpartition("/pto/")
    return bool(found) and os.path.isfile(workspace.real(f"{include_folder}/pto/pto-inst.hpp"))


def _user_texts(passes: list[list[_Piece]], workspace: Workspace) -> dict[str, str]:
    """Return the original text of each of the user's files that some pass has read."""
    files = {piece.file for pieces in passes for piece in pieces if piece.file}
    return {file: os.fsdecode(include_scan.content(workspace.real(file))) for file in sorted(files)}


def _kept_lines(pieces: list[_Piece]) -> guards.Lines:
    """Return the lines of the user's files that a preprocessor pass has kept, with literals blanked out."""
    kept: dict[tuple[str, int], str] = {}
    for piece in pieces:
        if not piece.file:
            continue
        for number, line in enumerate(tokens.masked(piece.text).split("\n"), piece.line):
            if line.strip():
                kept[piece.file, number] = kept.get((piece.file, number), "") + line
    return kept


def _translate(passes: list[list[_Piece]], texts: dict[str, str], trust_guards: bool, unit: bytes) -> bytes:
    """Choose one of the passes, and return its text as C++ that a host compiler can build."""
    kept = [_kept_lines(pieces) for pieces in passes]
    chosen = guards.BOTH_CORES if trust_guards else guards.choose(texts, kept)
    pieces = passes[chosen]
    lines = kept[chosen]
    _refuse_waits(lines)

    takes_cube_branches = len(passes) > 1 and chosen != guards.VECTOR_CORE
    has_cube_work = guards.uses_cube(lines) or takes_cube_branches
    has_halves = not has_cube_work and any("::subblock()" in line for line in lines.values())
    must_store = not trust_guards and guards.must_store_tiles(texts)
    constants = {
        "KILNJIT_HAS_CUBE_WORK": has_cube_work,
        "KILNJIT_HAS_HALVES": has_halves,
        "KILNJIT_MUST_STORE": must_store,
    }
    text = "".join(piece.marker + piece.text for piece in pieces)
    for name, value in constants.items():
        text = text.replace(name, "true" if value else "false")
    text = _with_pto_edited(text, must_store)

    user_code_start = next((text.index(piece.marker) for piece in pieces if piece.file), 0)
    text = text[:user_code_start] + launches.rewrite(text[user_code_start:])
    if marker := _marker_of_bfloat16(lines, unit):
        text += f"\n{marker}\n{_NEEDS_BFLOAT16}\n"
    return os.fsencode(text)


def _refuse_waits(lines: guards.Lines) -> None:
    for (file, number), line in lines.items():
        if wait := re.search(_WAIT_FOR_OTHER_CORES, line):
            raise CompileError(
                f"{file}:{number}: {wait[1]} waits for other cores, but the simulator runs one core at a time."
            )


def _marker_of_bfloat16(lines: guards.Lines, unit: bytes) -> str | None:
    """Return None if bfloat16 is unused. Otherwise return a line marker that points an error at the first use."""
    if b"bfloat16" in unit:
        return '# 1 "a template argument"'
    for (file, number), line in lines.items():
        if re.search(r"\bbfloat16_t\b", line):
            return f"# {number} {literal(file)}"
    return None


def _with_pto_edited(text: str, must_store: bool) -> str:
    """Patch PTO's code: a failed check throws instead of aborting, and each tile store records that it ran."""
    text, checks = re.subn(_PTO_CHECK, r"\1::kilnjit_simulator::fail()", text)
    text = re.sub(r"(?<!void )\b__assert_fail\b", "::kilnjit_simulator::fail", text)
    text, stores = re.subn(_PTO_STORE_HEAD, r"\1 ::kilnjit_simulator::stored = true;", text)
    if not checks:
        raise _unknown_version("checks")
    if must_store and not stores:
        raise _unknown_version("stores")
    for pattern, replacement in _EXTENT_CHECKS.items():
        text, places = re.subn(pattern, replacement, text)
        if not places:
            raise _unknown_version("extents")
    return text


def _unknown_version(what: str) -> CompileError:
    return CompileError(
        f"this version of PTO words its {what} in a way that kilnjit cannot patch for the simulator, so a kernel's "
        "bugs could go unreported. Set PTO_LIB_PATH to a version of PTO that docs/ascend.md lists."
    )
