"""Checks the options of `load`, `inline` and `build` as soon as they are given, and makes their paths absolute."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from kilnjit._model import flags
from kilnjit._model.dtypes import dtype_name
from kilnjit._model.flags import Word
from kilnjit._model.recipe import Framework
from kilnjit._system.paths import absolute_path, one_line
from kilnjit._system.settings import DEFAULT_TIMEOUT, MAX_TIMEOUT, Settings
from kilnjit.errors import ArgumentError, suggestion

IDENTIFIER = r"[A-Za-z_]\w*"
# Matches a macro's name with optional parameters, such as "N" or "MAX(a, b)".
_MACRO_NAME = IDENTIFIER + r"(\([\w, .]*\))?"
# Matches a language standard, such as "20", "c++2b" or "gnu11".
_STANDARD = r"(c\+\+|gnu\+\+|c|gnu)?\d[\dabcxyz]"
# Matches a list item that seems to contain several words, such as "-I include" or "-DA=1 -O2". A compiler would
# silently treat the whole item as one macro or one path.
_SEVERAL_FLAGS = r"-[DUIL](\s|.*\s--?[A-Za-z])|-i(system|quote).*\s--?[A-Za-z]"
# Matches a library that is given as a path or a flag, such as "lib/x", "libx.a" or "-lx", and not as a bare name.
_LIBRARY_PATH_OR_FLAG = r"/|^-l|\.(a|so|o)$"
# Two numbers below this limit, such as (9, 0), are one compute capability. Larger ones, like (80, 90), are two targets.
_CAPABILITY_PART_LIMIT = 20
# Flags that cannot change the source's declarations or values: those for warnings, optimisation, debugging and linking.
_KEEPS_THE_MEANING = r"-(W(?!p,).*|w|v|O.*|g.*|pedantic.*|mtune=.*|f(no-)?(unroll|tree-|inline).*|Xptxas.*|[lL].*)"


class Options(NamedTuple):
    include_dirs: tuple[str, ...] = ()
    defines: tuple[tuple[str, str | None], ...] = ()
    flags: tuple[Word, ...] = ()
    host_flags: tuple[Word, ...] = ()
    link_flags: tuple[Word, ...] = ()
    libraries: tuple[Word, ...] = ()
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
    timeout: float | None = None
    env_prefix: str = ""
    dtypes: tuple[tuple[str, str], ...] = ()
    # Users cannot pass the fields below. They are set by environment variables, or by integrations like kilnjit.torch.
    first_roots: tuple[str, ...] = ()  # Cache folders that take precedence over KILNJIT_CACHE_DIR.
    default_timeout: float = DEFAULT_TIMEOUT  # Used if neither `timeout` nor KILNJIT_TIMEOUT is given.
    cpp_flags: tuple[Word, ...] = ()  # If set, replaces `flags` and `host_flags` for C++ files.
    backend: str = ""  # If set, forces a back end such as "cuda", so plain C++ files get its headers and runtime too.
    framework: Framework | None = None
    modes: tuple[str, ...] = ()  # As in Recipe.
    print_commands: bool = False
    print_log: bool = False
    dumps: tuple[str, ...] = ()

    @property
    def asks_for_reports(self) -> bool:
        return any((self.forbid_spills, self.forbid_local_memory, self.print_commands, self.print_log, self.dumps))

    @property
    def meaning(self) -> tuple[object, ...]:
        """Return the options that affect how the source is parsed. They can change a variable's type or value."""
        words = (*self.flags, *self.host_flags, *self.cpp_flags)
        relevant = tuple(word for word in words if not re.fullmatch(_KEEPS_THE_MEANING, word.text))
        return (self.include_dirs, self.defines, self.std, self.cutlass, self.nccl, relevant)

    def updated(self, given: Mapping[str, object]) -> "Options":
        """Return these options with the given keywords applied. Dicts are merged, and None restores a default."""
        changes: dict[str, Any] = {}
        for name, value in given.items():
            if name not in _PARSERS:
                advice = suggestion(name, NAMES) or f" The options are {', '.join(NAMES)}."
                raise ArgumentError(f"{name!r} is not an option.{advice}")
            if value is None:
                changes[name] = Options._field_defaults[name]
                continue
            parsed = _PARSERS[name](name, value)
            if name in ("defines", "dtypes"):
                merged = dict(getattr(self, name)) | dict(parsed)
                parsed = tuple(sorted(merged.items()))
            changes[name] = parsed
        return self._replace(**changes)

    def under(self, settings: Settings) -> "Options":
        """Return these options, overridden by the environment variables whose names start with `env_prefix`."""
        if not self.env_prefix:
            return self
        prefix = self.env_prefix + "_"

        def any_on(*names: str) -> bool:
            return any(settings.switch(prefix + name) for name in names)

        compiler = settings.get(prefix + "NVCC_COMPILER") or self.compiler
        if any_on("USE_NVRTC"):
            compiler = "nvrtc"
        elif settings.get(prefix + "USE_NVRTC") and compiler in ("auto", "nvrtc"):
            compiler = "nvcc"  # The variable turns NVRTC off explicitly.
        std = settings.get(prefix + "CPP_STANDARD") or self.std or "20"
        return self._replace(
            first_roots=tuple(settings.folders(prefix + "CACHE_DIR")) or self.first_roots,
            compiler=_parse_compiler(prefix + "NVCC_COMPILER", compiler),
            std=_parse_std(prefix + "CPP_STANDARD", std),
            flags=self.flags + flags.read(settings.words(prefix + "EXTRA_FLAGS")),
            lineinfo=self.lineinfo or any_on("DEBUG", "WITH_LINEINFO"),
            print_commands=any_on("DEBUG", "PRINT_COMPILER_COMMAND"),
            print_log=any_on("DEBUG", "PTXAS_VERBOSE"),
            forbid_local_memory=self.forbid_local_memory or any_on("PTXAS_CHECK", "CHECK_NO_LOCAL_MEMORY"),
            forbid_spills=self.forbid_spills or any_on("CHECK_NO_SPILLS"),
            dumps=tuple(kind for kind in ("ptx", "sass") if any_on("DUMP_ASM", f"DUMP_{kind.upper()}")),
        )

    def applied_to(self, settings: Settings) -> Settings:
        """Return `settings`, updated with the options that affect how a build runs but not the resulting binary."""
        return settings.with_timeout(self.timeout, self.default_timeout)._replace(
            first_roots=self.first_roots,
            keep="" if self.keep is True else self.keep or None,
            print_commands=self.print_commands,
            has_arch_option=self.arch.lower() not in ("", "native"),
        )


def _wrong_value(name: str, wanted: str, value: object) -> ArgumentError:
    return ArgumentError(f"{name} needs {wanted}, but got {value!r}.")


def _string_list(name: str, value: object) -> list[str]:
    if isinstance(value, str | os.PathLike):
        value = [value]
    if not isinstance(value, Iterable) or isinstance(value, Mapping | set | frozenset | bytes):
        raise _wrong_value(name, "a list of strings", value)
    return [one_line(name, item) for item in value]


def _checked_mapping(name: str, value: object, key_pattern: str) -> Mapping[str, object]:
    def is_valid(key: object) -> bool:
        return isinstance(key, str) and re.fullmatch(key_pattern, key) is not None

    if not isinstance(value, Mapping) or not all(is_valid(key) for key in value):
        raise _wrong_value(name, "a dict whose keys are C++ names", value)
    return value


def _parse_include_dirs(name: str, value: object) -> tuple[str, ...]:
    return tuple(absolute_path(name, item) for item in _string_list(name, value))


def _parse_flags(name: str, value: object) -> tuple[Word, ...]:
    if isinstance(value, str) and len(value.split()) > 1:
        raise ArgumentError(f"{name} needs a list with one word in each item, such as {value.split()!r}.")
    items = [item for item in _string_list(name, value) if item]
    for item in items:
        if '"' not in item and re.match(_SEVERAL_FLAGS, item):
            raise ArgumentError(
                f"{name} has {item!r}, which the compiler would take as one flag. Give {item.split()!r}. "
                "If it really is one macro or folder that contains spaces, use defines= or include_dirs=."
            )
    return flags.read(items)


def _parse_libraries(name: str, value: object) -> tuple[Word, ...]:
    items = _string_list(name, value)
    return flags.read([item if re.search(_LIBRARY_PATH_OR_FLAG, item) else f"-l{item}" for item in items])


def _parse_defines(name: str, value: object) -> tuple[tuple[str, str | None], ...]:
    macros = _checked_mapping(name, value, _MACRO_NAME)
    return tuple((macro, _macro_text(name, macro, item)) for macro, item in macros.items())


def _macro_text(name: str, macro: str, value: Any) -> str | None:
    is_array_scalar = hasattr(value, "item") and getattr(value, "shape", None) == ()
    if is_array_scalar:
        value = value.item()
    if value is None:
        return None
    if isinstance(value, float):
        return repr(value)
    if isinstance(value, int):
        return repr(int(value))  # Turns a bool or an enum member into digits.
    return one_line(f"{name}[{macro!r}], if it is not a number,", value)


def _parse_dtypes(name: str, value: object) -> tuple[tuple[str, str], ...]:
    pairs = []
    for parameter, given in _checked_mapping(name, value, IDENTIFIER).items():
        dtype = dtype_name(given)
        if not dtype:
            raise _wrong_value(name, "NumPy or torch dtypes as its values", value)
        pairs.append((parameter, dtype))
    return tuple(pairs)


def _parse_std(name: str, value: object) -> str:
    text = str(value).lower()
    if not re.fullmatch(_STANDARD, text):
        raise _wrong_value(name, "a standard such as 20 or 'c++20'", value)
    return f"c++{text}" if text[0].isdigit() else text


def _parse_arch(name: str, value: object) -> str:
    if not isinstance(value, list | tuple):
        return str(value)
    is_pair = isinstance(value, tuple) and len(value) == 2
    if is_pair and all(isinstance(part, int) and part < _CAPABILITY_PART_LIMIT for part in value):
        major, minor = value  # torch.cuda.get_device_capability() returns such a pair.
        return f"{major}.{minor}"
    return ";".join(str(target) for target in value)


def _parse_compiler(name: str, value: object) -> str:
    text = one_line(name, value)
    return absolute_path(name, text) if "/" in text else text


def _parse_switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise _wrong_value(name, "True or False", value)
    return bool(value)


def _parse_switch_or_path(name: str, value: object) -> bool | str:
    return value if isinstance(value, bool) else absolute_path(name, value)


def _parse_timeout(name: str, value: Any) -> float:
    is_positive_number = isinstance(value, int | float) and not isinstance(value, bool) and value > 0
    if not is_positive_number:
        raise _wrong_value(name, "a positive number of seconds", value)
    return float(min(value, MAX_TIMEOUT))


def _parse_env_prefix(name: str, value: object) -> str:
    return one_line(name, value).rstrip("_")


# Each parser takes the option's name and the user's value, and returns the value for the field of Options.
_PARSERS: dict[str, Callable[[str, object], Any]] = {
    "include_dirs": _parse_include_dirs,
    "defines": _parse_defines,
    "flags": _parse_flags,
    "host_flags": _parse_flags,
    "link_flags": _parse_flags,
    "libraries": _parse_libraries,
    "std": _parse_std,
    "arch": _parse_arch,
    "compiler": _parse_compiler,
    "cutlass": _parse_switch_or_path,
    "nccl": _parse_switch_or_path,
    "keep": _parse_switch_or_path,
    "fast_math": _parse_switch,
    "lineinfo": _parse_switch,
    "debug": _parse_switch,
    "lto": _parse_switch,
    "forbid_spills": _parse_switch,
    "forbid_local_memory": _parse_switch,
    "timeout": _parse_timeout,
    "env_prefix": _parse_env_prefix,
    "dtypes": _parse_dtypes,
}
NAMES = tuple(_PARSERS)
