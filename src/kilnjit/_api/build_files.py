"""Defines `build` and `compile_command`, which produce ordinary binaries, without Python bindings."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kilnjit import _devices, _toolchains
from kilnjit._api import reports, source_capture
from kilnjit._api.binary import Binary
from kilnjit._build import make_recipe
from kilnjit._build.obtain import obtain
from kilnjit._cache.store import Store
from kilnjit._model import sources as source_files
from kilnjit._model.artifact import Artifact
from kilnjit._model.keywords import OptionKeywords
from kilnjit._model.options import Options
from kilnjit._model.recipe import DEVICE_CODE, KINDS, Recipe
from kilnjit._model.sources import Sources
from kilnjit._system import paths, scratch, settings
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._system.settings import Settings
from kilnjit.errors import ArgumentError, LoadError, SourceChangedError

if TYPE_CHECKING:
    from typing import Unpack

_KIND_BY_SUFFIX = {
    ".o": "object",
    ".so": "shared",
    ".cubin": DEVICE_CODE,
    ".fatbin": DEVICE_CODE,
    ".ptx": "ptx",
    "": "executable",
}


@dataclass(frozen=True)
class Built:
    """A file that `build` made. It can be used wherever a path can."""

    path: Path
    cached: bool
    command: list[str]
    log: str

    def __fspath__(self) -> str:
        return str(self.path)


def build(
    sources: StrPath | Iterable[StrPath],
    kind: str | None = None,
    output: StrPath | None = None,
    *,
    lang: str | None = None,
    **options: Unpack[OptionKeywords],
) -> Built:
    """Build an object file, shared library, executable, cubin or PTX file, or reuse a cached build.

    The suffix of `output` sets the default `kind`. Without `output`, the file stays in the cache, and may be evicted.
    """
    files, base_options = _sources_and_options(sources, lang)
    return build_sources(files, kind, output, base_options.updated(options))


def obtain_binary(files: Sources, kind: str | None, options: Options, output: str | None = None) -> Binary:
    """Build the sources, or find their binary in the cache. This writes nothing outside the cache."""
    recipe, effective_options, environment = _make_recipe(files, kind, output, options)
    binary = Binary(recipe, obtain(recipe, environment), effective_options, environment)
    files.register_build([source.text for source in recipe.sources], binary.artifact)
    source_capture.note(files, options)
    if effective_options.asks_for_reports:
        reports.apply(binary, None)
    return binary


def build_sources(files: Sources, kind: str | None, output: StrPath | None, options: Options) -> Built:
    path = _output_path(files, output)
    binary = obtain_binary(files, kind, options, path)
    artifact = binary.artifact
    if path:
        _write(artifact, path, executable=binary.recipe.kind in ("shared", "executable"))
    return Built(Path(path or binary.path), artifact.cached, list(artifact.report.command), artifact.report.log)


def compile_command(
    sources: StrPath | Iterable[StrPath],
    kind: str | None = None,
    output: StrPath | None = None,
    *,
    lang: str | None = None,
    **options: Unpack[OptionKeywords],
) -> list[str]:
    """Return a single compiler command equivalent to `build`, as a list of arguments. It works from any folder."""
    files, base_options = _sources_and_options(sources, lang)
    if any(origin.text is not None for origin in files.origins):
        raise ArgumentError("compile_command needs source files, but got source text. Write the text to a file first.")
    path = _output_path(files, output)
    recipe, _, environment = _make_recipe(files, kind, path, base_options.updated(options))
    backend = _toolchains.get(recipe.backend)
    recipe = recipe._replace(compiler=backend.compiler_for_command(recipe.compiler))
    suffix = next(suffix for suffix, its_kind in _KIND_BY_SUFFIX.items() if its_kind == recipe.kind)
    path = path or paths.absolute(Path(recipe.sources[0].name).stem + suffix)
    toolchain = _toolchains.find_toolchain(recipe, environment, Store(environment).cached_probe)
    return backend.command(recipe, toolchain, path)


def _sources_and_options(given: object, lang: str | None) -> tuple[Sources, Options]:
    """Return the sources and their base options. Only sources from `capture_sources` carry options."""
    items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    collected = [item for item in items if isinstance(item, source_capture.CollectedSource)]
    if not collected or len(collected) < len(items):
        return Sources(source_files.from_paths(items, lang)), Options()
    files = Sources([item._origin for item in collected])
    for item, text in zip(collected, files.read(), strict=True):
        if text.decode("utf-8-sig", errors="surrogateescape") != item:
            raise SourceChangedError(item.name)
    return files, collected[0]._options


def _output_path(files: Sources, output: StrPath | None) -> str | None:
    if output is None:
        return None
    path = absolute_path("output", output)
    if os.path.isdir(path):
        raise ArgumentError(f"output= needs a file's path, but {path} is a folder.")
    if any(os.path.realpath(path) == os.path.realpath(origin.path) for origin in files.origins if origin.text is None):
        raise ArgumentError(f"output= is {path}, which is one of the sources and would be overwritten.")
    return path


def _make_recipe(
    files: Sources, kind: str | None, output: str | None, options: Options
) -> tuple[Recipe, Options, Settings]:
    """Return the recipe (the description of what to build), and the options and settings in effect for the build."""
    if kind is None:
        kind = "shared" if output is None else _KIND_BY_SUFFIX.get(os.path.splitext(output)[1])
    if kind is None:
        raise ArgumentError(f"the suffix of {output} does not say what to build. Give the kind: {', '.join(KINDS)}.")
    if kind not in KINDS:
        raise ArgumentError(f"kind needs one of {', '.join(KINDS)}, but got {kind!r}.")
    if kind in (DEVICE_CODE, "ptx") and len(files.origins) > 1:
        raise ArgumentError(f"kind={kind!r} needs one source, but got {len(files.origins)}.")
    environment = settings.read()
    options = options.under(environment)
    target = _devices.choose_target(files.backend, options.arch, environment)
    recipe = make_recipe.from_sources(kind, files.origins, files.read(), options, environment, target)
    return recipe._replace(entries=None), options, options.applied_to(environment)


def _write(artifact: Artifact, path: str, executable: bool) -> None:
    """Write the binary by renaming a new file, so that a program that has the old file mapped keeps working."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A device such as /dev/stdout must not be replaced.
            Path(path).write_bytes(artifact.binary)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            scratch.write_whole(path, artifact.binary, mode=0o777 if executable else 0o666)
    except OSError as error:
        raise LoadError(f"{path} cannot be written: {error.strerror}.") from None
