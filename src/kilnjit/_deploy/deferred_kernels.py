"""Lists the recipes of the kernels that binaries have left for their first use."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import json
import re
import urllib.parse
from collections.abc import Iterable, Sequence
from pathlib import Path

from kilnjit import _devices, _toolchains
from kilnjit._build import on_demand
from kilnjit._model.formats import device_text
from kilnjit._model.formats.device_text import DeviceText
from kilnjit._model.formats.record import RecordedKernel
from kilnjit._model.recipe import Recipe
from kilnjit._system.elf import read_elf
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError, LoadError

_SHARED_LIBRARY = r".*\.so[.\d]*"
_NOT_THE_PROJECTS = r"(^|/)(\.[^/]*|site-packages)/"  # A project's folder may hold a virtual environment.
# The id in the symbol of a file-local kernel. It changes if the package is built again with other headers.
_MODULE_ID = r"[0-9a-f]{8}_7_unit_cu_[0-9a-f]{8}"


def texts_in(binary: bytes) -> list[DeviceText]:
    elf = read_elf(binary)
    if not elf:
        return []
    sections = [elf.content(section) for section in elf.sections if section.name == device_text.SECTION]
    return [text for section in sections for text in device_text.all_in(section)]


def of_package(name: str, arches: Sequence[str], settings: Settings) -> list[Recipe]:
    """Return a recipe for all the kernels of each source, for each of `arches` or else for the devices here."""
    texts = [text for path in _libraries_of(name) for text in texts_in(path.read_bytes())]
    if not texts:
        raise LoadError(f"{name} has left no kernels for later. Only a package from `kilnjit install` does.")
    devices = _devices_in(arches) or _devices_here(texts[0], settings)
    everything = [(text, "") for text in texts]
    return [recipe for each in devices for recipe in _for_devices(everything, each)]


class RecordedKernels:
    """Finds recorded kernels in the binaries that hold their text now."""

    def __init__(self, built_texts: Iterable[DeviceText]) -> None:
        """`built_texts` come from the extensions that the records list."""
        self._built_texts = list(built_texts)
        self._texts_in_file = functools.cache(_texts_in_file)
        self._symbols: dict[str, list[str]] = {}

    def recipes(self, kernel: RecordedKernel, library: str, arches: Sequence[str]) -> list[Recipe]:
        candidates = [*self._built_texts, *self._texts_in_file(library)]
        texts = [text for text in candidates if text.summary.name == kernel.source]
        if not texts:
            raise LoadError(f"{library} is missing, or lacks the text of {kernel.source}. Run `kilnjit install` first.")
        name = _without_module_id(kernel.symbol)
        found = [(text, each) for text in texts for each in self._kernels(text) if _without_module_id(each) == name]
        if not found:  # Anything else, such as a variable, is in the code of the whole source.
            found = [(text, "") for text in texts]
        groups = _devices_in(arches) or [kernel.devices]
        return [recipe for devices in groups for recipe in _for_devices(found, devices)]

    def _kernels(self, text: DeviceText) -> list[str]:
        if text.summary.digest not in self._symbols:
            stages, _ = device_text.unpack_body(text.recipe("", ()))
            self._symbols[text.summary.digest] = list(stages.kernels)
        return self._symbols[text.summary.digest]


def _without_module_id(symbol: str) -> str:
    return re.sub(_MODULE_ID, "", symbol)


def _for_devices(wanted: Sequence[tuple[DeviceText, str]], devices: Sequence[str]) -> list[Recipe]:
    """Return the recipes for those symbols whose source has code for the devices. Raise LoadError if none has."""
    recipes = []
    refusals = []
    for text, symbol in wanted:
        try:
            recipes.append(text.recipe(symbol, on_demand.target_for(text, devices)))
        except LoadError as error:
            refusals.append(error)
    if not recipes:
        raise refusals[0]
    return recipes


def _devices_in(arches: Sequence[str]) -> list[Sequence[str]]:
    return [[device] for arch in arches for device in _toolchains.parse_target(arch, "arch")[1]]


def _devices_here(text: DeviceText, settings: Settings) -> list[Sequence[str]]:
    """Return the visible devices as one group, as a run asks for them. Without any, the settings name the targets."""
    visible = [] if settings.names_target else _devices.for_recipe(text.recipe("", ())).visible_targets()
    if visible:
        return [visible]
    return [[target] for target in _devices.choose_target(text.summary.backend, "", settings)]


def _texts_in_file(path: str) -> list[DeviceText]:
    with contextlib.suppress(OSError):
        if Path(path).is_file():  # An extension is loaded through /proc/self/fd/N, which may be a pipe in this process.
            return texts_in(Path(path).read_bytes())
    return []


def _libraries_of(name: str) -> list[Path]:
    """Return the shared libraries of an installed package. `name` is the name that pip or `import` takes."""
    try:
        distributions = [importlib.metadata.distribution(name)]
    except (importlib.metadata.PackageNotFoundError, ValueError):
        owners = importlib.metadata.packages_distributions().get(name, ())
        distributions = [importlib.metadata.distribution(owner) for owner in owners]
    if not distributions:
        raise ArgumentError(f"no package named {name!r} is installed.")
    paths = []
    for distribution in distributions:
        paths += [Path(str(file.locate())) for file in distribution.files or ()]
        paths += _editable_files(distribution)
    return sorted({path.resolve() for path in paths if re.fullmatch(_SHARED_LIBRARY, path.name) and path.is_file()})


def _editable_files(distribution: importlib.metadata.Distribution) -> list[Path]:
    """Return the libraries in the project's folder if the package is installed with `-e`. pip does not list those."""
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if not origin.get("dir_info", {}).get("editable"):
        return []
    folder = Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))
    return [path for path in folder.rglob("*.so") if not re.search(_NOT_THE_PROJECTS, str(path.relative_to(folder)))]
