"""The private folder in which a compiler runs.

The user's folders appear in it as symbolic links with plain names. So a compiler sees no absolute path and no odd
character, `__FILE__` is the same wherever the project is, and each header's path says by which folder it came.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from kilnjit._backends.observation import Observation, Observer, first_unseen, parse_depfile
from kilnjit._backends.toolchain import Toolchain
from kilnjit._bindings import diagnostics
from kilnjit._bindings.user_code import UserCode
from kilnjit._recipe.artifact import Artifact, Report
from kilnjit._recipe.recipe import LINK, TEXT_FOLDER, Recipe, with_real_paths
from kilnjit._system import file_state, log, processes, scratch
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit.errors import CompileError

_BINARY_SUFFIX = r"\.(a|o|so[.\d]*)$"  # This matches the end of "libm.a", "main.o" and "libm.so.6".
# This matches the folder of inline sources, except in a flag such as -fmacro-prefix-map=.
_TEXT_FOLDER_PREFIX = rf"(?<!-map=){TEXT_FOLDER}/"
_LINK_IN_TEXT = rf"(?:\./)?({LINK})\b"  # This matches "_kj0" and "./_kj0".


class Output(NamedTuple):
    """What a back end has built."""

    binary: bytes
    suffix: str
    report: Report
    ptx: bytes | None = None


class Workspace:
    def __init__(self, recipe: Recipe, toolchain: Toolchain[Any], settings: Settings) -> None:
        self.recipe = recipe
        self.settings = settings
        self.links = {**recipe.links, **toolchain.links}
        self._tool_links = toolchain.links
        self.commands: list[list[str]] = []
        self.log = ""
        self.has_fallback = bool(toolchain.fallback)
        self._observation = Observation()
        # The objects that this build links, or its precompiled header, were made from these files.
        self._inherited: set[str] = set()

    def __enter__(self) -> Self:
        keep = self.settings.keep
        try:
            if keep is None:
                self.path = scratch.create(self.settings.temp_folders)
            else:
                parent = keep or self.settings.temp_folders[0]
                self.path = os.path.join(parent, f"kilnjit-keep-{os.urandom(4).hex()}")
                os.makedirs(self.path, 0o700)
                log.say(f"the intermediate files of {self.recipe.label} are in {self.path}")
        except OSError as error:
            setting = "keep=" if keep else "TMPDIR"
            raise CompileError(f"there is no folder to build in: {error}. Set {setting} to a writable one.") from None
        try:
            self.populate(self.path)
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

    def populate(self, folder: str) -> None:
        for link, target in self.links.items():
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
        """Return a flag or a path as the compiler should be given it.

        Line information must lead to real files. So in a build that has it, each link is replaced by its folder's path,
        if `allowed` accepts that path.
        """
        if not self.recipe.has_line_info:
            return word
        replaceable = {link: path for link, path in self.recipe.links.items() if allowed(path) and '"' not in path}
        return with_real_paths([word], replaceable)[0]

    def with_real_paths(self, text: str) -> str:
        """Return the text with the workspace's paths rewritten as the user knows them."""
        text = text.replace(f"{self.path}/", "")
        text = re.sub(_TEXT_FOLDER_PREFIX, "", text)
        return re.sub(_LINK_IN_TEXT, lambda match: self.links.get(match[1], match[0]), text)

    def _through_tool_link(self, path: str) -> str:
        """Rewrite a path in one of the toolchain's folders to start with its link, so that the toolchain can move."""
        for link, folder in self._tool_links.items():
            if path.startswith(folder + "/") and folder != "/usr":
                return link + path.removeprefix(folder)
        return path

    def observation(self) -> Observation:
        """Return everything that the programs of this build have been seen to depend on so far."""
        return self._observation

    def collect(self, observer: Observer) -> Observation:
        """Add what an observer has logged to this build's observation, and return the part that was added."""
        input_folders = {*self.recipe.roots, *self.settings.header_path, *self.settings.folders("LIBRARY_PATH")}
        program_folders = set(self.settings.search_path) - input_folders
        seen = observer.take(self.links.keys(), self._through_tool_link, program_folders)
        self._observation.add(seen)
        return seen

    def expect_reads(self, paths: Iterable[str]) -> None:
        """Check the log against files that must have been read. If it lacks one, mark the observation as incomplete."""
        own_files = set()
        outside_files = []
        for path in paths:
            path = path.removeprefix("./")
            if "/" not in path and os.path.exists(self.real(path)):
                own_files.add(path)
            if path[0] == "/" or path.partition("/")[0] in self.links:
                outside_files.append(self._through_tool_link(path))
        unseen = min(own_files - self._observation.own_reads, default=None)
        if not unseen:
            unseen = first_unseen(outside_files, self._observation, self.links)
        if unseen:
            self._observation.add(Observation(blind_spot=f"no program was seen to read {os.path.basename(unseen)}"))

    def check_against_depfile(self, unit: str, escapes_dollars: bool = True) -> None:
        """Check the log against the headers that the compiler listed in unit.d.

        If the compiler cannot write that file, the log only has to show that the unit was read.
        """
        has_depfile = os.path.exists(self.real("unit.d"))
        listed = parse_depfile(self.read("unit.d"), escapes_dollars) if has_depfile else []
        headers = [path for path in listed if "/" in path]
        self.expect_reads([unit, *headers])

    def inherit(self, parts: Iterable[Artifact]) -> None:
        """Remember the files that these artifacts were built from, so that `user_code` includes them."""
        for part in parts:
            self._inherited.update(path for path, state in part.inputs.items() if file_state.is_content(state))

    def real(self, path: str) -> str:
        return os.path.join(self.path, resolve(path, self.links))

    def user_code(self) -> UserCode:
        """Return the recipe's sources, and the headers in the user's folders that have been read so far."""
        user_folders = tuple(f"{folder}/" for folder in (*self.recipe.links, *self.recipe.roots))
        source_paths = {self.spell(source.path) for source in self.recipe.sources}
        headers = []
        for path in sorted(self._observation.read | self._inherited):
            if path.startswith(user_folders) and path not in source_paths and not re.search(_BINARY_SUFFIX, path):
                headers.append(self.real(path))
        stamps = file_state.stamps(headers)
        # The stamp of a file that has only just changed proves nothing, so the state must then equal no other.
        state = stamps if file_state.trusted(stamps) == stamps else object()
        return UserCode(tuple(source.text for source in self.recipe.sources), tuple(headers), state)

    def run(self, command: Sequence[str], unset: Sequence[str] = ()) -> processes.Finished:
        """Run a compiler without the environment variables in `unset`, and add its messages to the log.

        A compiler that fails raises CompileError.
        """
        self.commands.append(list(command))
        env = {
            "TMPDIR": ".",
            "PWD": self.path,
            **self._observer.variables(self.settings),
            **dict.fromkeys(unset),
        }
        for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PATH"):
            if name in self.settings.env:  # A relative entry must still start from the user's working folder.
                env[name] = ":".join(self.settings.folders(name))
        finished = processes.run(command, self.settings, self.path, env)
        self.collect(self._observer)
        messages = self.with_real_paths(os.fsencode(finished.errors).decode(errors="replace"))
        if finished.status:
            shown = [self.with_real_paths(word) for word in command]
            raise diagnostics.failure(shown, finished.status, messages or finished.output, self.recipe.label)
        self.log += messages
        return finished
