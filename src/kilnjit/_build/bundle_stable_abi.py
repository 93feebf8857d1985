"""Decides whether a bundled extension that was built with one torch can be loaded under another.

torch's stable interface (torch/csrc/stable) is a set of C functions that later versions keep. An extension that imports
nothing else from torch runs on those versions unchanged.
"""

import contextlib
import mmap
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from kilnjit import _toolchains
from kilnjit._cpp.demangling import readable
from kilnjit._model.formats.bundle import BundleEntry
from kilnjit._model.recipe import Framework, Recipe
from kilnjit._model.torch_install import TORCH_LINK
from kilnjit._system.elf import Elf
from kilnjit._system.symbol_tables import SymbolTable

_FIRST_STABLE_RELEASE = (2, 9, 0)
# Matches the text that `torch_install.localise` makes: "torch 2.11.0+cu130 (70d99e998b49, C++11 ABI 1) on cpython-311".
_DESCRIPTION = r"torch (?P<version>(?P<number>\d+\.\d+\.\d+)(?P<stage>[^+ ]*)\+?(?P<build>\S*)) \(\w*, (?P<abi>.+)"
# kilnjit passes these macros only to the versions of torch that need them.
_PYBIND11_MACRO = r"\n-DPYBIND11_(COMPILER_TYPE|STDLIB|BUILD_ABI)=.*"
_PREPROCESSOR_FACT = "defines and include folders"

_STABLE_FUNCTION = r"(aoti_)?torch_\w+"
_TORCH_NAMESPACE = r"\b(at|c10|c10d|caffe2|torch)::"
# Matches the demangled names of the C++ runtime. torch's libraries export copies of some of them.
_CPP_RUNTIME = r"\b(std|__gnu_cxx|__cxxabiv1)::|^(operator new|operator delete|__cxa_)"


class TorchVersion(NamedTuple):
    text: str  # Such as "2.11.0+cu130".
    number: tuple[int, ...]
    is_release: bool  # False for a nightly build, or one from source.
    toolkit: str  # The device toolkit and its major version, such as "cu13". It is empty if the version does not say.
    abi: str  # The ABIs of C++ and of Python.


def differ_only_in_torch(bundled: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    """Say whether two recipes' facts describe the same extension, built with two different versions of torch."""
    has_other_torch = "framework" in bundled and bundled["framework"] != wanted["framework"]
    return has_other_torch and _without_torch(bundled) == _without_torch(wanted)


def torches_newest_first(entries: Sequence[BundleEntry]) -> list[str]:
    """Return the description of each torch that built one of the entries. Below, `built_with` is one of these."""

    def number(description: str) -> tuple[int, ...]:
        version = _parse(description)
        return version.number if version else ()

    descriptions = dict.fromkeys(entry.facts["framework"] for entry in entries)
    return sorted(descriptions, key=number, reverse=True)


def why_incompatible(built_with: str, recipe: Recipe) -> str:
    """Say why not even a stable extension from that torch can serve the recipe's torch, or return ""."""
    assert recipe.framework
    built = _parse(built_with)
    running = _parse(recipe.framework.abi)
    if not built or not running or built.abi != running.abi:
        return f"has it only for {built_with}, but this is {recipe.framework.abi}"
    only_for = f"has it only for torch {built.text}"
    if running.number <= built.number:
        return f"{only_for}, and torch {running.text} is not a later version"
    if not built.is_release or built.number < _FIRST_STABLE_RELEASE:
        return f"{only_for}, and only the releases from 2.9 on have a stable interface"
    # The extension and torch exchange streams and other handles, so they must use the same runtime library.
    uses_toolkit = _toolchains.get(recipe.backend).has_targets
    if uses_toolkit and (not built.toolkit or built.toolkit != running.toolkit):
        return f"{only_for}, and torch {running.text} may use another major version of the device's toolkit"
    return ""


def why_unstable(built_with: str, binary: bytes, recipe: Recipe) -> str:
    """Say how the binary depends on the torch that built it, or return "" if it uses only the stable interface."""
    assert recipe.framework
    built = _parse(built_with)
    assert built
    only_for = f"has it only for torch {built.text}"
    imports = SymbolTable(Elf(binary), ".dynsym").undefined()
    stable = [name for name in imports if re.fullmatch(_STABLE_FUNCTION, name)]
    others = [name for name in imports if name not in stable]
    with _symbols_of_torch(recipe.framework) as tables:
        for name in others:
            if _belongs_to_torch(name, tables):
                return f"{only_for}, since it uses {readable(name)}, which is not in torch's stable interface"
        for name in stable:
            if not _is_exported(name, tables):
                return f"{only_for}, since it uses {name}, which this torch lacks"
    # With no import from torch, the binary shows nothing: all that it uses of torch's headers may have been inlined.
    if not stable:
        return f"{only_for}, since it does not use torch's stable interface"
    return ""


def _parse(description: str) -> TorchVersion | None:
    match = re.fullmatch(_DESCRIPTION, description)
    if not match:
        return None
    number = tuple(map(int, match["number"].split(".")))
    toolkit = re.fullmatch(r"([a-z]+\d+)\d", match["build"])  # The last digit is the minor version.
    return TorchVersion(match["version"], number, not match["stage"], toolkit[1] if toolkit else "", match["abi"])


def _without_torch(facts: Mapping[str, str]) -> dict[str, str]:
    """Remove the facts that follow from torch's version. "standard" is one: a user's own -std= is among the flags."""
    kept = {name: fact for name, fact in facts.items() if name not in ("framework", "standard")}
    kept[_PREPROCESSOR_FACT] = re.sub(_PYBIND11_MACRO, "", facts.get(_PREPROCESSOR_FACT, ""))
    return kept


def _belongs_to_torch(symbol: str, tables: Sequence[SymbolTable]) -> bool:
    name = readable(symbol)
    # Go by the name first, because the installed torch may no longer have the symbol.
    if re.search(_TORCH_NAMESPACE, name):
        return True
    without_parameters = name.partition("(")[0]
    if re.search(_CPP_RUNTIME, without_parameters):
        return False
    return _is_exported(symbol, tables)


def _is_exported(symbol: str, tables: Sequence[SymbolTable]) -> bool:
    entries = (table.find(symbol) for table in tables)
    return any(entry and entry.section_index for entry in entries)


@contextlib.contextmanager
def _symbols_of_torch(framework: Framework) -> Iterator[list[SymbolTable]]:
    """Yield the symbol tables of the installed torch's libraries. The files are large, so map them and do not read."""
    folder = dict(framework.links)[TORCH_LINK]
    names = [flag.removeprefix("-l") for flag in framework.link_flags if flag.startswith("-l")]
    with contextlib.ExitStack() as cleanup:
        tables = []
        for name in names:
            # A library that cannot be read exports nothing, so an extension that needs it is a miss.
            with contextlib.suppress(OSError), open(f"{folder}/lib/lib{name}.so", "rb") as file:
                data = cleanup.enter_context(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                tables.append(SymbolTable(Elf(cast(bytes, data)), ".dynsym"))
        yield tables
