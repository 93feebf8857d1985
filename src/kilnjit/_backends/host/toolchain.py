"""Finds the C and C++ compilers, and what really runs behind them."""

import itertools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kilnjit._backends.toolchain import PACKAGE_LINKS, ProbeCache, Toolchain
from kilnjit._recipe.recipe import Recipe
from kilnjit._system import file_state, package
from kilnjit._system.hashing import digest_of
from kilnjit._system.paths import absolute
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError

# Variables that change what a compiler writes, or which programs it runs.
_FOLDER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
VARIABLES = ("COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS", "SOURCE_DATE_EPOCH", "LD_RUN_PATH")
_PROBE_SECONDS = 120.0
_TEMPORARY_FILE = r"/(cc|null-)\w{6}\.(s|o|res)$"  # g++ and clang give these a new name in each run.


class Compiler(NamedTuple):
    command: tuple[str, ...]
    why: str
    family: str  # "gcc" or "clang"
    version: str
    identity: str
    native: bool  # Whether a wrapper asks for this CPU's instructions.
    files: list[str]  # The programs and scripts that `identity` is made from.

    def __str__(self) -> str:
        return f"{self.family} {self.version}"


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Compiler]:
    if recipe.compiler in ("nvrtc", "nvcc"):
        raise ToolchainError(f"compiler={recipe.compiler!r} needs CUDA source. Use a .cu file, or lang='cuda'.")
    chosen = [] if recipe.compiler == "auto" else [recipe.compiler]
    only_c = all(source.lang == "c" for source in recipe.sources)
    compiler = find_compiler(settings, cached_probe, chosen, "compiler=", only_c)
    return Toolchain(str(compiler), identity(compiler, recipe, settings), PACKAGE_LINKS, compiler, compiler.files)


def identity(compiler: Compiler, recipe: Recipe, settings: Settings) -> dict[str, str]:
    facts = {"compiler": f"{compiler} ({compiler.identity})", **shared_identity(settings)}
    facts |= {name: settings.get(name) for name in VARIABLES if settings.get(name)}
    if compiler.native or any(flag.endswith("=native") for flag in (*recipe.flags, *recipe.host_flags)):
        facts["processor"] = processor()
    # Which program of that name PATH leads to is no input, so it must be in the key.
    words = (*compiler.command, *recipe.flags, *recipe.host_flags, *recipe.cpp_flags, *recipe.link_flags)
    if linkers := [word.partition("=")[2] for word in words if word.startswith(("-fuse-ld=", "--ld-path="))]:
        program = settings.which(f"ld.{linkers[-1]}") or settings.which(linkers[-1])
        facts["linker"] = file_state.digest_file(program) if program else ""
    return facts


def shared_identity(settings: Settings) -> dict[str, str]:
    folders = {name: "\n".join(settings.folders(name)) for name in _FOLDER_VARIABLES if settings.get(name)}
    return {"kilnjit": package.VERSION, "machine": os.uname().machine, **folders}


def processor() -> str:
    with open("/proc/cpuinfo") as file:
        first = file.read(1 << 14).partition("\n\n")[0]
    return digest_of(
        re.findall(r"^(?:vendor_id|cpu family|model|flags|Features|CPU (?:implementer|part))\s*:.*", first, re.M)
    )


def find_compiler(
    settings: Settings, cached_probe: ProbeCache, chosen: Sequence[str], why: str, only_c: bool = False
) -> Compiler:
    """The chosen command, or else $CC for C, $CXX, or the first on PATH. A C++ driver compiles C too."""
    words = list(chosen)
    for variable in ("CC", "CXX")[not only_c :]:
        if not words:
            words, why = settings.words(variable), variable
    if not words:
        words, why = [name for name in ("g++", "clang++", "c++") if settings.which(name)][:1], "PATH"
    if not words:
        raise ToolchainError("no C++ compiler was found. Install g++ or clang++, or set CXX to one.")
    if why in ("CC", "CXX") and settings.which(settings.get(why)):  # One path with spaces in it.
        words = [settings.get(why)]
    if not (program := settings.which(words[0])):
        raise ToolchainError(f"{why} names {words[0]!r}, which is not a program that can be run.")
    command = (program, *(absolute(word) if "/" in word and word[0] != "-" else word for word in words[1:]))
    scripts, environment = wrapper_facts(command, settings)
    question = ["host", command, scripts, environment, [settings.get(name) for name in VARIABLES]]
    found = cached_probe(question, lambda: _probe(command, scripts, settings, why))
    return Compiler(command, why, **found)


def wrapper_facts(command: Sequence[str], settings: Settings) -> tuple[list[str], dict[str, str]]:
    """The scripts that a command goes through, and what besides their content decides what they run."""
    scripts: list[str] = []
    environment = {"PATH": ":".join(settings.search_path)}
    pending = [path for path in map(settings.which, command) if path]
    while pending and len(scripts) < 16:
        path = pending.pop()
        try:
            with open(path, "rb") as file:
                text = os.fsdecode(file.read(1 << 16)) if file.read(2) == b"#!" else ""
        except OSError:
            continue
        if text and path not in scripts:
            scripts.append(path)
            environment |= {name: settings.get(name) for name in re.findall(r"\$\{?([A-Za-z_]\w*)", text)}
            passing_on = " ".join(line for line in text.splitlines() if re.search(r"\$\{?[@*]", line))
            words = re.findall(r"(?<![\w}])/[\w.+/-]+", text.partition("\n")[2]) + re.findall(r"[\w.+-]+", passing_on)
            pending += filter(None, map(settings.which, dict.fromkeys(words)))
    return scripts, environment


def wrapper_identity(command: Sequence[str], settings: Settings) -> list[object]:
    """The command's flags and its scripts' variables. They go in the key of a compiler that cannot list its flags."""
    _, environment = wrapper_facts(command, settings)
    return [flags_of(command), {name: value for name, value in environment.items() if name != "PATH"}]


def flags_of(command: Sequence[str]) -> list[str]:
    """The words that follow the programs of a command such as `ccache g++ -D FAST`."""
    return list(itertools.dropwhile(lambda word: not word.startswith(("-", "@")), command))


def watched_on_path(names: Sequence[str], settings: Settings) -> list[str]:
    """Where a program of one of these names would take over if it appeared."""
    return [os.path.join(folder, name) for name in dict.fromkeys(names) for folder in settings.search_path]


def _probe(
    command: Sequence[str], scripts: list[str], settings: Settings, why: str
) -> tuple[dict[str, Any], list[str]]:
    """-### makes the real compiler list the programs that it would run, whatever stands in front of it."""
    import shlex

    from kilnjit._system import processes

    patient = settings._replace(timeout=min(settings.timeout, _PROBE_SECONDS), print_commands=False)
    finished = processes.run([*command, "-###", "-shared", "-x", "c", os.devnull], patient)
    said = finished.errors + finished.output
    version = re.search(r"\b(gcc|clang) version (\S+)", said)
    if finished.status or not version:
        raise ToolchainError(
            f"{why} leads to {shlex.join(command)}, which does not answer as g++ or clang++ does "
            f"(status {finished.status}): {said.strip()[-500:] or 'no output'}"
        )
    steps = [shlex.split(line) for line in said.splitlines() if re.match(r' ["/\w]', line)]
    names = [*command, *re.findall(r"^COLLECT_GCC=(.*)", said, re.M), *(step[0] for step in steps), "ld"]
    programs = list(dict.fromkeys([*scripts, *filter(None, map(settings.which, names))]))
    # These include the flags that a wrapper adds. Those of -march=native have been spelled out for this processor.
    flags = [word for step in steps for word in step[1:] if not re.search(_TEMPORARY_FILE, word)]
    native = any("=native" in text for text in (said, *command, *(_text(path) for path in scripts)))
    facts = [sorted({file_state.digest_file(path) for path in programs}), version[0], flags]
    answer = {"family": version[1], "version": version[2], "identity": digest_of(facts)[:16], "native": native}
    answer["files"] = programs
    return answer, [*programs, *watched_on_path([os.path.basename(name) for name in names if name[0] != "-"], settings)]


def _text(path: str) -> str:
    with open(path, errors="replace") as file:
        return file.read(1 << 16)
