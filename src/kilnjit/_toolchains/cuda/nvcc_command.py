"""Builds nvcc's command lines.

nvcc splits its options at commas and passes them through a shell, so only *plain* words, which need no quoting, are
safe. Folders are therefore reached through plainly named symlinks. Other unsafe words go, quoted, through -Xcompiler.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from kilnjit._model.recipe import TEXT_FOLDER, VERBATIM, Recipe, Source
from kilnjit._system import processes
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import targets, torch_variables
from kilnjit._toolchains.cuda.tools import NVCC_VARIABLES, TOOLKIT_LINK, WHEEL_LINK, Nvcc
from kilnjit._toolchains.host import compiler as host
from kilnjit._toolchains.host import shareable
from kilnjit._toolchains.toolchain import PACKAGE_LINK, PACKAGE_LINKS, Toolchain
from kilnjit._toolchains.workspace import Workspace
from kilnjit.errors import ArgumentError, CompileError

# nvcc itself understands link arguments such as -lm, -Llib, libx.a and -shared.
_LINK_FLAG_OF_NVCC = r"-[lL]|[^-]|-shared$"
_SHELL_CHARACTERS = r"[`$;&|<>\n]"


def prefix(recipe: Recipe, nvcc: Nvcc, workspace: Workspace) -> list[str]:
    """Return the start of a command to run in the workspace. The caller adds the mode, the inputs and the output."""
    command = list(nvcc.command)
    if command == [f"{nvcc.root}/bin/nvcc"] and not is_plain(nvcc.root):
        command = [f"{TOOLKIT_LINK}/bin/nvcc"]
    host_compiler = _host_compiler_word(nvcc, workspace)
    given = [workspace.spell(flag, is_plain) for flag in given_flags(recipe, nvcc)]
    host_given = [workspace.spell(flag) for flag in recipe.host_flags]
    return [*command, "-ccbin", host_compiler, *flags(recipe, nvcc, given, host_given)]


def given_flags(recipe: Recipe, nvcc: Nvcc) -> list[str]:
    """Return the recipe's flags, with kilnjit's include folder first, and the folders of NVIDIA's wheels last."""
    if VERBATIM in recipe.modes:
        return list(recipe.flags)
    preprocessor = torch_variables.with_system_folders(recipe.preprocessor, nvcc.extra_includes)
    given = [f"-I{PACKAGE_LINK}/include", *preprocessor, *recipe.flags]
    return given + wheel_include_flags(nvcc)


def wheel_include_flags(nvcc: Nvcc) -> list[str]:
    return [word for index in range(len(nvcc.wheel_roots)) for word in ("-idirafter", f"{WHEEL_LINK}{index}/include")]


def flags(recipe: Recipe, nvcc: Nvcc, given: Iterable[str], host_given: Iterable[str]) -> list[str]:
    """Return nvcc's flags for the recipe.

    `given` and `host_given` are the recipe's nvcc flags and host flags, with paths already rewritten by the caller.
    """
    if VERBATIM in recipe.modes:
        return [*given, *for_host(host.code_flags(recipe, nvcc.host))]
    user_flags = list(_safe_flags(given))
    # A cubin or PTX comes from a single unit, so it gains nothing from link-time optimisation.
    lto = "lto" in recipe.features and recipe.kind not in ("cubin", "ptx")
    result = targets.gencodes(recipe.target, lto)
    if not any(re.match(r"--?std\b", flag) for flag in user_flags):
        result.append(standard_flag(recipe))
    elif recipe.is_extension and not any(flag.startswith("-std=") for flag in user_flags):
        # torch recognises only "-std=". If the user wrote "--std", torch appends its own flag, so we do the same.
        user_flags.append(standard_flag(recipe))
    # nvcc's -O affects only host code. Like torch, omit it for a torch extension, which saves seconds of build time.
    is_plain_extension = recipe.is_extension and not recipe.features
    if not is_plain_extension and not any(re.match(r"-O\d|--optimize", flag) for flag in user_flags):
        result.append("-O3")
    if "fast_math" in recipe.features:
        result.append("--use_fast_math")
    if recipe.has_line_info:
        result.append("-lineinfo")
    if "debug" in recipe.features:
        result.append("-g")
    # FAR_FLAGS select 64-bit addresses, with which host code can reach another binary's variables. Add them up front:
    # they barely slow code that launches kernels, and adding them later would take a recompile of several seconds.
    far_flags = shareable.FAR_FLAGS if shareable.applies_to(recipe) else []
    return [*result, *user_flags, *for_host([*host.code_flags(recipe, nvcc.host), *far_flags, *host_given])]


def device_binary_flags(recipe: Recipe) -> list[str]:
    """Return -cubin if one cubin is enough. Otherwise ask for an uncompressed fatbin, which kilnjit can read."""
    return ["-fatbin", "--no-compress"] if targets.needs_fatbin(recipe.target) else ["-cubin"]


def standard_flag(recipe: Recipe) -> str:
    """Return the -std flag for nvcc or NVRTC, which do not know the GNU dialects."""
    standard = recipe.std.replace("gnu", "c") or "c++17"
    return f"-std={standard}"


def for_host(words: Iterable[str]) -> list[str]:
    """Return flags that pass each word through nvcc to the host compiler, unchanged."""
    # The quotes are for the shell. The backslashes before \ , and " are for nvcc.
    return ["-Xcompiler=" + re.sub(r'[\\,"]', r"\\\g<0>", shlex.quote(word)) for word in words]


def for_linker(flags: Iterable[str]) -> Iterator[str]:
    """Yield a host compiler's link flags in the form that nvcc takes."""
    for flag in flags:
        if is_plain(flag) and re.match(_LINK_FLAG_OF_NVCC, flag):
            yield flag
        else:
            yield from for_host([flag])


def predefined_macros(recipe: Recipe, nvcc: Nvcc, settings: Settings) -> list[str]:
    """Return the macros that nvcc defines for the recipe's target, after including each header in nvrtc/stdlib."""
    folder = os.path.join(os.path.dirname(__file__), "nvrtc", "stdlib")
    headers = [name for name in sorted(os.listdir(folder)) if not name.startswith(("kilnjit", "integers", "README"))]
    text = "".join(f"#include <{name}>\n" for name in headers)
    source = Source(f"{TEXT_FOLDER}/macros.cu", "cuda", text.encode())
    bare = Recipe("cuda", "cubin", (), target=recipe.target, std="c++20")
    toolchain = Toolchain(str(nvcc), {}, {TOOLKIT_LINK: nvcc.root, **PACKAGE_LINKS}, nvcc)
    quiet = settings._replace(keep=None, print_commands=False)
    with Workspace(bare._replace(sources=(source,)), toolchain, quiet) as workspace:
        command = [*prefix(bare, nvcc, workspace), "-E", "-Xcompiler=-dM", source.path]
        listing = workspace.run(command, NVCC_VARIABLES).output
    names = re.findall(r"^#define (\w+)", listing, re.M)
    if "__CUDACC__" not in names:
        raise CompileError(f"{nvcc} did not list its macros when it was given -Xcompiler=-dM.")
    return names


def is_plain(word: str) -> bool:
    return bool(re.fullmatch(r"[\w@%+=:./-]*", word, re.A))


def _host_compiler_word(nvcc: Nvcc, workspace: Workspace) -> str:
    """Return the value for -ccbin, which must be one plain word.

    Any other compiler command is saved to a file. -ccbin then names a program (native/tools/launcher.c) that runs it.
    """
    program, *arguments = nvcc.host.command
    if not arguments and is_plain(program):
        return program
    name = "clang++" if nvcc.host.brand == "clang" else "g++"
    workspace.write(f"{name}.command", b"".join(os.fsencode(word) + b"\0" for word in nvcc.host.command))
    if not os.path.lexists(workspace.real(name)):
        os.symlink(processes.LAUNCHER, workspace.real(name))
    return f"./{name}"


def _safe_flags(flags: Iterable[str]) -> Iterator[str]:
    """Yield the user's flags. Forward any that nvcc would reject or mangle to the host compiler."""
    rest = iter(flags)
    for flag in rest:
        if flag.startswith(("-ccbin", "--compiler-bindir")):  # Already used to choose `nvcc.host`.
            if "=" not in flag:
                next(rest, None)
        elif flag in ("-iquote", "-idirafter", "-imacros"):
            yield from for_host([flag, next(rest, "")])
        elif flag in ("-Wall", "-Wextra") or (flag.startswith(("-D", "-I")) and not is_plain(flag)):
            yield from for_host([flag])
        elif re.search(_SHELL_CHARACTERS, flag):
            raise ArgumentError(f"the flag {flag!r} has shell metacharacters, and nvcc would pass them to a shell.")
        else:
            yield flag
