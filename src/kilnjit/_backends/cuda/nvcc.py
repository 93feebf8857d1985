"""nvcc's command lines.

nvcc splits its options at commas and then hands them to a shell. So it is given only plain words: folders come by
their links, and anything else goes to the host compiler, quoted.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator

from kilnjit._backends.cuda import targets
from kilnjit._backends.cuda.tools import NVCC_VARIABLES, TOOLKIT_LINK, Nvcc
from kilnjit._backends.host import compiler as host
from kilnjit._backends.toolchain import PACKAGE_LINK, PACKAGE_LINKS, Toolchain
from kilnjit._backends.workspace import Workspace
from kilnjit._recipe.recipe import TEXT_FOLDER, Recipe, Source
from kilnjit._system import processes
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError, CompileError


def is_plain(word: str) -> bool:
    return bool(re.fullmatch(r"[\w@%+=:./-]*", word, re.A))


def for_host(words: Iterable[str]) -> list[str]:
    return ["-Xcompiler=" + re.sub(r'[\\,"]', r"\\\g<0>", shlex.quote(word)) for word in words]


def for_linker(flags: Iterable[str]) -> Iterator[str]:
    """A host compiler's link flags, for nvcc."""
    for flag in flags:
        yield from [flag] if is_plain(flag) and re.match(r"-[lL]|[^-]|-shared$", flag) else for_host([flag])


def _own(flags: Iterable[str]) -> Iterator[str]:
    rest = iter(flags)
    for flag in rest:
        if re.match(r"-ccbin|--compiler-bindir", flag):  # The toolchain has taken this.
            if "=" not in flag:
                next(rest, None)
        elif flag in ("-iquote", "-idirafter", "-imacros"):
            yield from for_host([flag, next(rest, "")])
        elif re.match(r"-[DI]", flag) and not is_plain(flag):
            yield from for_host([flag])
        elif re.search(r"[`$;&|<>\n]", flag):
            raise ArgumentError(f"the flag {flag!r} has characters that nvcc would hand to a shell.")
        else:
            yield flag


def flags(recipe: Recipe, nvcc: Nvcc, given: Iterable[str], host_given: Iterable[str]) -> list[str]:
    """`given` and `host_given` are the recipe's flags, with their paths spelled as this command needs them."""
    own = list(_own(given))
    lto = "lto" in recipe.features and recipe.kind not in ("cubin", "ptx")  # One unit's kernels are already whole.
    defaults = {r"--?std\b": f"-std={recipe.std.replace('gnu', 'c') or 'c++17'}", r"-O\d|--optimize": "-O3"}
    return [
        *targets.gencodes(recipe.target, lto),
        *(flag for pattern, flag in defaults.items() if not any(re.match(pattern, word) for word in own)),
        *["--use_fast_math"] * ("fast_math" in recipe.features),
        *["-lineinfo"] * recipe.has_line_info,
        *["-g"] * ("debug" in recipe.features),
        *own,
        *for_host([*host.code_flags(recipe, nvcc.host), *host_given]),
    ]


def start(recipe: Recipe, nvcc: Nvcc, workspace: Workspace) -> list[str]:
    """A command in the workspace, up to its mode, inputs and output."""
    command = list(nvcc.command)
    if command == [f"{nvcc.root}/bin/nvcc"] and not is_plain(nvcc.root):
        command = [f"{TOOLKIT_LINK}/bin/nvcc"]
    compiler = nvcc.host.command[0]
    if len(nvcc.host.command) > 1 or not is_plain(compiler):  # -ccbin takes one plain word; see launcher.c.
        name = "clang++" if nvcc.host.family == "clang" else "g++"
        workspace.write(f"{name}.command", b"".join(os.fsencode(word) + b"\0" for word in nvcc.host.command))
        if not os.path.lexists(workspace.real(name)):
            os.symlink(processes.LAUNCHER, workspace.real(name))
        compiler = f"./{name}"
    given = (
        workspace.spell(flag, is_plain) for flag in (f"-I{PACKAGE_LINK}/include", *recipe.preprocessor, *recipe.flags)
    )
    return [*command, "-ccbin", compiler, *flags(recipe, nvcc, given, map(workspace.spell, recipe.host_flags))]


def predefined_macros(recipe: Recipe, nvcc: Nvcc, settings: Settings) -> list[str]:
    """For the recipe's target, and with every header for which NVRTC has a stand-in."""
    folder = os.path.join(os.path.dirname(__file__), "nvrtc", "stdlib")
    headers = [name for name in sorted(os.listdir(folder)) if not re.match(r"kilnjit|integers|README", name)]
    bare = Recipe("cuda", "cubin", (), target=recipe.target, std="c++20")
    toolchain = Toolchain(str(nvcc), {}, {TOOLKIT_LINK: nvcc.root, **PACKAGE_LINKS}, nvcc)
    source = Source(f"{TEXT_FOLDER}/macros.cu", "cuda", "".join(f"#include <{name}>\n" for name in headers).encode())
    quiet = settings._replace(keep=None, print_commands=False)
    with Workspace(bare._replace(sources=(source,)), toolchain, quiet) as workspace:
        listing = workspace.run(
            [*start(bare, nvcc, workspace), "-E", "-Xcompiler=-dM", source.path], NVCC_VARIABLES
        ).output
    names = re.findall(r"^#define (\w+)", listing, re.M)
    if "__CUDACC__" not in names:
        raise CompileError(f"{nvcc} did not list its macros when it was given -Xcompiler=-dM.")
    return names
