"""The private folder in which a compiler runs.

Each of the user's folders appears in the workspace as a symbolic link with a plain name, such as `_kj0`. As a result:
- The compiler sees no absolute path and no unusual character.
- `__FILE__` is the same wherever the project is.
- The start of a header's path shows which of the user's folders contains the header.
"""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from kilnjit._cpp import diagnostics, include_scan
from kilnjit._cpp.user_code import UserCode
from kilnjit._model.artifact import Artifact, EntryPoint, Report
from kilnjit._model.recipe import LINK, TEXT_FOLDER, VERBATIM, Recipe, with_real_paths
from kilnjit._system import file_state, log, processes, scratch
from kilnjit._system.elf import Elf
from kilnjit._system.hashing import digest
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings
from kilnjit._toolchains.observation import Observation, Observer, first_unseen, parse_depfile
from kilnjit._toolchains.setbacks import Adjustments
from kilnjit._toolchains.toolchain import Toolchain
from kilnjit.errors import CompileError

T = TypeVar("T")
CompileUnit = Callable[[str, str], tuple[T, Elf | None]]  # Takes the #include lines and the generated bindings.
Preprocess = Callable[[str], bytes]  # Takes the #include lines, and returns the preprocessor's output.

BINARY_SUFFIX = r"\.(a|o|so[.\d]*)$"  # Matches the end of "libm.a", "main.o" and "libm.so.6".
# Sources given as strings are written to TEXT_FOLDER. Messages hide that folder, except in a -fmacro-prefix-map= flag.
_TEXT_FOLDER_PREFIX = rf"(?<!-map=){TEXT_FOLDER}/"
_LINK_IN_TEXT = rf"(?:\./)?({LINK})\b"  # Matches "_kj0" and "./_kj0".
_LINE_DIRECTIVE = rb"(?m)^[ \t]*#[ \t]*(line\b|\d)"
# These settings make glibc's malloc grow its heap in large steps, using huge pages. Otherwise NVIDIA's front ends and
# the pruner spend a third of their time on page faults.
_MALLOC_TUNABLES = f"glibc.malloc.hugetlb=1:glibc.malloc.top_pad={32 << 20}"


class Output(NamedTuple):
    binary: bytes
    suffix: str
    report: Report
    ptx: bytes | None = None


class Retries(Protocol):
    """The interface to `_build/retries`, which decides when a failed stage runs again."""

    def repeat(self, attempt: Callable[[Adjustments], T], adjustments: Adjustments | None = None) -> T:
        """Call `attempt` until it raises no Setback. The log and the commands of failed attempts are dropped."""

    def compile_with_glue(
        self, recipe: Recipe, compile: CompileUnit[T], preprocess: Preprocess | None, as_cpp20: CompileUnit[T] | None
    ) -> T:
        """Compile the recipe's one source with its glue (generated bindings). Return the last attempt's result.

        `preprocess` is needed to find the parameter names of functions declared through macros. `as_cpp20` is `compile`
        with -std=c++20, which some queries for a layout or a constant need. It is None if `compile` already uses C++20.
        """

    def with_debug_names(self, entries: Sequence[EntryPoint], compile: Callable[[str, str], bytes]) -> list[EntryPoint]:
        """Fill in missing parameter names from debug information. `compile(includes, bindings)` builds the binary."""


class LargeFile(Protocol):
    """A cache slot for a file that is too large to read into memory."""

    def claim(self) -> AbstractContextManager[object]: ...

    def restore(self, path: str) -> bytes | None:
        """Put the cached file at `path` and return its description. Return None if no valid file is cached."""

    def store(self, path: str, description: bytes, seen: Observation, start_ns: int) -> None:
        """Cache the file at `path`. `start_ns` is when its build started, and `seen` lists the build's inputs."""

    def discard(self) -> None: ...


class CachedStages(Protocol):
    """The interface to `_build/stage_cache.py`, which caches the output files of single build stages."""

    def large_file(self, workspace: Workspace, label: str, facts: object) -> LargeFile: ...

    def obtain(
        self, workspace: Workspace, label: str, facts: object, files: Sequence[str], make: Callable[[Workspace], object]
    ) -> None:
        """Restore `files` from the cache into the workspace. On a miss, create them with `make(workspace.branch())`.

        `facts` is the cache key. It must cover every input except outside files, whose reads are logged and checked.
        """


class Slots(Protocol):
    """The interface to `_build/job_limit.py`, which limits the compilers of all processes that share a cache."""

    @property
    def count(self) -> int: ...

    def one(self) -> AbstractContextManager[None]:
        """Wait until one more compiler may run."""


class Workspace:
    # `_build` sets these three before it calls a back end's `compile`.
    slots: Slots
    stages: CachedStages
    retries: Retries

    def __init__(self, recipe: Recipe, toolchain: Toolchain[Any], settings: Settings) -> None:
        self.recipe = recipe
        self.settings = settings
        self.links = {**recipe.links, **toolchain.links}
        self._tool_links = toolchain.links
        self.commands: list[list[str]] = []
        self.log = ""
        self.has_pruned_kernels = False
        self.has_fallback = bool(toolchain.fallback)
        self._observation = Observation()
        # The input files of the objects and cached stages that this build reuses.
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
        for link, real_folder in self.links.items():
            os.symlink(real_folder, os.path.join(folder, link))
        for source in self.recipe.sources:
            if not source.is_file:
                os.makedirs(os.path.join(folder, TEXT_FOLDER), exist_ok=True)
                _, text = self.recipe.split_implicit_includes(source)
                with open(os.path.join(folder, source.path), "wb") as file:
                    file.write(text)

    def write(self, name: str, data: bytes) -> str:
        with open(os.path.join(self.path, name), "wb") as file:
            file.write(data)
        return name

    def write_parts(self, parts: Sequence[Artifact]) -> list[str]:
        """Write the binaries to be linked, and return their names. `user_code` will then list their headers too."""
        self.inherit(parts)
        return [self.write(f"part{index}{part.suffix}", part.binary) for index, part in enumerate(parts)]

    def read(self, name: str) -> bytes:
        try:
            with open(os.path.join(self.path, name), "rb") as file:
                return file.read()
        except FileNotFoundError:
            command = self.commands[-1]
            message = f"{command[0]} reported success, but wrote no {name}. Does a flag change what it writes?"
            raise CompileError(message, command=command, log=self.log) from None

    def spell(self, word: str, allowed: Callable[[str], object] = bool) -> str:
        """Return a flag or a path as it should appear on the compiler's command line.

        Usually the word is unchanged. But a build may have to record paths that a debugger or the program can open.
        A link such as `_kj0` is then replaced by the real folder, provided that `allowed(folder)` is true.
        """
        if not self.recipe.has_real_paths:
            return word
        replaceable = {link: path for link, path in self.recipe.links.items() if allowed(path) and '"' not in path}
        return with_real_paths([word], replaceable)[0]

    def main_file(self, wrapper: str) -> str:
        """Return the file to give the compiler. That is usually `wrapper`, which includes the source and its glue.

        Another build system's source is compiled directly, so that `__BASE_FILE__` and warnings stay the same.
        """
        return self.spell(self.recipe.sources[0].path) if VERBATIM in self.recipe.modes else wrapper

    def with_real_paths(self, text: str) -> str:
        """Return the text with the workspace's paths rewritten as the user knows them."""
        text = text.replace(f"{self.path}/", "")
        text = re.sub(_TEXT_FOLDER_PREFIX, "", text)
        return re.sub(_LINK_IN_TEXT, lambda match: self.links.get(match[1], match[0]), text)

    def _through_tool_link(self, path: str) -> str:
        """If a path starts with a toolchain's folder, replace that folder with the name of its link.

        Cache entries then stay valid if the toolchain is moved. /usr is never replaced, even if the toolchain is
        installed there, because /usr also holds the rest of the system.
        """
        for link, folder in self._tool_links.items():
            if path.startswith(folder + "/") and folder != "/usr":
                return link + path.removeprefix(folder)
        return path

    def observation(self) -> Observation:
        """Return the files that this build's compilers have read so far, or have searched for and not found."""
        return self._observation

    def collect(self, observer: Observer) -> Observation:
        """Add what an observer has logged to this build's observation, and return the part that was added."""
        input_folders = {*self.recipe.roots, *self.settings.header_path, *self.settings.folders("LIBRARY_PATH")}
        program_folders = set(self.settings.search_path) - input_folders
        seen = observer.take(self.links.keys(), self._through_tool_link, program_folders)
        self._observation.add(seen)
        return seen

    def expect_reads(self, paths: Iterable[str]) -> None:
        """The compiler is known to have read `paths`. Check that the observer, which logs file accesses, saw the reads.

        If the observer missed one of them, it may have missed other files too, so the observation is marked incomplete.
        """
        own_files = set()
        outside_files = []
        for path in paths:
            path = path.removeprefix("./")
            if "/" not in path and os.path.exists(self.real(path)):
                own_files.add(path)
            if path[0] == "/" or path.partition("/")[0] in self.links:
                outside_files.append(self._through_tool_link(path))
        unseen_own_file = min(own_files - self._observation.own_reads, default=None)
        if unseen := unseen_own_file or first_unseen(outside_files, self._observation, self.links):
            self._observation.add(Observation(blind_spot=f"no program was seen to read {os.path.basename(unseen)}"))

    def check_against_depfile(self, unit: str, escapes_dollars: bool = True, depfile: str = "unit.d") -> None:
        """Check that the observer logged reads of the source `unit` and of each header in the compiler's depfile.

        Some compilers write no depfile. Then only the source is checked.
        """
        has_depfile = os.path.exists(self.real(depfile))
        listed = parse_depfile(self.read(depfile), escapes_dollars) if has_depfile else []
        headers = [path for path in listed if "/" in path]
        self.expect_reads([unit, *headers])

    def inherit(self, parts: Iterable[Artifact]) -> None:
        """Remember the input files of these artifacts, so that `user_code` includes those files."""
        for part in parts:
            self._inherited.update(path for path, state in part.inputs.items() if file_state.is_content(state))

    def real(self, path: str) -> str:
        return os.path.join(self.path, resolve(path, self.links))

    def user_code(self) -> UserCode:
        """Return the recipe's sources, and the user's headers that the build has read so far."""
        user_folders = tuple(f"{folder}/" for folder in (*self.recipe.links, *self.recipe.roots))
        source_paths = {self.spell(source.path) for source in self.recipe.sources}
        headers = []
        for path in sorted(self._observation.read | self._inherited):
            if path.startswith(user_folders) and path not in source_paths and not re.search(BINARY_SUFFIX, path):
                headers.append(self.real(path))
        stamps = file_state.stamps(headers)
        # `state` is the key for cached scans of this code. A file that was modified very recently can change again and
        # keep the same stamp (stat result). In that case use a unique object as the key, so that no scan is reused.
        state = stamps if file_state.trusted(stamps) == stamps else object()
        return UserCode(tuple(source.text for source in self.recipe.sources), tuple(headers), state)

    def is_users_file(self, shown_path: str) -> bool:
        """Say whether a path in a compiler's message names a source, or a header in the user's folders."""
        if self._through_tool_link(shown_path) != shown_path:
            return False
        is_source = any(shown_path == source.name for source in self.recipe.sources)
        return is_source or shown_path.startswith(tuple(f"{folder}/" for folder in self.recipe.roots))

    def _users_line(self, shown_path: str, number: int) -> str | None:
        if not self.is_users_file(shown_path):
            return None
        sources = [source for source in self.recipe.sources if source.name == shown_path]
        text = self.recipe.split_implicit_includes(sources[0])[1] if sources else include_scan.content(shown_path)
        if re.search(_LINE_DIRECTIVE, text):  # After #line, reported line numbers no longer match the file.
            return None
        lines = text.splitlines()
        return lines[number - 1].decode("utf-8-sig", errors="replace") if 0 < number <= len(lines) else None

    @property
    def takes_short_route(self) -> bool:
        return self.recipe.may_take_short_route and not self.settings.why_full_build

    def turn(self) -> AbstractContextManager[None]:
        """Wait for a slot if another build system runs this compile, since that may run many more at the same time."""
        return self.slots.one() if VERBATIM in self.recipe.modes else nullcontext()

    def branch(self) -> Self:
        """Return a workspace in the same folder, with its own log and its own record of file reads."""
        branch = copy.copy(self)
        branch.log = ""
        branch._observation = Observation()
        return branch

    def run_apart(self, command: Sequence[str], variables: Mapping[str, str] | None = None) -> processes.Finished:
        """Run a command without adding it to the build's report, and without recording its reads as inputs."""
        branch = self.branch()
        branch.commands = []
        return branch.run(command, variables=variables)

    def run_cached(
        self,
        label: str,
        command: Sequence[str],
        inputs: Sequence[str],
        outputs: Sequence[str],
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Run a command, unless its outputs are cached. `inputs` must list every workspace file that it reads."""
        facts = [command, [digest(self.read(name)) for name in inputs]]
        self.stages.obtain(self, label, facts, outputs, lambda branch: branch.run(command, variables=variables))

    def run(
        self,
        command: Sequence[str],
        unset: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        keeps_messages: bool = True,
    ) -> processes.Finished:
        """Run a compiler, with the environment variables in `unset` removed and those in `variables` added.

        The compiler's messages are added to the log if `keeps_messages` is true. Raise CompileError if it fails.
        """
        self.commands.append(list(command))
        observer = Observer(self.path)
        tunables = [_MALLOC_TUNABLES, self.settings.get("GLIBC_TUNABLES")]  # The user's settings come last, and win.
        env = {
            "GLIBC_TUNABLES": ":".join(filter(None, tunables)),
            "TMPDIR": ".",
            "PWD": self.path,
            **observer.variables(self.settings),
            **dict.fromkeys(unset),
            **(variables or {}),
        }
        for name in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "PATH"):
            if name in self.settings.env:  # Resolve relative entries against the user's working folder.
                env[name] = ":".join(self.settings.folders(name))
        finished = processes.run(command, self.settings, self.path, env)
        self.collect(observer)
        messages = self.with_real_paths(os.fsencode(finished.errors).decode(errors="replace"))
        if finished.status:
            shown = [self.with_real_paths(word) for word in command]
            messages = diagnostics.with_source_lines(messages, self._users_line)
            raise diagnostics.failure(shown, finished.status, messages or finished.output, self.recipe.label)
        if keeps_messages:
            self.log += messages
        return finished
