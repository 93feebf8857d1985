"""The private folder in which a compiler runs.

The user's folders appear in it as symbolic links with plain names. So a compiler sees no absolute path and no odd
character, `__FILE__` is the same wherever the project is, and each header's path says by which folder it came.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from kilnjit import inputs, log, processes, scratch
from kilnjit.artifact import Artifact
from kilnjit.backends import Toolchain, diagnostics
from kilnjit.backends.observation import Observation, Observer, first_unseen, parse_depfile
from kilnjit.errors import CompileError
from kilnjit.recipe import LINK, TEXT_FOLDER, Recipe, resolve, with_real_paths
from kilnjit.settings import Settings

_BINARY_SUFFIX = r"\.(a|o|so[.\d]*)$"


class Texts(NamedTuple):
    """A build's sources, and the headers that it read in the user's folders. Equal ones have equal content."""

    sources: tuple[bytes, ...] = ()
    headers: tuple[str, ...] = ()
    state: object = None

    def read(self) -> Iterator[bytes]:
        yield from self.sources
        for path in self.headers:
            with contextlib.suppress(OSError), open(path, "rb") as file:
                yield file.read()


class Workspace:
    def __init__(self, recipe: Recipe, toolchain: Toolchain, settings: Settings) -> None:
        self.recipe, self.settings = recipe, settings
        self.anchors = {**recipe.anchors, **toolchain.anchors}
        self._tool_anchors = toolchain.anchors
        self.commands: list[list[str]] = []
        self.log = ""
        self.has_fallback = bool(toolchain.fallback)
        self._observation = Observation()
        self._inherited: set[str] = set()  # The headers that its objects, or its precompiled header, were made from.

    def __enter__(self) -> Self:
        keep = self.settings.keep
        try:
            if keep is None:
                self.path = scratch.create(self.settings.temp_folders)
            else:
                self.path = os.path.join(keep or self.settings.temp_folders[0], f"kilnjit-keep-{os.urandom(4).hex()}")
                os.makedirs(self.path, 0o700)
                log.say(f"the intermediate files of {self.recipe.label} are in {self.path}")
        except OSError as error:
            setting = "keep=" if keep else "TMPDIR"
            raise CompileError(f"there is no folder to build in: {error}. Set {setting} to a writable one.") from None
        try:
            self.furnish(self.path)
            self._observer = Observer(self.path)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.settings.keep is None:
            scratch.remove(self.path)
        if isinstance(error, OSError):
            raise CompileError(f"{self.recipe.label} could not be built in {self.path}: {error}.") from error

    def furnish(self, folder: str) -> None:
        for link, target in self.anchors.items():
            os.symlink(target, os.path.join(folder, link))
        for source in self.recipe.sources:
            if not source.is_file:
                os.makedirs(os.path.join(folder, TEXT_FOLDER), exist_ok=True)
                with open(os.path.join(folder, source.path), "wb") as file:
                    file.write(source.text)

    def write(self, name: str, data: bytes) -> str:
        with open(os.path.join(self.path, name), "wb") as file:
            file.write(data)
        return name

    def read(self, name: str) -> bytes:
        try:
            with open(os.path.join(self.path, name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            command = self.commands[-1]
            message = f"{command[0]} reported success, but wrote no {name}. Does a flag change what it writes?"
            raise CompileError(message, command=command, log=self.log) from None

    def spell(self, word: str, allowed: Callable[[str], object] = bool) -> str:
        """A word for the compiler. Line information must lead to real files, so then links give way to paths."""
        if not self.recipe.pinned:
            return word
        own = {link: path for link, path in self.recipe.anchors.items() if allowed(path) and '"' not in path}
        return with_real_paths([word], own)[0]

    def with_real_paths(self, text: str) -> str:
        text = re.sub(rf"(?<!-map=){TEXT_FOLDER}/", "", text.replace(f"{self.path}/", ""))
        return re.sub(rf"(?:\./)?({LINK})\b", lambda link: self.anchors.get(link[1], link[0]), text)

    def _anchored(self, path: str) -> str:
        """A path in one of the toolchain's folders is recorded by its link, so that the toolchain can move."""
        for link, folder in self._tool_anchors.items():
            if path.startswith(folder + "/") and folder != "/usr":
                return link + path.removeprefix(folder)
        return path

    def observation(self) -> Observation:
        """All that the programs of this build have been seen to depend on so far."""
        return self._observation

    def collect(self, observer: Observer) -> Observation:
        """Add what an observer has logged to this build's observation, and return it."""
        own_folders = {*self.recipe.roots, *self.settings.header_path, *self.settings.folders("LIBRARY_PATH")}
        seen = observer.take(self.anchors.keys(), self._anchored, set(self.settings.search_path) - own_folders)
        self._observation.add(seen)
        return seen

    def expect_reads(self, paths: Iterable[str]) -> None:
        """The log is believed only if it shows that these files, which must have been read, were read."""
        paths = [path.removeprefix("./") for path in paths]
        own = {path for path in paths if "/" not in path and os.path.exists(self.real(path))}
        others = (self._anchored(path) for path in paths if path[0] == "/" or path.partition("/")[0] in self.anchors)
        unseen = min(own - self._observation.own_reads, default=None)
        if unseen := unseen or first_unseen(others, self._observation, self.anchors):
            self._observation.add(Observation(blind_spot=f"no program was seen to read {os.path.basename(unseen)}"))

    def check_against_depfile(self, unit: str, escapes_dollars: bool = True) -> None:
        """The compiler was asked to list its headers in unit.d. One that cannot is checked by the unit alone."""
        has_depfile = os.path.exists(self.real("unit.d"))
        listed = parse_depfile(self.read("unit.d"), escapes_dollars) if has_depfile else []
        self.expect_reads([unit, *(path for path in listed if "/" in path)])

    def inherit(self, parts: Iterable[Artifact]) -> None:
        self._inherited |= {path for part in parts for path, state in part.inputs.items() if inputs.is_content(state)}

    def real(self, path: str) -> str:
        return os.path.join(self.path, resolve(path, self.anchors))

    def own_texts(self) -> Texts:
        read = (path for path in self._observation.read | self._inherited if not re.search(_BINARY_SUFFIX, path))
        own = tuple(f"{folder}/" for folder in (*self.recipe.anchors, *self.recipe.roots))
        sources = {self.spell(source.path) for source in self.recipe.sources}
        paths = tuple(self.real(path) for path in sorted(read) if path.startswith(own) and path not in sources)
        stamps = inputs.stamps(paths)
        state = stamps if inputs.trusted(stamps) == stamps else object()
        return Texts(tuple(source.text for source in self.recipe.sources), paths, state)

    def run(self, command: Sequence[str]) -> processes.Finished:
        """Run a compiler, add what it says to the log, and raise CompileError if it fails."""
        self.commands.append(list(command))
        # nvcc's variables are already among the flags.
        env = {
            "TMPDIR": ".",
            "PWD": self.path,
            **self._observer.variables(self.settings),
            **dict.fromkeys(("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")),
        }
        for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PATH"):
            if name in self.settings.env:  # Their relative entries mean the user's working folder.
                env[name] = ":".join(self.settings.folders(name))
        finished = processes.run(command, self.settings, self.path, env)
        self.collect(self._observer)
        said = self.with_real_paths(os.fsencode(finished.errors).decode(errors="replace"))
        if finished.status:
            shown = [self.with_real_paths(word) for word in command]
            raise diagnostics.failure(shown, finished.status, said or finished.output, self.recipe.label)
        self.log += said
        return finished
