"""Which files a build depended on, from the log that native/tools/observer.c writes inside each of its programs.

docs/cache.md states the rules that are applied here.
"""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from kilnjit._system import file_state, package, processes
from kilnjit._system.paths import resolve
from kilnjit._system.settings import Settings

_LIBRARY = f"{package.TOOLS_FOLDER}/libkilnjit-observer.so"
_LOG = "observed.log"
# These hold no stored files, or only kilnjit's own programs.
_IGNORED = ("/proc/", "/sys/", "/dev/", processes.LAUNCHER)
_SYSTEM_PROGRAMS = ("/bin", "/usr/bin")


@dataclass
class Observation:
    """Each path is absolute, or starts with the name of one of the workspace's links."""

    read: set[str] = field(default_factory=set)  # Headers, libraries and the like.
    tools: set[str] = field(default_factory=set)  # Programs that ran, and the files that configure them.
    listed: set[str] = field(default_factory=set)  # Folders whose names were read.
    found: set[str] = field(default_factory=set)  # Paths where it mattered only that something was there.
    missing: set[str] = field(default_factory=set)
    own_reads: set[str] = field(default_factory=set)  # The names of the workspace's own files that were read.
    blind_spot: str = ""  # Why the build may have read more than this.

    def add(self, other: Observation) -> None:
        self.read |= other.read
        self.tools |= other.tools
        self.listed |= other.listed
        self.found |= other.found
        self.missing |= other.missing
        self.own_reads |= other.own_reads
        self.blind_spot = self.blind_spot or other.blind_spot

    def shorten_missing(self, links: Mapping[str, str]) -> None:
        """Let one absent folder stand for all the headers that were sought in it."""

        @functools.cache
        def first_missing(folder: str) -> str | None:
            if not folder or os.path.exists(resolve(folder, links)):
                return None
            parent, slash, _ = folder.rpartition("/")
            return (first_missing(parent) or folder) if slash else f"{folder}/."

        self.missing = {first_missing(path.rpartition("/")[0]) or path for path in self.missing}


@dataclass
class _Program:
    """What one program did. If it opened nothing in the workspace, it is a wrapper or a driver."""

    events: dict[str, set[str]] = field(default_factory=dict)  # The paths, by the letter of the observer's Event.
    uses_workspace: bool = False


class Observer:
    """The log of the programs that run in one folder."""

    def __init__(self, folder: str) -> None:
        self._log = f"{folder}/{_LOG}"
        self._prefixes = tuple({f"{folder}/", f"{os.path.realpath(folder)}/"})
        self.clear()

    def clear(self) -> None:
        with open(self._log, "wb"):
            pass

    def variables(self, settings: Settings) -> dict[str, str]:
        """What to add to the environment of a program, so that it and its children are observed."""
        return {
            "LD_PRELOAD": f"{settings.get('LD_PRELOAD')} {_preloadable_path()}".strip(),
            "KILNJIT_OBSERVER_LOG": self._log,
            # A compiler cache would answer in place of the compiler, from a key that misses some of its inputs.
            "CCACHE_DISABLE": "1",
            "SCCACHE_RECACHE": "1",
        }

    def take(self, link_names: Set[str], by_link: Callable[[str], str], searched: Set[str]) -> Observation:
        """Read the log, and empty it.

        `links` are the names in this folder that lead to other folders, and `anchor` gives the name by which to record
        an absolute path. `searched` are the folders of PATH in which only programs are sought.
        """
        try:
            with open(self._log, "rb") as file:
                records = os.fsdecode(file.read()).split("\0")[:-1]
            self.clear()
        except OSError:
            return Observation(blind_spot="the log of what the compiler read could not be written")
        programs, made, unseen = self._programs(records)
        observation = Observation(blind_spot=f"{unseen} is static, or runs without LD_PRELOAD" if unseen else "")

        def recorded(paths: Iterable[str]) -> Iterable[str]:
            for path in paths:
                if path[0] != "/":
                    if path.partition("/")[0] in link_names:
                        yield path if "/" in path else f"{path}/."
                elif path not in made and (not path.startswith(_IGNORED) or path.startswith("/dev/shm/")):
                    yield by_link(path)

        # What wrappers write, such as logs, locks and ccache's statistics, is their own state and no input.
        state = {path for program in programs if not program.uses_workspace for path in program.events.get("w", ())}
        state_folders = {path.rpartition("/")[0] for path in state}
        for program in programs:
            read, found, missing, listed, started = (program.events.get(letter, set()) for letter in "rfmls")
            observation.own_reads |= {path for path in read if "/" not in path}
            if program.uses_workspace:
                configuration = {path for path in read if path.startswith("/etc/")}
            else:
                configuration, found, missing = read - state, found - state, missing - state
                found = _outside(listed & state_folders, found)
                listed = listed - state_folders
                read = set()
            observation.read.update(recorded(read - configuration))
            observation.tools.update(recorded(configuration))
            observation.tools.update(recorded(_outside(_SYSTEM_PROGRAMS, started)))
            observation.found.update(recorded(_outside(searched, found)))
            observation.missing.update(recorded(_outside(searched, missing)))
            # clang lists /opt in every build, in search of ROCm.
            observation.listed.update(recorded(listed - {"/opt"}))
        return observation

    def _programs(self, records: Sequence[str]) -> tuple[list[_Program], set[str], str]:
        """The programs, the paths that were written before they were ever read, and a program that was not seen."""
        programs: list[_Program] = []
        running: dict[str, _Program] = {}
        becoming: dict[str, str] = {}  # By process id, the program that it should start as next.
        spawned: dict[str, str] = {}
        started: dict[str, list[str]] = {}
        unseen: list[str] = []
        ever_read: set[str] = set()
        made: set[str] = set()
        for record in records:
            letter = record[:1]
            process, _, path = record[1:].partition(" ")
            if letter in ("x", "p"):
                (becoming if letter == "x" else spawned)[process] = path
                continue
            if letter == "n":
                becoming.pop(process, None)
            if letter == "s":
                started.setdefault(process, []).append(path)
                expected = becoming.pop(process, path)
                if not _is_program(expected, path):  # A static program ran in between, and then became this one.
                    unseen.append(expected)
            if letter == "s" or process not in running:
                programs.append(_Program())
                running[process] = programs[-1]
            path = self._relative(path)
            running[process].events.setdefault(letter, set()).add(path)
            if letter in ("r", "w") and path[0] != "/":
                running[process].uses_workspace = True
            if letter == "r":
                ever_read.add(path)
            elif letter == "w" and path not in ever_read:
                made.add(path)
        unseen += becoming.values()
        for process, expected in spawned.items():
            if not any(_is_program(expected, path) for path in started.get(process, ())):
                unseen.append(expected)
        return programs, made, self._relative(unseen[0]) if unseen else ""

    def _relative(self, path: str) -> str:
        """A path within this folder becomes relative to it. Any other stays absolute."""
        if "//" in path or "/./" in path or path.endswith(("/", "/.")):
            path = re.sub(r"/\.?(?=/|$)", "", path) or "/"
        for prefix in self._prefixes:
            if path.startswith(prefix) and not path.startswith("../", len(prefix)):
                return path[len(prefix) :]
            if path == prefix[:-1]:
                return "."
            if path.startswith(prefix):  # The folder has another name in each build.
                return os.path.dirname(os.path.realpath(prefix)) + path[len(prefix) + 2 :]
        return path or "/"


def _is_program(expected: str, started: str) -> bool:
    """`expected` is a path, or a name that was sought on PATH."""
    return expected in (started, os.path.basename(started))


def _outside(folders: Iterable[str], paths: Set[str]) -> set[str]:
    """The paths that are not directly in one of these folders."""
    excluded = set(folders)
    return {path for path in paths if path.rpartition("/")[0] not in excluded}


_library_descriptor: list[int] = []


def _preloadable_path() -> str:
    """LD_PRELOAD is split at spaces and colons, so a library whose path has one is named by a descriptor."""
    if not re.search(r"[\s:]", _LIBRARY):
        return _LIBRARY
    if not _library_descriptor:
        _library_descriptor.append(os.open(_LIBRARY, os.O_RDONLY))
    return f"/proc/{os.readlink('/proc/self')}/fd/{_library_descriptor[0]}"


def first_unseen(expected: Iterable[str], observation: Observation, links: Mapping[str, str]) -> str | None:
    """The first of these files that exists and that the log does not show as read, under any name."""
    others = [path for path in expected if path not in observation.read]
    if not others:
        return None
    read = set(file_state.identities(observation.read | observation.tools, links))
    for path, identity in zip(others, file_state.identities(others, links), strict=True):
        if identity and identity not in read:
            return path
    return None


def parse_depfile(text: bytes, escapes_dollars: bool) -> list[str]:
    """The prerequisites in the first Makefile rule. Only spaces part them, since clang and nvcc leave tabs as they are.

    nvcc escapes only spaces; g++ and clang also `$`, `#` and `:`.
    """
    rule = os.fsdecode(text).replace("\\\n", " ").partition(":")[2].partition("\n")[0]
    escape = r"\\([ \t#:])|\$(\$)" if escapes_dollars else r"\\([ \t])()"
    return [re.sub(escape, r"\1\2", word) for word in re.findall(r"(?:\\ |[^ \t])(?:\\ |[^ ])*", rule)]
