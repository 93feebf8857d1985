"""Finds the CANN toolkit, bisheng and PTO's headers; or, for the simulator, a host compiler."""

import os
import re
from typing import Any, NamedTuple

from kilnjit._backends import toolchain
from kilnjit._backends.ascend.targets import SIMULATOR
from kilnjit._backends.ascend.toolkits import toolkit_roots
from kilnjit._backends.host import toolchain as host
from kilnjit._backends.toolchain import ProbeCache, Toolchain
from kilnjit._recipe.recipe import LINK_PREFIX, Recipe
from kilnjit._system import file_state
from kilnjit._system.hashing import digest_of
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError

PTO_LINK = f"{LINK_PREFIX}pto"
_BISHENG_FOLDERS = (
    f"{os.uname().machine}-linux/ccec_compiler/bin",
    "compiler/ccec_compiler/bin",
    "tools/bisheng_compiler/bin",
    "bin",
)
_OLDEST_FOR_SIMULATOR = {"gcc": 12, "clang": 15}  # The first with _Float16 on x86-64.
_NO_PTO = "PTO's headers were not found. Set PTO_LIB_PATH to the folder that has include/pto/pto-inst.hpp."


class Bisheng(NamedTuple):
    path: str
    why: str
    version: str
    identity: str
    files: list[str]

    def __str__(self) -> str:
        return f"bisheng {self.version}".strip()


# The simulator is built with a host compiler.
AscendCompiler = Bisheng | host.Compiler


def find_toolchain(recipe: Recipe, settings: Settings, cached_probe: ProbeCache) -> Toolchain[AscendCompiler]:
    if recipe.compiler in ("nvrtc", "nvcc"):
        raise ToolchainError(f"compiler={recipe.compiler!r} cannot build Ascend source.")
    pto = find_pto(settings)
    uses_pto = any(re.search(rb'#\s*include\s*[<"]pto/', source.text) for source in recipe.sources)
    own_folders = any(flag.startswith(("-I", "-isystem")) for flag in (*recipe.preprocessor, *recipe.flags))
    if not pto and (recipe.target == SIMULATOR or uses_pto) and not own_folders:
        raise ToolchainError(_NO_PTO)
    links = {**toolchain.PACKAGE_LINKS, **({PTO_LINK: pto} if pto else {})}
    if recipe.target == SIMULATOR:
        found = host.find_toolchain(recipe, settings, cached_probe)
        if int(re.split(r"\D", found.tools.version)[0]) < _OLDEST_FOR_SIMULATOR[found.tools.family]:
            raise ToolchainError(f"the simulator needs g++ 12, clang 15 or later, but CXX is {found.name}.")
        return Toolchain(found.name, found.identity | {"PTO": str(bool(pto))}, links, found.tools, found.files)
    if uses_pto and recipe.target == ("dav-2002",):
        raise ToolchainError("PTO has no back end for Ascend310P (dav-2002).")
    bisheng = find_bisheng(settings, cached_probe, recipe.compiler)
    identity = {"compiler": f"{bisheng} ({bisheng.identity})", "PTO": str(bool(pto)), **host.shared_identity(settings)}
    return Toolchain(str(bisheng), identity, links, bisheng, bisheng.files)


def find_pto(settings: Settings) -> str | None:
    """The folder above `include/pto`."""
    if named := settings.get("PTO_LIB_PATH"):
        if not os.path.isfile(f"{named}/include/pto/pto-inst.hpp"):
            raise ToolchainError(f"PTO_LIB_PATH is {named}, which has no include/pto/pto-inst.hpp.")
        return os.path.abspath(named)
    return next((root for root in toolkit_roots(settings) if os.path.isfile(f"{root}/include/pto/pto-inst.hpp")), None)


def find_bisheng(settings: Settings, cached_probe: ProbeCache, choice: str = "auto") -> Bisheng:
    roots = toolkit_roots(settings)
    places = [("bisheng", "PATH")] if choice == "auto" else [(choice, "compiler=")]
    for root in roots if choice == "auto" else ():
        places += ((f"{root}/{folder}/bisheng", root) for folder in _BISHENG_FOLDERS)
    for name, why in places:
        if path := settings.which(name):
            scripts, environment = host.wrapper_facts([path], settings)
            found = cached_probe(["bisheng", path, scripts, environment], lambda: _probe(path, scripts, settings))  # noqa: B023
            return Bisheng(path, why, **found)
    if choice != "auto":
        raise ToolchainError(f"compiler= names {choice!r}, which is not a program that can be run.")
    raise ToolchainError(
        "bisheng was not found. Install the CANN toolkit and set ASCEND_HOME_PATH, or simulate with arch='sim'."
    )


def _probe(path: str, scripts: list[str], settings: Settings) -> tuple[dict[str, Any], list[str]]:
    from kilnjit._system import processes

    quiet = settings._replace(timeout=min(settings.timeout, 120), print_commands=False)
    said = processes.run([path, "--version"], quiet).output
    # As clang does, it says where the real program is, whatever stands in front of it.
    folders = [os.path.dirname(os.path.realpath(path)), *re.findall(r"^InstalledDir: (.*)", said, re.M)]
    programs = [path, *scripts, *(f"{folder}/{name}" for folder in folders for name in ("bisheng", "ccec", "ld.lld"))]
    version = re.search(r"version (\S+)", said)
    contents = sorted({*map(file_state.digest_file, programs)})
    identity = digest_of([contents, re.sub(r"InstalledDir: .*", "", said), host.wrapper_identity([path], settings)])
    return {"version": version[1] if version else "", "identity": identity[:16], "files": programs}, programs
