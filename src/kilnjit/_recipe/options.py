"""The options of `load`, `inline` and `build`: checked at once, with relative paths made absolute."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kilnjit._call.dtypes import dtype_name
from kilnjit._recipe import flags as flag_rules
from kilnjit._recipe.recipe import Framework
from kilnjit._system import log
from kilnjit._system.paths import absolute_path, one_line
from kilnjit._system.settings import DEFAULT_TIMEOUT, Settings
from kilnjit.errors import ArgumentError, suggestion

IDENTIFIER = r"[A-Za-z_]\w*"


class Options(NamedTuple):
    include_dirs: tuple[str, ...] = ()
    defines: tuple[tuple[str, str | None], ...] = ()
    flags: tuple[flag_rules.Word, ...] = ()
    host_flags: tuple[flag_rules.Word, ...] = ()
    link_flags: tuple[flag_rules.Word, ...] = ()
    libraries: tuple[flag_rules.Word, ...] = ()
    std: str = ""
    arch: str = ""
    compiler: str = "auto"
    cutlass: bool | str = False
    nccl: bool | str = False
    fast_math: bool = False
    lineinfo: bool = False
    debug: bool = False
    lto: bool = False
    forbid_spills: bool = False
    forbid_local_memory: bool = False
    keep: bool | str = False
    timeout: float = DEFAULT_TIMEOUT
    env_prefix: str = ""
    dtypes: tuple[tuple[str, str], ...] = ()
    # Only variables and integrations set these.
    first_roots: tuple[str, ...] = ()
    cpp_flags: tuple[flag_rules.Word, ...] = ()  # If given, C++ files get these in place of the other flags.
    backend: str = ""  # If given, this back end builds the sources. C++ files then get its headers and runtime.
    framework: Framework | None = None
    precompile_header: bool = False
    print_commands: bool = False
    print_log: bool = False
    dumps: tuple[str, ...] = ()

    @property
    def asks_for_reports(self) -> bool:
        return any((self.forbid_spills, self.forbid_local_memory, self.print_commands, self.print_log, self.dumps))

    def updated(self, given: Mapping[str, object]) -> "Options":
        """These options with those given. Dictionaries are merged; None restores a default."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name not in _READERS:
                advice = suggestion(name, NAMES) or f" The options are {', '.join(NAMES)}."
                raise ArgumentError(f"{name!r} is not an option.{advice}")
            changes[name] = Options._field_defaults[name] if value is None else _READERS[name](name, value)
            if value is not None and name in ("defines", "dtypes"):
                changes[name] = tuple(sorted(dict((*getattr(self, name), *changes[name])).items()))
        return self._replace(**changes)

    def under(self, settings: Settings) -> "Options":
        """These options after the variables that `env_prefix` names, which have the last word."""
        if not self.env_prefix:
            return self
        prefix = self.env_prefix + "_"

        def on(*names: str) -> bool:
            return any(settings.switch(prefix + name) for name in names)

        compiler = settings.get(prefix + "NVCC_COMPILER") or self.compiler
        if on("USE_NVRTC"):
            compiler = "nvrtc"
        elif settings.get(prefix + "USE_NVRTC") and compiler in ("auto", "nvrtc"):
            compiler = "nvcc"
        return self._replace(
            first_roots=tuple(settings.folders(prefix + "CACHE_DIR")) or self.first_roots,
            compiler=_compiler(prefix + "NVCC_COMPILER", compiler),
            std=_std(prefix + "CPP_STANDARD", settings.get(prefix + "CPP_STANDARD") or self.std or "20"),
            flags=self.flags + flag_rules.read(settings.words(prefix + "EXTRA_FLAGS")),
            lineinfo=self.lineinfo or on("DEBUG", "WITH_LINEINFO"),
            print_commands=on("DEBUG", "PRINT_COMPILER_COMMAND"),
            print_log=on("DEBUG", "PTXAS_VERBOSE"),
            forbid_local_memory=self.forbid_local_memory or on("PTXAS_CHECK", "CHECK_NO_LOCAL_MEMORY"),
            forbid_spills=self.forbid_spills or on("CHECK_NO_SPILLS"),
            dumps=tuple(kind for kind in ("ptx", "sass") if on("DUMP_ASM", f"DUMP_{kind.upper()}")),
        )

    def applied_to(self, settings: Settings) -> Settings:
        keep = "" if self.keep is True else self.keep or None
        return settings._replace(
            first_roots=self.first_roots,
            timeout=self.timeout,
            keep=keep,
            print_commands=self.print_commands,
            precompile_header=self.precompile_header,
        )


def _refuse(name: str, wanted: str, value: object) -> ArgumentError:
    return ArgumentError(f"{name} needs {wanted}, but got {value!r}.")


def _items(name: str, value: object) -> list[str]:
    if isinstance(value, str | os.PathLike):
        value = [value]
    if not isinstance(value, Iterable) or isinstance(value, Mapping | set | frozenset | bytes):
        raise _refuse(name, "a list of strings", value)
    return [one_line(name, item) for item in value]


def _flags(name: str, value: object) -> tuple[flag_rules.Word, ...]:
    if isinstance(value, str) and len(value.split()) > 1:
        raise ArgumentError(f"{name} needs a list with one word in each item, such as {value.split()!r}.")
    items = [item for item in _items(name, value) if item]
    for item in items:
        # A compiler takes all of such an item as one macro or one path, and does not complain.
        if '"' not in item and re.match(r"-[DUIL](\s|.*\s--?[A-Za-z])|-i(system|quote).*\s--?[A-Za-z]", item):
            log.warn(
                f"{name} has {item!r}, which the compiler takes as one flag. If it is more, give {item.split()!r}."
            )
    return flag_rules.read(items)


def _libraries(name: str, value: object) -> tuple[flag_rules.Word, ...]:
    items = _items(name, value)
    return flag_rules.read([item if re.search(r"/|^-l|\.(a|so|o)$", item) else f"-l{item}" for item in items])


def _mapping(name: str, value: object, pattern: str) -> Mapping[str, object]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and re.fullmatch(pattern, key) for key in value):
        raise _refuse(name, "a dict whose keys are C++ names", value)
    return value


def _defines(name: str, value: object) -> tuple[tuple[str, str | None], ...]:
    def spell(key: str, item: object) -> str | None:
        item = item.item() if hasattr(item, "item") and getattr(item, "shape", None) == () else item
        if isinstance(item, int | float):
            return repr(item if isinstance(item, float) else int(item))
        return None if item is None else one_line(f"{name}[{key!r}], if it is not a number,", item)

    macros = _mapping(name, value, IDENTIFIER + r"(\([\w, .]*\))?")
    return tuple((key, spell(key, item)) for key, item in macros.items())


def _dtypes(name: str, value: object) -> tuple[tuple[str, str], ...]:
    given = _mapping(name, value, IDENTIFIER)
    names = {key: dtype_name(item) or "" for key, item in given.items()}
    if not all(names.values()):
        raise _refuse(name, "NumPy or torch dtypes as its values", value)
    return tuple(names.items())


def _std(name: str, value: object) -> str:
    text = str(value).lower()
    if not re.fullmatch(r"(c\+\+|gnu\+\+|c|gnu)?\d[\dabcxyz]", text):
        raise _refuse(name, "a standard such as 20 or 'c++20'", value)
    return f"c++{text}" if text[0].isdigit() else text


def _arch(name: str, value: object) -> str:
    parts = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, tuple) and len(value) == 2 and all(isinstance(part, int) and part < 20 for part in value):
        parts = [f"{value[0]}.{value[1]}"]  # torch.cuda.get_device_capability()
    return ";".join(str(part) for part in parts)


def _compiler(name: str, value: object) -> str:
    text = one_line(name, value)
    return absolute_path(name, text) if "/" in text else text


def _switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise _refuse(name, "True or False", value)
    return bool(value)


def _switch_or_path(name: str, value: object) -> bool | str:
    return value if isinstance(value, bool) else absolute_path(name, value)


def _timeout(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise _refuse(name, "a positive number of seconds", value)
    return float(min(value, 1e18))  # A larger int may not fit a float.


_READERS: dict[str, Callable[[str, object], object]] = {
    "include_dirs": lambda name, value: tuple(absolute_path(name, item) for item in _items(name, value)),
    "defines": _defines,
    **dict.fromkeys(("flags", "host_flags", "link_flags"), _flags),
    "libraries": _libraries,
    "std": _std,
    "arch": _arch,
    "compiler": _compiler,
    **dict.fromkeys(("cutlass", "nccl", "keep"), _switch_or_path),
    **dict.fromkeys(("fast_math", "lineinfo", "debug", "lto", "forbid_spills", "forbid_local_memory"), _switch),
    "timeout": _timeout,
    "env_prefix": lambda name, value: one_line(name, value).rstrip("_"),
    "dtypes": _dtypes,
}
NAMES = tuple(_READERS)
