"""Works out which files a build depended on. docs/cache.md states the rules.

The observer (native/tools/observer.c) is preloaded into each program of a build, and logs the program's file accesses.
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
# Paths that are never inputs: virtual file systems, and kilnjit's own launcher program.
_IGNORED = ("/proc/", "/sys/", "/dev/", processes.LAUNCHER)
# nvcc runs its stages through the shell. The shell is not an input, so machines with different shells can share builds.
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
    """The paths that a build used. Each is absolute, or starts with the name of a symlink in the build folder."""

    read: set[str] = field(default_factory=set)  # The files that were read, such as headers and libraries.
    tools: set[str] = field(default_factory=set)  # The programs that ran, and their configuration files.
    listed: set[str] = field(default_factory=set)  # The folders whose entries were listed.
    found: set[str] = field(default_factory=set)  # The paths that were only tested for existence, and existed.
    missing: set[str] = field(default_factory=set)  # The paths that were looked for, and did not exist.
    own_reads: set[str] = field(default_factory=set)  # The names of the files read in the build folder itself.
    blind_spot: str = ""  # Why the observer may have missed some reads. Empty if it missed none.

    def add(self, other: Observation) -> None:
        self.read |= other.read
        self.tools |= other.tools
        self.listed |= other.listed
        self.found |= other.found
        self.missing |= other.missing
        self.own_reads |= other.own_reads
        self.blind_spot = self.blind_spot or other.blind_spot

    def shorten_missing(self, links: Mapping[str, str]) -> None:
        """Shorten `missing`: if a whole folder is absent, record the folder instead of each path inside it."""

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
    """One program's events. A program that opens nothing in the build folder counts as a wrapper or a driver."""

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
        """Return the environment variables that turn on the observer for a program and its children."""
        return {
            "LD_PRELOAD": f"{settings.get('LD_PRELOAD')} {_preloadable_path()}".strip(),
            "KILNJIT_OBSERVER_LOG": self._log,
            # Bypass ccache and sccache. A hit in them would hide the compiler's reads, and their keys omit some inputs.
            "CCACHE_DISABLE": "1",
            "SCCACHE_RECACHE": "1",
        }

    def take(self, link_names: Set[str], by_link: Callable[[str], str], searched: Set[str]) -> Observation:
        """Parse the log into an Observation, and empty the log.

        `link_names` are the symlinks in the build folder. `by_link` maps an absolute path to the name to record.
        `searched` holds the PATH folders that are searched only for programs. Look-ups in them are not recorded.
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
            observation.blind_spot = f"{unobserved_program} is statically linked, or runs without LD_PRELOAD"

        def inputs_among(paths: Iterable[str]) -> Iterator[str]:
            """Yield the recorded name of each path that counts as an input."""
            for path in paths:
                if path[0] != "/":
                    if path.partition("/")[0] in link_names:
                        yield path if "/" in path else f"{path}/."
                elif path not in created and not _is_ignored(path):
                    yield by_link(path)

        # Files that a wrapper writes, such as logs, locks and ccache's statistics, are not inputs of the build.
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
        """Return each program's events, the paths that the programs created, and the first unobserved program, or "".

        A path counts as created if it was written before it was ever read.
        """
        programs: list[_ProgramEvents] = []
        # The keys of these four dictionaries are process ids.
        running: dict[str, _ProgramEvents] = {}
        pending_exec: dict[str, str] = {}  # The program passed to exec. Its _STARTED record should come next.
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
                if not _is_same_program(expected, path):  # `expected` ran unobserved, and then called exec itself.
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
        """Make a path relative if it is inside the observed folder. Any other path stays absolute."""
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
            # Resolve the "../", since the observed folder's name differs in each build and must not be recorded.
            return os.path.dirname(os.path.realpath(prefix)) + rest.removeprefix("..")
        return path or "/"


def _is_ignored(path: str) -> bool:
    return path.startswith(_IGNORED) and not path.startswith("/dev/shm/")


def _is_same_program(expected: str, started: str) -> bool:
    """Say whether `started` is the expected program. `expected` is either a path or a name on PATH."""
    return expected in (started, os.path.basename(started))


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def _outside(folders: Set[str], paths: Set[str]) -> set[str]:
    return {path for path in paths if _folder_of(path) not in folders}


@functools.cache
def _library_descriptor() -> int:
    return os.open(_LIBRARY, os.O_RDONLY)


def _preloadable_path() -> str:
    """Return a path of the observer library that can be put in LD_PRELOAD.

    LD_PRELOAD is split at spaces and colons. If the library's path contains either, use a /proc/PID/fd path instead.
    """
    if not re.search(r"[\s:]", _LIBRARY):
        return _LIBRARY
    return f"/proc/{os.readlink('/proc/self')}/fd/{_library_descriptor()}"


def first_unseen(expected: Iterable[str], observation: Observation, links: Mapping[str, str]) -> str | None:
    """Return the first existing file in `expected` for which no read was logged, under this path or any other."""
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

    Prerequisites are split only at spaces, because clang and nvcc leave tabs in a path unescaped. nvcc escapes only
    spaces, while g++ and clang also escape `$`, `#` and `:`.
    """
    joined_lines = os.fsdecode(text).replace("\\\n", " ")
    after_colon = joined_lines.partition(":")[2]
    prerequisites = after_colon.partition("\n")[0]
    # Each pattern has two groups. One captures the escaped character, and the other stays empty.
    escape = r"\\([ \t#:])|\$(\$)" if escapes_dollars else r"\\([ \t])()"
    return [re.sub(escape, r"\1\2", word) for word in re.findall(_DEPFILE_WORD, prerequisites)]
