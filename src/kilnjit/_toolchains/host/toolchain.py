"""Finds the C and C++ compilers, and identifies the real programs behind any wrapper scripts."""

import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kilnjit._model.recipe import Recipe
from kilnjit._system import file_state, package
from kilnjit._system.hashing import digest_of
from kilnjit._system.paths import absolute
from kilnjit._system.settings import Settings
from kilnjit._toolchains.host import wrappers
from kilnjit._toolchains.toolchain import PACKAGE_LINKS, ProbeCache, Toolchain
from kilnjit.errors import ToolchainError

# These environment variables change what a compiler writes, or which programs it runs.
_FOLDER_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
VARIABLES = ("COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS", "SOURCE_DATE_EPOCH", "LD_RUN_PATH")
_PROBE_SECONDS = 120.0

# Matches "/tmp/ccAb12Cd.s" and "/tmp/null-1a2b3c.o". g++ and clang give such files a new name in each run.
_TEMPORARY_FILE = r"/(cc|null-)\w{6}\.(s|o|res)$"
_LISTED_COMMAND = r' ["/\w]'  # In the output of -###, each command's line starts with one space.
# Matches the model and feature lines of /proc/cpuinfo, on x86 and on Arm.
_PROCESSOR_LINE = r"^(?:vendor_id|cpu family|model|flags|Features|CPU (?:implementer|part))\s*:.*"
_LISTED_LIBRARY = r"(?m)=> (/.*) \(0x"  # Captures the path in ldd's "libz.so.1 => /lib/libz.so.1 (0x7f00)".
# libc is left out of a compiler's identity: system updates often change libc without changing the compiler's output.
_C_LIBRARY = r"/(lib(c|m|dl|rt|pthread|util)\.so|ld-linux)[^/]*$"


class Compiler(NamedTuple):
    command: tuple[str, ...]
    why: str  # Where the command came from, such as "CXX" or "PATH".
    brand: str  # "gcc" or "clang".
    version: str
    identity: str
    native: bool  # True if a wrapper asks for this CPU's instructions, as -march=native does.
    files: list[str]  # The programs and scripts that are hashed into `identity`.

    def __str__(self) -> str:
        return f"{self.brand} {self.version}"


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[Compiler]:
    if recipe.compiler in ("nvrtc", "nvcc"):
        raise ToolchainError(f"compiler={recipe.compiler!r} needs CUDA source. Use a .cu file, or lang='cuda'.")
    chosen = [] if recipe.compiler == "auto" else [recipe.compiler]
    only_c = all(source.lang == "c" for source in recipe.sources)
    if recipe.framework and not chosen:
        compiler = find_for_torch(settings, cached_probe)
    else:
        compiler = find_compiler(settings, cached_probe, chosen, "compiler=", only_c)
    return Toolchain(str(compiler), identity(compiler, recipe, settings), PACKAGE_LINKS, compiler, compiler.files)


def identity(compiler: Compiler, recipe: Recipe, settings: Settings) -> dict[str, str]:
    """Return the facts about the compiler and its environment that become part of the cache key."""
    facts = {"compiler": f"{compiler} ({compiler.identity})", **shared_identity(settings)}
    facts |= {name: settings.get(name) for name in VARIABLES if settings.get(name)}
    if compiler.native or any(flag.endswith("=native") for flag in (*recipe.flags, *recipe.host_flags)):
        facts["processor"] = processor()
    # A flag may select a linker from PATH. The cache does not track PATH searches, so put the linker in the cache key.
    words = (*compiler.command, *recipe.flags, *recipe.host_flags, *recipe.cpp_flags, *recipe.link_flags)
    linker_flags = [word for word in words if word.startswith(("-fuse-ld=", "--ld-path="))]
    if linker_flags:
        linker = linker_flags[-1].partition("=")[2]
        program = settings.which(f"ld.{linker}") or settings.which(linker)
        facts["linker"] = file_state.digest_file(program) if program else ""
    return facts


def shared_identity(settings: Settings) -> dict[str, str]:
    """Return the facts of the cache key that do not depend on which compiler is used."""
    folders = {name: "\n".join(settings.folders(name)) for name in _FOLDER_VARIABLES if settings.get(name)}
    return {"kilnjit": package.VERSION, "machine": os.uname().machine, **folders}


def processor() -> str:
    with open("/proc/cpuinfo") as file:
        first_processor = file.read(1 << 14).partition("\n\n")[0]
    return digest_of(re.findall(_PROCESSOR_LINE, first_processor, re.M))


def find_compiler(
    settings: Settings, cached_probe: ProbeCache, chosen: Sequence[str], why: str, only_c: bool = False
) -> Compiler:
    """Return the compiler that `chosen` names, or else the default one. `why` says where `chosen` came from."""
    words = list(chosen)
    if not words:
        words, why = _default_command(settings, only_c)
    program = program_named(words[0], why, settings)
    arguments = [_absolute_if_path(word) for word in words[1:]]
    command = (program, *arguments)
    wrapped = wrappers.read(command, settings)
    question = ["host", wrapped.question(settings), [settings.get(name) for name in (*VARIABLES, "LD_LIBRARY_PATH")]]
    found = cached_probe(question, lambda: _probe(wrapped, settings, why))
    return Compiler(command, why, **found)


def find_for_torch(settings: Settings, cached_probe: ProbeCache) -> Compiler:
    """Return the compiler that torch would use: $CXX, or else `c++`, which is usually a link to g++."""
    default = settings.which("c++")
    gcc = settings.which("g++")
    is_another = default and gcc and not os.path.samefile(default, gcc)
    chosen = ["c++"] if is_another and not settings.get("CXX") else []
    return find_compiler(settings, cached_probe, chosen, "PATH")


def program_named(name: str, why: str, settings: Settings) -> str:
    """Look up a program that the user has named. `why` is the option or variable to mention in an error."""
    program = settings.which(name)
    if not program:
        raise ToolchainError(f"{why} names {name!r}, which is not a program that can be run.")
    return program


def command_in(variable: str, settings: Settings) -> list[str]:
    """Split a variable such as CXX into words. A value that names a program is kept whole, even with spaces."""
    value = settings.get(variable)
    return [value] if value and settings.which(value) else settings.words(variable)


def _default_command(settings: Settings, only_c: bool) -> tuple[list[str], str]:
    """Return the default command and its origin: "CC", "CXX", or "PATH" if neither variable is set.

    $CC is used only for C. A C++ compiler is the fallback, because it compiles C too.
    """
    variables = ("CC", "CXX") if only_c else ("CXX",)
    for variable in variables:
        if words := command_in(variable, settings):
            return words, variable
    for name in ("g++", "clang++", "c++"):
        if settings.which(name):
            return [name], "PATH"
    raise ToolchainError("no C++ compiler was found. Install g++ or clang++, or set CXX to one.")


def _absolute_if_path(word: str) -> str:
    is_path = "/" in word and not word.startswith("-")
    return absolute(word) if is_path else word


def for_probe(settings: Settings) -> Settings:
    return settings._replace(timeout=min(settings.timeout, _PROBE_SECONDS), print_commands=False)


def shared_libraries(programs: Sequence[str], settings: Settings) -> list[str]:
    """Return the programs' shared libraries, such as libLLVM. They load before kilnjit's logging of reads begins."""
    from kilnjit._system import processes

    ldd = settings.which("ldd") or settings.which("/usr/bin/ldd")
    if not ldd:
        return []
    listing = processes.run([ldd, *filter(os.path.isfile, programs)], settings, env={"LD_PRELOAD": None}).output
    return sorted({path for path in re.findall(_LISTED_LIBRARY, listing) if not re.search(_C_LIBRARY, path)})


def watched_on_path(names: Sequence[str], settings: Settings) -> list[str]:
    """Return every path on PATH at which a newly installed program could shadow one of the named programs."""
    return [os.path.join(folder, name) for name in dict.fromkeys(names) for folder in settings.search_path]


def _probe(wrapped: wrappers.Wrappers, settings: Settings, why: str) -> tuple[dict[str, Any], list[str]]:
    """Run a compiler to identify it. Return the fields for Compiler, and the files that those fields depend on.

    With -###, the real compiler lists the commands that it would run, even when it is called through wrappers.
    """
    import shlex

    from kilnjit._system import processes

    command = wrapped.command
    probe_settings = for_probe(settings)
    finished = processes.run([*command, "-###", "-shared", "-x", "c", os.devnull], probe_settings)
    listing = finished.errors + finished.output
    version = re.search(r"\b(gcc|clang) version (\S+)", listing)
    if finished.status or not version:
        raise ToolchainError(
            f"{why} leads to {shlex.join(command)}, which does not answer as g++ or clang++ does "
            f"(status {finished.status}): {listing.strip()[-500:] or 'no output'}"
        )
    steps = [shlex.split(line) for line in listing.splitlines() if re.match(_LISTED_COMMAND, line)]
    drivers = re.findall(r"^COLLECT_GCC=(.*)", listing, re.M)
    step_programs = [step[0] for step in steps]
    names = [*command, *drivers, *step_programs, "ld"]
    programs = list(dict.fromkeys([*wrapped.scripts, *wrappers.find_programs(names, settings)]))
    libraries = shared_libraries(programs, probe_settings)

    # The listed flags include any that a wrapper adds, and -march=native is already expanded for this processor.
    flags = []
    for step in steps:
        flags += [word for word in step[1:] if not re.search(_TEMPORARY_FILE, word)]
    program_digests = sorted({file_state.digest_file(path) for path in (*programs, *libraries)})
    answer = {
        "brand": version[1],
        "version": version[2],
        "identity": digest_of([program_digests, version[0], flags])[:16],
        "native": any("=native" in text for text in (listing, *command, *wrapped.scripts.values())),
        "files": programs,
    }
    program_names = [os.path.basename(name) for name in names if name[0] != "-"]
    return answer, [*programs, *libraries, *watched_on_path(program_names, settings)]
