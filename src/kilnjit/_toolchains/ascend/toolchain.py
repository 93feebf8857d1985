"""Finds the headers of PTO (Ascend's tile library) and the compiler: bisheng for an NPU, g++ or clang to simulate."""

import functools
import os
import re
from typing import Any, NamedTuple

from kilnjit._model.recipe import LINK_PREFIX, Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit._toolchains import toolchain
from kilnjit._toolchains.ascend.targets import SIMULATOR
from kilnjit._toolchains.ascend.toolkits import toolkit_roots
from kilnjit._toolchains.host import toolchain as host
from kilnjit._toolchains.host import wrappers
from kilnjit._toolchains.toolchain import ProbeCache, Toolchain
from kilnjit.errors import ToolchainError

PTO_LINK = f"{LINK_PREFIX}pto"
_BISHENG_FOLDERS = (
    f"{os.uname().machine}-linux/ccec_compiler/bin",
    "compiler/ccec_compiler/bin",
    "tools/bisheng_compiler/bin",
    "bin",
)
_OLDEST_FOR_SIMULATOR = {"gcc": 12, "clang": 15}  # The first versions with _Float16 on x86-64.
# PTO's licence does not allow kilnjit to ship the headers, so look for an installed copy.
_PTO_HEADER = "include/pto/pto-inst.hpp"
_NO_PTO = "PTO's headers were not found. Set PTO_LIB_PATH to the folder that has include/pto/pto-inst.hpp."


class Bisheng(NamedTuple):
    path: str
    why: str  # Where it was found: "PATH", "compiler=" or a toolkit's folder.
    version: str
    identity: str
    files: list[str]  # The programs and scripts that are hashed into `identity`.

    def __str__(self) -> str:
        return f"bisheng {self.version}".strip()


# The simulator is built with a host compiler.
AscendCompiler = Bisheng | host.Compiler


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[AscendCompiler]:
    if recipe.compiler in ("nvrtc", "nvcc"):
        raise ToolchainError(f"compiler={recipe.compiler!r} cannot build Ascend source.")
    pto = find_pto(settings)
    uses_pto = any(re.search(rb'#\s*include\s*[<"]pto/', source.text) for source in recipe.sources)
    may_have_own_pto = any(flag.startswith(("-I", "-isystem")) for flag in (*recipe.preprocessor, *recipe.flags))
    if not pto and (recipe.target == SIMULATOR or uses_pto) and not may_have_own_pto:
        raise ToolchainError(_NO_PTO)
    links = dict(toolchain.PACKAGE_LINKS)
    if pto:
        links[PTO_LINK] = pto
    if recipe.target == SIMULATOR:
        found = host.find_toolchain(recipe, settings, cached_probe)
        major_version = int(re.split(r"\D", found.tools.version)[0])
        if major_version < _OLDEST_FOR_SIMULATOR[found.tools.brand]:
            raise ToolchainError(f"the simulator needs g++ 12, clang 15 or later, but CXX is {found.name}.")
        return Toolchain(found.name, found.identity | {"PTO": str(bool(pto))}, links, found.tools, found.files)
    if uses_pto and recipe.target == ("dav-2002",):
        raise ToolchainError("PTO has no back end for Ascend310P (dav-2002).")
    bisheng = find_bisheng(settings, cached_probe, recipe.compiler)
    identity = {"compiler": f"{bisheng} ({bisheng.identity})", "PTO": str(bool(pto)), **host.shared_identity(settings)}
    return Toolchain(str(bisheng), identity, links, bisheng, bisheng.files)


def find_pto(settings: Settings) -> str | None:
    """Return the folder that contains PTO's `include/pto`, or None if PTO is not installed."""
    if named := settings.get("PTO_LIB_PATH"):
        if not os.path.isfile(f"{named}/{_PTO_HEADER}"):
            raise ToolchainError(f"PTO_LIB_PATH is {named}, which has no {_PTO_HEADER}.")
        return os.path.abspath(named)
    return next((root for root in toolkit_roots(settings) if os.path.isfile(f"{root}/{_PTO_HEADER}")), None)


def find_bisheng(settings: Settings, cached_probe: ProbeCache, choice: str = "auto") -> Bisheng:
    """Find bisheng. `choice` is the value of `compiler=`."""
    roots = toolkit_roots(settings)
    if choice == "auto":
        candidates = [("bisheng", "PATH")]
        candidates += [(f"{root}/{folder}/bisheng", root) for root in roots for folder in _BISHENG_FOLDERS]
    else:
        candidates = [(host.program_named(choice, "compiler=", settings), "compiler=")]
    for name, why in candidates:
        if path := settings.which(name):
            wrapped = wrappers.read([path], settings)
            probe = functools.partial(_probe, path, wrapped, settings)
            found = cached_probe(["bisheng", wrapped.question(settings)], probe)
            return Bisheng(path, why, **found)
    raise ToolchainError(
        "bisheng was not found. Install the CANN toolkit and set ASCEND_HOME_PATH, or simulate with arch='sim'."
    )


def _probe(path: str, wrapped: wrappers.Wrappers, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """Run bisheng to identify it. Return fields for Bisheng, and the files that those fields depend on."""
    from kilnjit._system import processes

    quiet = host.for_probe(settings)
    output = processes.run([path, "--version"], quiet).output
    # Like clang, bisheng prints its own folder as "InstalledDir", even when `path` is a wrapper script.
    folders = [os.path.dirname(os.path.realpath(path)), *re.findall(r"^InstalledDir: (.*)", output, re.M)]
    tools = [f"{folder}/{name}" for folder in folders for name in ("bisheng", "ccec", "ld.lld")]
    programs = [path, *wrapped.scripts, *tools]
    programs += host.shared_libraries(programs, quiet)
    version = re.search(r"version (\S+)", output)
    contents = sorted({file_state.digest_file(program) for program in programs})
    output_without_folder = re.sub(r"InstalledDir: .*", "", output)
    identity = digest_of([contents, output_without_folder, wrapped.identity()])
    return {"version": version[1] if version else "", "identity": identity[:16], "files": programs}, programs
