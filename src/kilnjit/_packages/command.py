"""Parses a command of g++, clang or nvcc that compiles one source to an object.

kilnjit runs compilers in another folder, and caches only the object. So it takes a command only if it knows that each
flag names no file, apart from the paths that it rewrites, and writes no other output.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kilnjit._model import flags
from kilnjit._model.flags import Word
from kilnjit._system.paths import absolute

_HOST_COMPILER = r"(.+-)?(?P<driver>gcc|cc|clang|g\+\+|c\+\+|clang\+\+)(-[\d.]+)?"
_LANGUAGES = {".c": "c", ".cc": "c++", ".cpp": "c++", ".cxx": "c++", ".cu": "cuda"}
_LANGUAGES_OF_X = {"c": "c", "c++": "c++", "cu": "cuda"}
_OWN_FILE_OF_NVCC = r"tmpxft_|.*\.cudafe1\."

_FOLDER_FLAGS = {"-I": "-I", "--include-path": "-I", "-isystem": "-isystem", "--system-include": "-isystem"}
_HOST_FOLDER_FLAGS = {**_FOLDER_FLAGS, "-iquote": "-iquote", "-idirafter": "-idirafter"}
_DEPFILE_FLAGS = ("-MD", "--generate-dependencies-with-compile")
_USER_DEPFILE_FLAGS = ("-MMD", "--generate-nonsystem-dependencies-with-compile")

# These -f flags read or write another file, or stop before the object.
_HAS_OTHER_FILES = (
    r"(no-)?(profile|auto-profile|test-coverage|coverage|branch-prob|dump|time|stack-usage|callgraph|save|opt-info"
    r"|plugin|module|deps|syntax-only|pch|crash|diagnostics-format|sanitize-\w+list|preprocessed|working-directory)"
)
_HOST_FLAG = (
    rf"-[DU].+|-O\w*|-g(\d|gdb\d?|dwarf(-\d)?|line-tables-only)?|-gz|-Wa,--noexecstack|-W(?![pa],).*|-Wp,-[DU][^,]+|-w|-m[\w=+.,-]+"
    rf"|-std=.+|-stdlib=.+|-pthread|-pipe|-pedantic(-errors)?|-nostdinc(\+\+)?|--param=.+|--sysroot=/.*|-B/.*|-[lL].+"
    rf"|-f(?!{_HAS_OTHER_FILES})[\w+-]+(=[\w,+-]*)?|-f(debug|macro|file)-prefix-map=.+"
)
_HOST_FLAGS_WITH_VALUE = {"-D": "", "-U": "", "-B": "", "-L": "", "-l": "", "--param": "=", "--sysroot": "="}

_NVCC_SWITCH = r"""--?(
    expt-relaxed-constexpr|(expt-)?extended-lambda|use_fast_math|lineinfo|generate-line-info|g|debug|G|device-debug
    |w|disable-warnings|m64|restrict|res-usage|resource-usage|no-compress|allow-unsupported-compiler|src-in-ptx
    |source-in-ptx|extra-device-vectorization|display-error-number|forward-unknown-to-host-(compiler|linker)|Wreorder
    |Wno-deprecated-(gpu-targets|declarations)|Wdefault-stream-launch|Wext-lambda-captures-this|no-exceptions|[Ot]\d+|[DU].+
)"""
_NVCC_FLAG_WITH_VALUE = r"""--?(
    D|U|define-macro|undefine-macro|O|optimize|std|gencode|generate-code|arch|gpu-architecture|code|gpu-code|t|threads
    |Xptxas|ptxas-options|Xcudafe|Xfatbin|Xcicc|maxrregcount|ftz|prec-div|prec-sqrt|fmad|default-stream|Werror|dopt
    |diag-(suppress|warn|error)|split-compile|compress-mode|ftemplate-(depth|backtrace-limit)|Ofc|Ofast-compile
    |static-global-template-stub|device-entity-has-hidden-visibility|cudart|rdc|relocatable-device-code|l|L
)"""
_SHELL_SYNTAX = r"[`$\n]"  # nvcc runs its stages through a shell.


class UnknownCommand(Exception):
    """The command must be run as it is. The message says why."""


class Depfile(NamedTuple):
    path: str
    targets: list[str]  # Each is already quoted for make.
    lists_system_headers: bool
    has_phony_rules: bool


class CompileCommand(NamedTuple):
    compiler: str
    host_compiler: str  # nvcc's -ccbin, or "".
    source: str
    lang: str
    output: str
    flags: list[Word]
    folders_as_given: dict[str, str]  # By their absolute paths.
    depfile: Depfile | None


def is_nvcc(compiler: str) -> bool:
    return os.path.basename(compiler) == "nvcc"


def parse(compiler: str, arguments: Sequence[str]) -> CompileCommand:
    """Raise UnknownCommand unless every word of the command is understood."""
    if not _is_compiler(compiler):
        raise UnknownCommand(f"{compiler} is not g++, clang or nvcc")
    parser = _CommandParser(compiler)
    parser.read(arguments, nesting=0)
    return parser.command()


def object_of(compiler: str, arguments: Sequence[str]) -> str | None:
    """Return the object that a command compiles from one C++ or CUDA source, even if `parse` refuses the command."""
    sources = [word for word in arguments if _LANGUAGES.get(os.path.splitext(word)[1], "c") != "c"]
    if not _is_compiler(compiler) or len(sources) != 1 or {"-c", "--compile", "-dc"}.isdisjoint(arguments):
        return None
    name = os.path.basename(sources[0])
    if re.match(_OWN_FILE_OF_NVCC, name):
        return None
    named = [value for flag, value in itertools.pairwise(arguments) if flag in ("-o", "--output-file")]
    return named[-1] if named else f"{os.path.splitext(name)[0]}.o"


def _is_compiler(program: str) -> bool:
    return is_nvcc(program) or bool(re.fullmatch(_HOST_COMPILER, os.path.basename(program)))


def quoted_for_make(path: str) -> str:
    return re.sub(r"[ \t#]", r"\\\g<0>", path).replace("$", "$$")


class _CommandParser:
    def __init__(self, compiler: str) -> None:
        self._compiler = compiler
        self._is_nvcc = is_nvcc(compiler)
        self._switches: set[str] = set()
        self._values: dict[str, str] = {}
        self._sources: list[tuple[str, str]] = []  # Each with the value of -x that applies to it.
        self._targets: list[str] = []
        self._flags: list[Word] = []
        self._folders: dict[str, str] = {}

    def read(self, arguments: Sequence[str], nesting: int) -> None:
        rest = iter(arguments)
        for word in rest:
            if self._is_nvcc and re.search(_SHELL_SYNTAX, word):
                raise UnknownCommand(f"a shell would expand {word}")
            if word.startswith("@") and not self._is_nvcc:
                self._read_file(word[1:], nesting)
            elif not word.startswith("-"):
                self._sources.append((word, self._values.get("-x", "")))
            elif word in ("-c", "--compile", "-MP", *_DEPFILE_FLAGS, *_USER_DEPFILE_FLAGS):
                self._switches.add(word)
            elif not (self._read_path_flag(word, rest, nesting) or self._read_code_flag(word, rest)):
                raise UnknownCommand(f"kilnjit does not know the flag {word}")

    def _read_file(self, path: str, nesting: int) -> None:
        """Read a file of arguments. Each compiler has its own rules for backslashes, and nvcc keeps single quotes."""
        text = Path(path).read_bytes()
        if b"\\" in text or (self._is_nvcc and b"'" in text):
            raise UnknownCommand(f"{path} has a backslash or a single quote")
        self.read(flags.read_response_file(path, nesting), nesting + 1)

    def _value(self, word: str, rest: Iterator[str], *names: str) -> str | None:
        """If `word` is one of these flags, return its value, which is attached or is the next word."""
        for name in names:
            if word == name:
                value = next(rest, "")
            elif word.startswith(f"{name}=") and self._is_nvcc:
                value = word.removeprefix(f"{name}=")
            elif word.startswith(name) and (name == "-I" or not (self._is_nvcc or name.startswith(("--", "-include")))):
                value = word.removeprefix(name)
            else:
                continue
            if not value or value.startswith(("-", "=")) or (self._is_nvcc and re.search(rf",|{_SHELL_SYNTAX}", value)):
                raise UnknownCommand(f"the flag {name} has an unusual value")
            return value
        return None

    def _read_path_flag(self, word: str, rest: Iterator[str], nesting: int) -> bool:
        for name, spelling in (_FOLDER_FLAGS if self._is_nvcc else _HOST_FOLDER_FLAGS).items():
            if folder := self._value(word, rest, name):
                self._folders[self._absolute(folder)] = folder
                path = Word("-I" if spelling == "-I" else "", self._absolute(folder), is_folder=True)
                self._flags += [path] if spelling == "-I" else [Word(spelling), path]
                return True
        if header := self._value(word, rest, "-include", "--pre-include"):
            self._flags += [Word("-include"), self._forced_header(header)]
        elif output := self._value(word, rest, "-o", "--output-file"):
            self._values["-o"] = output
        elif language := self._value(word, rest, "-x", "--x"):
            self._values["-x"] = language
        elif depfile := self._value(word, rest, "-MF", "--dependency-output"):
            self._values["-MF"] = depfile
        elif target := self._value(word, rest, "-MT", "--dependency-target-name"):
            self._targets.append(target)
        elif target := self._value(word, rest, "-MQ"):
            self._targets.append(quoted_for_make(target))
        elif self._is_nvcc and (host := self._value(word, rest, "-ccbin", "--compiler-bindir")):
            self._values["-ccbin"] = host
        elif self._is_nvcc and (file := self._value(word, rest, "-optf", "--options-file")):
            self._read_file(file, nesting)
        else:
            return False
        return True

    def _read_code_flag(self, word: str, rest: Iterator[str]) -> bool:
        if self._is_nvcc and (words := _nvcc_flag(word, rest)):
            self._flags += map(Word, words)
            return True
        if word in _HOST_FLAGS_WITH_VALUE:
            word += _HOST_FLAGS_WITH_VALUE[word] + next(rest, "")
        # CMake tells nvcc to forward the flags that nvcc does not know. Without that, nvcc itself refuses them.
        if not re.fullmatch(_HOST_FLAG, word, re.S):
            return False
        self._flags.append(Word(word))
        return True

    def _forced_header(self, header: str) -> Word:
        if not os.path.isfile(header):
            return Word(header)  # The compiler will look for it on its search path.
        folder, name = os.path.split(header)
        self._folders.setdefault(self._absolute(folder), folder)
        return Word("", os.path.join(self._absolute(folder), name))

    def _absolute(self, path: str) -> str:
        """Return an absolute path. After a symbolic link, `..` must be resolved as the system would resolve it."""
        return os.path.realpath(path) if ".." in path.split("/") else absolute(path)

    def command(self) -> CompileCommand:
        if self._switches.isdisjoint(("-c", "--compile")) or len(self._sources) != 1:
            raise UnknownCommand("the command does not compile one source to an object")
        source, named_language = self._sources[0]
        stem, suffix = os.path.splitext(os.path.basename(source))
        lang = self._language(suffix, self._values.get("-x", "") if self._is_nvcc else named_language)
        if re.match(_OWN_FILE_OF_NVCC, os.path.basename(source)) or not os.path.isfile(source):
            raise UnknownCommand(f"{source} is not a source file")
        output = self._values.get("-o", f"{stem}.o")
        folder = os.path.dirname(source)
        self._folders[self._absolute(folder)] = folder
        path = os.path.join(self._absolute(folder), os.path.basename(source))
        ccbin = self._values.get("-ccbin", "")
        return CompileCommand(
            self._compiler, ccbin, path, lang, output, self._flags, self._folders, self._depfile(output)
        )

    def _language(self, suffix: str, named: str) -> str:
        lang = _LANGUAGES_OF_X.get(named) if named else _LANGUAGES.get(suffix)
        if lang is None or (lang == "cuda") != self._is_nvcc:
            raise UnknownCommand("the source is not in this compiler's own language")
        is_cpp_driver = "++" in os.path.basename(self._compiler)
        return "c++" if lang == "c" and is_cpp_driver and not named else lang

    def _depfile(self, output: str) -> Depfile | None:
        lists_system_headers = not self._switches.isdisjoint(_DEPFILE_FLAGS)
        if not lists_system_headers and self._switches.isdisjoint(_USER_DEPFILE_FLAGS):
            if "-MF" in self._values or self._targets or "-MP" in self._switches:
                raise UnknownCommand("the command describes a depfile, but does not ask for one")
            return None
        path = self._values.get("-MF", f"{os.path.splitext(output)[0]}.d")
        return Depfile(path, self._targets or [quoted_for_make(output)], lists_system_headers, "-MP" in self._switches)


def _nvcc_flag(word: str, rest: Iterator[str]) -> list[str]:
    """Return the words of one of nvcc's own flags, or an empty list if `word` does not start one."""
    name, equals, value = word.partition("=")
    is_for_host = name in ("-Xcompiler", "--compiler-options")
    if not (is_for_host or re.fullmatch(_NVCC_FLAG_WITH_VALUE, name, re.X)):
        return [word] if re.fullmatch(_NVCC_SWITCH, word, re.X | re.S) else []
    value = value if equals else next(rest, "")
    if re.search(_SHELL_SYNTAX, value):
        raise UnknownCommand(f"a shell would expand {value}")
    if name in ("-D", "-U", "-l", "-L"):
        return [name + value]
    if value == "native":
        raise UnknownCommand("its target depends on this machine's GPU")
    if re.fullmatch(r"--?(rdc|relocatable-device-code)", name) and value != "false":
        raise UnknownCommand("its device code is relocatable")
    if is_for_host:
        is_known = all(re.fullmatch(_HOST_FLAG, part) for part in flags.split_nvcc_list(value))
    else:
        is_known = "macro" in name or not re.search(r"/|\.[a-z]|--?opt(ions-file|f)\b", value)  # It names no file.
    if not is_known:
        raise UnknownCommand(f"kilnjit does not know the flag {name} {value}")
    return [f"{name}={value}"]
