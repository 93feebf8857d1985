"""Works out which files a build depended on, from the log that native/tools/observer.c writes in each of its programs.

docs/cache.md states the rules that are applied here.
"""

from __future__ import annotations

import collections
import functools
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

from kilnjit._system import file_state, package, processes
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings

_LIBRARY = f"{package.TOOLS_FOLDER}/libkilnjit-observer.so"
_log_numbers = itertools.count()  # Programs that run at the same time in one folder need separate logs.
# These paths are not inputs: the folders hold no stored files, and the launcher is kilnjit's own program.
_IGNORED = ("/proc/", "/sys/", "/dev/", processes.LAUNCHER)
# nvcc runs each of its stages through the shell, whose version should not keep two machines from sharing a build.
_SHELLS = {"/bin/sh", "/usr/bin/sh"}

# Each record of the log starts with one of these letters. `enum Event` in observer.c explains them.
_READ = "r"
_WRITTEN = "w"
_FOUND = "f"
_MISSING = "m"
_LISTED = "l"
_STARTED = "s"
_EXEC = "x"
_EXEC_FAILED = "n"
_SPAWNED = "p"

_REDUNDANT_PATH_PART = r"/\.?(?=/|$)"  # Removing these turns "/a//b/./c/" into "/a/b/c".
_DEPFILE_WORD = r"(?:\\ |[^ \t])(?:\\ |[^ ])*"  # A word ends at the first space that has no backslash before it.


@dataclass
class Observation:
    """The paths that a build used. Each is absolute, or starts with the name of one of the workspace's links."""

    read: set[str] = field(default_factory=set)  # The files that were read, such as headers and libraries.
    tools: set[str] = field(default_factory=set)  # The programs that ran, and their configuration files.
    listed: set[str] = field(default_factory=set)  # The names in these folders were read.
    found: set[str] = field(default_factory=set)  # For these paths, it mattered only that they exist.
    missing: set[str] = field(default_factory=set)  # The paths that were looked for, and did not exist.
    own_reads: set[str] = field(default_factory=set)  # The names of the workspace's own files that were read.
    blind_spot: str = ""  # If the build may have read more than was observed, this says why.

    def add(self, other: Observation) -> None:
        self.read |= other.read
        self.tools |= other.tools
        self.listed |= other.listed
        self.found |= other.found
        self.missing |= other.missing
        self.own_reads |= other.own_reads
        self.blind_spot = self.blind_spot or other.blind_spot

    def shorten_missing(self, links: Mapping[str, str]) -> None:
        """Replace all the missing paths inside an absent folder with that one folder."""

        @functools.cache
        def outermost_absent_folder(folder: str) -> str | None:
            if not folder or os.path.exists(resolve(folder, links)):
                return None
            parent, slash, _ = folder.rpartition("/")
            if not slash:  # The folder is a link's name.
                return f"{folder}/."
            return outermost_absent_folder(parent) or folder

        self.missing = {outermost_absent_folder(_folder_of(path)) or path for path in self.missing}


@dataclass
class _ProgramEvents:
    """The events of one program. A program that opened nothing in the workspace is a wrapper or a compiler driver."""

    paths: dict[str, set[str]] = field(default_factory=lambda: collections.defaultdict(set))  # By event.
    uses_workspace: bool = False


class Observer:
    """Keeps the log of the programs that run in one folder."""

    def __init__(self, folder: str) -> None:
        self._log = f"{folder}/observed-{next(_log_numbers)}.log"
        self._prefixes = tuple({f"{folder}/", f"{os.path.realpath(folder)}/"})
        self.clear()

    def clear(self) -> None:
        with open(self._log, "wb"):
            pass

    def variables(self, settings: Settings) -> dict[str, str]:
        """Return the environment variables with which a program and its children are observed."""
        return {
            "LD_PRELOAD": f"{settings.get('LD_PRELOAD')} {_preloadable_path()}".strip(),
            "KILNJIT_OBSERVER_LOG": self._log,
            # A compiler cache would answer in place of the compiler, from a key that misses some of its inputs.
            "CCACHE_DISABLE": "1",
            "SCCACHE_RECACHE": "1",
        }

    def take(self, link_names: Set[str], by_link: Callable[[str], str], searched: Set[str]) -> Observation:
        """Return what the log shows, and empty the log.

        `link_names` are the names in this folder that lead to other folders. `by_link` gives the name under which to
        record an absolute path. `searched` has the folders of PATH that are searched only for programs.
        """
        try:
            with open(self._log, "rb") as file:
                records = os.fsdecode(file.read()).split("\0")[:-1]
            self.clear()
        except OSError:
            return Observation(blind_spot="the log of what the compiler read could not be written")
        programs, created, unobserved_program = self._parse(records)
        observation = Observation()
        if unobserved_program:
            observation.blind_spot = f"{unobserved_program} is static, or runs without LD_PRELOAD"

        def inputs_among(paths: Iterable[str]) -> Iterator[str]:
            """Yield the paths that count as inputs, under the names by which they are recorded."""
            for path in paths:
                if path[0] != "/":
                    if path.partition("/")[0] in link_names:
                        yield path if "/" in path else f"{path}/."
                elif path not in created and not _is_ignored(path):
                    yield by_link(path)

        # The files that wrappers write, such as logs, locks and ccache's statistics, are their state and not inputs.
        wrapper_state: set[str] = set()
        for program in programs:
            if not program.uses_workspace:
                wrapper_state |= program.paths[_WRITTEN]
        state_folders = {_folder_of(path) for path in wrapper_state}

        for program in programs:
            read = program.paths[_READ]
            found = program.paths[_FOUND]
            missing = program.paths[_MISSING]
            listed = program.paths[_LISTED]
            observation.own_reads |= {path for path in read if "/" not in path}
            if program.uses_workspace:
                configuration = {path for path in read if path.startswith("/etc/")}
            else:
                configuration = read - wrapper_state
                read = set()
                found = _outside(listed & state_folders, found - wrapper_state)
                missing = missing - wrapper_state
                listed = listed - state_folders
            observation.read.update(inputs_among(read - configuration))
            observation.tools.update(inputs_among(configuration))
            observation.tools.update(inputs_among(program.paths[_STARTED] - _SHELLS))
            observation.found.update(inputs_among(_outside(searched, found)))
            observation.missing.update(inputs_among(_outside(searched, missing)))
            # clang lists /opt in every build, in search of ROCm.
            observation.listed.update(inputs_among(listed - {"/opt"}))
        return observation

    def _parse(self, records: Sequence[str]) -> tuple[list[_ProgramEvents], set[str], str]:
        """Return the programs that ran, the paths that they created, and a program that ran unobserved, if any.

        A path counts as created if it was written before it was ever read.
        """
        programs: list[_ProgramEvents] = []
        # The keys of these four dictionaries are process ids.
        running: dict[str, _ProgramEvents] = {}
        pending_exec: dict[str, str] = {}  # The process has called exec, and should next start as this program.
        spawned: dict[str, str] = {}
        started: dict[str, list[str]] = {}
        unobserved: list[str] = []
        ever_read: set[str] = set()
        created: set[str] = set()
        for record in records:
            event = record[:1]
            process, _, path = record[1:].partition(" ")
            if event == _EXEC:
                pending_exec[process] = path
                continue
            if event == _SPAWNED:
                spawned[process] = path
                continue
            if event == _EXEC_FAILED:
                pending_exec.pop(process, None)
            if event == _STARTED:
                started.setdefault(process, []).append(path)
                expected = pending_exec.pop(process, path)
                if not _is_same_program(expected, path):  # A static program ran in between, and then became this one.
                    unobserved.append(expected)
            if event == _STARTED or process not in running:
                running[process] = _ProgramEvents()
                programs.append(running[process])
            program = running[process]
            path = self._relative(path)
            program.paths[event].add(path)
            if event in (_READ, _WRITTEN) and path[0] != "/":
                program.uses_workspace = True
            if event == _READ:
                ever_read.add(path)
            elif event == _WRITTEN and path not in ever_read:
                created.add(path)

        unobserved += pending_exec.values()
        for process, expected in spawned.items():
            if not any(_is_same_program(expected, path) for path in started.get(process, ())):
                unobserved.append(expected)
        first_unobserved = self._relative(unobserved[0]) if unobserved else ""
        return programs, created, first_unobserved

    def _relative(self, path: str) -> str:
        """Return the path relative to this folder if it lies inside. Any other path stays absolute."""
        if "//" in path or "/./" in path or path.endswith(("/", "/.")):
            path = re.sub(_REDUNDANT_PATH_PART, "", path) or "/"
        for prefix in self._prefixes:
            if path == prefix[:-1]:
                return "."
            if not path.startswith(prefix):
                continue
            rest = path.removeprefix(prefix)
            if not rest.startswith("../"):
                return rest
            # The path leads out of this folder. The folder's name differs in each build, so it must not be recorded.
            return os.path.dirname(os.path.realpath(prefix)) + rest.removeprefix("..")
        return path or "/"


def _is_ignored(path: str) -> bool:
    return path.startswith(_IGNORED) and not path.startswith("/dev/shm/")


def _is_same_program(expected: str, started: str) -> bool:
    """Say whether the program that started is the expected one, which is given by its path or its name on PATH."""
    return expected in (started, os.path.basename(started))


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _outside(folders: Set[str], paths: Set[str]) -> set[str]:
    """Return the paths that are not directly in one of these folders."""
    return {path for path in paths if _folder_of(path) not in folders}


@functools.cache
def _library_descriptor() -> int:
    return os.open(_LIBRARY, os.O_RDONLY)


def _preloadable_path() -> str:
    """Return a path of the observer library that can be put in LD_PRELOAD.

    LD_PRELOAD is split at spaces and colons, so a library whose path has one is named by a file descriptor.
    """
    if not re.search(r"[\s:]", _LIBRARY):
        return _LIBRARY
    return f"/proc/{os.readlink('/proc/self')}/fd/{_library_descriptor()}"


def first_unseen(expected: Iterable[str], observation: Observation, links: Mapping[str, str]) -> str | None:
    """Return the first of these files that exists and that the log does not show as read, under any name."""
    others = [path for path in expected if path not in observation.read]
    if not others:
        return None
    read = set(file_state.identities(observation.read | observation.tools, links))
    for path, identity in zip(others, file_state.identities(others, links), strict=True):
        if identity and identity not in read:
            return path
    return None


def parse_depfile(text: bytes, escapes_dollars: bool) -> list[str]:
    """Return the prerequisites of the first rule in a Makefile dependency file.

    Only spaces separate them, because clang and nvcc do not escape tabs. nvcc escapes only spaces, while g++ and clang
    also escape `$`, `#` and `:`.
    """
    joined_lines = os.fsdecode(text).replace("\\\n", " ")
    after_colon = joined_lines.partition(":")[2]
    prerequisites = after_colon.partition("\n")[0]
    # In both patterns, one of the two groups has the escaped character and the other is empty.
    escape = r"\\([ \t#:])|\$(\$)" if escapes_dollars else r"\\([ \t])()"
    return [re.sub(escape, r"\1\2", word) for word in re.findall(_DEPFILE_WORD, prerequisites)]
