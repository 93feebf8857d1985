"""Takes a snapshot of the environment, and interprets the variables in it."""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from kilnjit._system import environment, log
from kilnjit._system.paths import absolute, working_folder
from kilnjit.errors import ArgumentError, ToolchainError

DEFAULT_CACHE_SIZE = "10G"
DEFAULT_CACHE_FILES = 200_000
DEFAULT_TIMEOUT = 3600.0
MAX_TIMEOUT = 1e18  # Caps the timeout, since a huge int cannot be converted to a float.
_OFF = ("", "0", "false", "no", "off")
_ON = ("1", "true", "yes", "on")
# Variables that turn a feature on by naming a path or a URL.
_FEATURE_VARIABLES = ("KILNJIT_CAPTURE", "KILNJIT_RECORD", "KILNJIT_BUNDLE", "KILNJIT_REMOTE")
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH")
_TOOLCHAIN_VARIABLES = """
    CC CXX COMPILER_PATH GCC_EXEC_PREFIX CCC_OVERRIDE_OPTIONS CUDACXX CUDA_HOME CUDA_PATH NVCC_PREPEND_FLAGS
    NVCC_APPEND_FLAGS NVCC_CCBIN CUTLASS_PATH TORCHINDUCTOR_CUTLASS_DIR NCCL_HOME NCCL_ROOT PTO_LIB_PATH
    ASCEND_HOME_PATH ASCEND_TOOLKIT_HOME PYTORCH_NVCC CUDA_INC_PATH CUDNN_HOME CUDNN_PATH
""".split()
# nvcc adds what these variables hold to the commands of its stages.
NVCC_STAGE_VARIABLES = """
    LIBRARIES NVLINK_FLAGS INCLUDES SYSTEM_INCLUDES CUDAFE_FLAGS NVVM_FLAGS NV_NVVM_VERSION PTXAS_FLAGS OCG_FLAGS
""".split()
# Matches a size in lower case, such as "10g", "1.5 gib", "500mb" or "4096".
_SIZE_PATTERN = r"(?P<number>\d+(?:\.\d+)?)\s*(?:(?P<unit>[kmgt])(?:i?b)?|b)?"
_UNIT_BYTES = {"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}

# The bundles (collections of prebuilt binaries) that `kilnjit.add_bundle` has added in this process.
added_bundles: list[str] = []
# The same list, one path per line, for the process that serves this one's on-demand kernels.
ADDED_BUNDLES_VARIABLE = "_KILNJIT_ADDED_BUNDLES"


class Settings(NamedTuple):
    """How and where to build: a snapshot of the environment, plus the options that do not affect the built binary."""

    env: Mapping[str, str]
    first_roots: tuple[str, ...] = ()  # Cache folders that take precedence over those in KILNJIT_CACHE_DIR.
    timeout: float = DEFAULT_TIMEOUT
    # Where to keep build folders for inspection. "" keeps them in the temporary folder. None means they are deleted.
    keep: str | None = None
    print_commands: bool = False
    has_arch_option: bool = False
    # The "short route" prunes unused code from torch's headers. This is why it failed earlier, or "" if it has not.
    short_route_problem: str = ""
    keeps_all_bodies: bool = False  # When pruning, keep every function body instead of guessing which are called.

    def get(self, name: str) -> str:
        """Return an environment variable's value without surrounding spaces, or an empty string if it is not set."""
        return self.env.get(name, "").strip()

    def switch(self, name: str) -> bool:
        value = self.get(name).lower()
        if value in _OFF:
            return False
        if value in _ON or value.isdecimal():
            return True
        raise ArgumentError(f"{name} must be 0 or 1, but is {self.get(name)!r}.")

    def is_off(self, name: str) -> bool:
        return self.get(name).lower() in _OFF

    def number(self, name: str, least: int = 1) -> int | None:
        value = self.get(name)
        if not value:
            return None
        if not value.isdecimal() or int(value) < least:
            wanted = "a positive whole number" if least else "a whole number"
            raise ArgumentError(f"{name} must be {wanted}, but is {value!r}.")
        return int(value)

    def with_timeout(self, given: float | None = None, default: float = DEFAULT_TIMEOUT) -> "Settings":
        """Return these settings with a time limit. `given` overrides KILNJIT_TIMEOUT, which overrides `default`."""
        value = self.get("KILNJIT_TIMEOUT")
        try:
            seconds = given or float(value or default)
        except ValueError:
            seconds = 0.0
        if not seconds > 0:  # NaN fails this test too.
            raise ArgumentError(f"KILNJIT_TIMEOUT must be a positive number of seconds, but is {value!r}.")
        return self._replace(timeout=min(seconds, MAX_TIMEOUT))

    def words(self, name: str) -> list[str]:
        """Split a variable that holds flags or a command, as a shell would split it."""
        value = self.get(name)
        has_quoting = '"' in value or "'" in value or "\\" in value
        if not has_quoting:
            return value.split()
        import shlex

        try:
            return shlex.split(value)
        except ValueError as error:
            raise ToolchainError(f"{name}={value} cannot be split into words: {error}.") from None

    def folders(self, name: str) -> list[str]:
        """Split a colon-separated variable into absolute paths. Skip relative paths if the working folder is gone."""
        paths = [os.path.expanduser(part) for part in self.get(name).split(":") if part]
        return [os.path.abspath(path) for path in paths if path.startswith("/") or working_folder()]

    def without(self, *names: str) -> "Settings":
        return self._replace(env={name: value for name, value in self.env.items() if name not in names})

    def with_toolchain_of(self, other: "Settings") -> "Settings":
        """Return a copy that takes from `other` the variables that choose compilers, their flags and search paths."""
        names = (*_SEARCH_PATHS, *_TOOLCHAIN_VARIABLES, *NVCC_STAGE_VARIABLES)
        kept = {name: other.env[name] for name in names if name in other.env}
        return self._replace(env={**self.without(*names).env, **kept})

    def with_absolute_folders(self) -> "Settings":
        """Return these settings with search paths that do not depend on the working folder."""
        paths = {name: ":".join(self.folders(name)) for name in _SEARCH_PATHS if name in self.env}
        return self._replace(env={**self.env, **paths})

    def with_search_paths_as_gcc_reads_them(self) -> "Settings":
        """Return settings in which an empty entry of a search path means the working folder, and `~` is a name."""
        entries = {name: self.env[name].split(":") for name in _SEARCH_PATHS if self.env.get(name)}
        paths = {name: ":".join(os.path.join(".", entry) for entry in entries[name]) for name in entries}
        return self._replace(env={**self.env, **paths})

    @property
    def nvcc_stage_variables(self) -> dict[str, str]:
        return {name: self.get(name) for name in NVCC_STAGE_VARIABLES if self.get(name)}

    @property
    def bundle_paths(self) -> list[str]:
        return [*self.folders("KILNJIT_BUNDLE"), *added_bundles]

    @property
    def cache_roots(self) -> list[str]:
        """Return the cache folders that the user chose, if any."""
        return list(dict.fromkeys([*self.first_roots, *self.folders("KILNJIT_CACHE_DIR")]))

    @property
    def default_cache_root(self) -> str | None:
        for base in (self.get("XDG_CACHE_HOME"), os.path.join(self.get("HOME"), ".cache")):
            if os.path.isabs(base):
                return os.path.join(base, "kilnjit")
        return None

    @property
    def cache_bytes(self) -> int:
        return parse_size(self.get("KILNJIT_CACHE_SIZE") or DEFAULT_CACHE_SIZE, "KILNJIT_CACHE_SIZE")

    @property
    def cache_files(self) -> int:
        return self.number("KILNJIT_CACHE_FILES") or DEFAULT_CACHE_FILES

    @property
    def compile_policy(self) -> str:
        policy = self.get("KILNJIT_COMPILE").lower() or "allow"
        if policy not in ("allow", "warn", "forbid"):
            raise ArgumentError(f"KILNJIT_COMPILE must be allow, warn or forbid, but is {policy!r}.")
        return policy

    @property
    def defers_kernels(self) -> bool:
        """Say whether an extension's kernels are compiled at their first use, and not with the extension."""
        choice = self.get("KILNJIT_KERNELS").lower() or "all"
        if choice not in ("all", "on-demand"):
            raise ArgumentError(f"KILNJIT_KERNELS must be all or on-demand, but is {choice!r}.")
        return choice == "on-demand"

    @property
    def names_target(self) -> bool:
        """Say whether the user has chosen a target architecture. If not, any binary that runs on the device will do."""
        return self.has_arch_option or self.get("KILNJIT_ARCH").lower() not in ("", "native")

    @property
    def may_measure(self) -> bool:
        """Say whether the tuner may benchmark an operator's candidates."""
        mode = self.get("KILNJIT_TUNE").lower() or "on"
        if mode not in (*_ON, *_OFF):
            raise ArgumentError(f"KILNJIT_TUNE must be on or off, but is {mode!r}.")
        return mode in _ON and self.compile_policy != "forbid"

    @property
    def why_full_build(self) -> str:
        """Return the reason why torch's headers must not be pruned, or "" if pruning is allowed."""
        return "KILNJIT_FULL_BUILD is set" if self.switch("KILNJIT_FULL_BUILD") else self.short_route_problem

    @property
    def header_path(self) -> list[str]:
        return [folder for name in ("CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH") for folder in self.folders(name)]

    @property
    def temp_folders(self) -> list[str]:
        return list(dict.fromkeys([*self.folders("TMPDIR")[:1], "/tmp", "/var/tmp", "/dev/shm"]))

    def which(self, program: str) -> str | None:
        """Return the absolute path of a program, or None if it is not found.

        shutil.which is not used because importing shutil would take a fifth of the start-up time when all is cached.
        """
        folders = [""] if "/" in program else self.search_path
        for folder in folders:
            path = os.path.join(folder, program)
            if os.access(path, os.X_OK) and os.path.isfile(path):
                return absolute(path)
        return None

    @property
    def search_path(self) -> list[str]:
        return self.folders("PATH") or ["/usr/bin", "/bin"]


def read() -> Settings:
    env = environment.snapshot()
    for name in _FEATURE_VARIABLES:
        if name in env and not is_set(name):
            del env[name]
    return Settings(env).with_timeout()


def is_set(name: str) -> bool:
    """Say whether a path or URL variable, such as KILNJIT_REMOTE, is enabled. `0` and `false` count as unset."""
    value = environment.get(name)
    if value.lower() in _ON:
        log.warn_once(name, f"{name} needs a path, so {value!r} is used as a path. If you mean that, write ./{value}.")
    return value.lower() not in _OFF


def parse_size(text: str, name: str) -> int:
    """Convert a size such as `10G`, `1.5 GiB` or `500mb` to bytes. Units are powers of 1024."""
    match = re.fullmatch(_SIZE_PATTERN, text.strip().lower())
    if not match:
        raise ArgumentError(f"{name} must be a size such as 10G or 500M, but is {text!r}.")
    unit_bytes = _UNIT_BYTES.get(match["unit"], 1)
    return int(float(match["number"]) * unit_bytes)
