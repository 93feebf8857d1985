"""Drop-in replacements for torch's `load` and `load_inline`. Calls redirected from torch also end up here."""

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kilnjit._api import build_files
from kilnjit._cpp.glue_text import literal
from kilnjit._model import flags
from kilnjit._model import sources as source_files
from kilnjit._model.options import Options
from kilnjit._model.recipe import NO_OPTIMISATION, ON_DEMAND
from kilnjit._model.sources import Origin, Sources
from kilnjit._system import log, settings
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._toolchains.cuda import targets
from kilnjit.errors import ArgumentError, suggestion
from kilnjit.torch import _build_folder, _build_options, _modules

Flags = Sequence[str] | None
Texts = str | Sequence[str] | None
Arguments = Mapping[str, Any]  # All arguments of `load` or `load_inline`, by name.

_SYCL_PARAMETERS = ("sycl_sources", "extra_sycl_cflags", "with_sycl")
_LINK_FLAGS_WITH_VALUE = ("-l", "-Xlinker", "--linker-options")


class Conventions(NamedTuple):
    """The settings that differ between a direct call and a call redirected from torch.utils.cpp_extension."""

    cache_root: StrPath | None = None
    build_folder: str | None = None  # Receives a copy of the binary, and is the base of relative paths in flags.
    keeps_old_operators: bool = False  # Keep an earlier build's operators, unless the new build redefines them.


def load(
    name: str,
    sources: StrPath | Sequence[StrPath],
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
    **unknown: object,
) -> Any:
    """Build and load a torch extension, with caching. Return the module, or a path if not `is_python_module`."""
    return build_and_load(load, locals(), Conventions(cache_root=build_directory))


def load_inline(
    name: str,
    cpp_sources: Texts,
    cuda_sources: Texts = None,
    sycl_sources: Texts = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Flags = None,
    extra_cuda_cflags: Flags = None,
    extra_sycl_cflags: Flags = None,
    extra_ldflags: Flags = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
    **unknown: object,
) -> Any:
    """Like `load`, but for source text. Python bindings are generated for the names in `functions`."""
    return build_and_load(load_inline, locals(), Conventions(cache_root=build_directory))


def build_and_load(function: Callable[..., Any], arguments: Arguments, conventions: Conventions) -> Any:
    """Carry out a call of `function`, which is `load` or `load_inline`."""
    _refuse_unsupported(function, arguments)
    name, is_module = arguments["name"], arguments["is_python_module"]
    origins = _files(arguments["sources"]) if function is load else _inline_sources(arguments)
    options = _options(arguments, conventions)
    cuda = _needs_cuda(origins, arguments["with_cuda"])
    if arguments.get("is_standalone"):
        if is_module:
            raise ArgumentError("is_standalone=True needs is_python_module=False.")
        options = _build_options.with_torch(options, None, cuda)
        output = os.path.join(conventions.cache_root, _name(name)) if conventions.cache_root else None
        program = build_files.build_sources(Sources(origins), "executable", output, options).path
        with _build_folder.holding(conventions.build_folder, name, program.read_bytes()) as copy:
            return copy or str(program)

    options = _build_options.with_torch(options, _name(name), cuda)
    has_kernels = any(origin.lang == "cuda" for origin in origins)
    if settings.read().defers_kernels and has_kernels:
        options = options._replace(modes=(ON_DEMAND,))
    if options.arch.lower() not in ("", "native") and has_kernels:
        # Check the targets now. The build's own error would blame `arch=`, an option that this caller never passed.
        targets.parse(options.arch, "TORCH_CUDA_ARCH_LIST or extra_cuda_cflags")
    binary = build_files.obtain_binary(Sources(origins), "shared", options)
    for note in binary.artifact.report.all_kernels_notes():
        log.say(note)
    extension, copy = _modules.load(
        name, binary, not is_module, conventions.build_folder, conventions.keeps_old_operators
    )
    if is_module:
        return extension.module()
    # An earlier call may have loaded `extension` from a file that the cache has since evicted.
    return copy or (extension.path if extension.path and os.path.exists(extension.path) else binary.path)


def _refuse_unsupported(function: Callable[..., Any], arguments: Arguments) -> None:
    if refused := [*arguments["unknown"], *filter(arguments.get, _SYCL_PARAMETERS)]:
        code = function.__code__
        advice = suggestion(refused[0], code.co_varnames[: code.co_argcount]) if arguments["unknown"] else ""
        raise ArgumentError(f"kilnjit.torch.{code.co_name} does not support {refused[0]}=.{advice or ' Leave it out.'}")


def _files(sources: object) -> list[Origin]:
    origins = source_files.from_paths(sources, "c++")  # torch reads any unknown suffix as C++.
    if sycl := [origin.path for origin in origins if origin.path.endswith(".sycl")]:
        raise ArgumentError(f"sources has {sycl[0]}, but kilnjit does not build SYCL.")
    return [item._replace(lang="cuda") if item.path.endswith((".cu", ".cuh")) else item for item in origins]


def _inline_sources(arguments: Arguments) -> list[Origin]:
    """Join the texts into the files that torch would write: main.cpp, and cuda.cu if there is CUDA source."""

    def unit(texts: list[str], lang: str, stem: str, *headers: str) -> Origin:
        if not arguments["no_implicit_headers"]:
            # "#line 1" makes errors give line numbers in the user's own text.
            texts = [*(f"#include <{header}>" for header in headers), "#line 1", *texts]
        return source_files.from_text("\n".join(texts), lang, f"{arguments['name']}.{stem}")

    origins = [unit([*_texts(arguments, "cpp_sources"), *_bindings(arguments)], "c++", "main", "torch/extension.h")]
    if arguments["cuda_sources"]:
        cuda = _texts(arguments, "cuda_sources")
        origins.append(unit(cuda, "cuda", "cuda", "torch/types.h", "cuda.h", "cuda_runtime.h"))
    return origins


def _bindings(arguments: Arguments) -> list[str]:
    """Return the lines of C++ that define a Python module with the given `functions`."""
    functions = arguments["functions"]
    if functions is None:
        return []
    lines = []
    for name in _texts(arguments, "functions"):
        if not re.fullmatch(r"\w+(::\w+)*", name):
            raise ArgumentError(f"functions needs the names of C++ functions, but has {name!r}.")
        doc = functions[name] if isinstance(functions, Mapping) else name
        bound = f"torch::wrap_pybind_function({name})" if arguments["with_pytorch_error_handling"] else name
        lines.append(f"  m.def({literal(name)}, {bound}, {literal(doc)});")
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]


def _name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.A)):
        raise ArgumentError(f"name needs letters, digits and underscores, as a C++ name does, but got {name!r}.")
    return name


def _needs_cuda(origins: Sequence[Origin], with_cuda: bool | None) -> bool:
    kernels = [origin.path for origin in origins if origin.lang == "cuda"]
    if kernels and with_cuda is not None and not with_cuda:
        raise ArgumentError(f"with_cuda is False, but {kernels[0]} is CUDA source.")
    return bool(kernels or with_cuda)


def _texts(arguments: Arguments, parameter: str) -> list[str]:
    given = arguments[parameter]
    items = [given] if isinstance(given, str) else given or []
    texts = list(items) if isinstance(items, Iterable) else [items]
    if not all(isinstance(text, str) for text in texts):
        raise ArgumentError(f"{parameter} needs a string or a list of strings, but got {given!r:.80}.")
    return [text.removeprefix("\ufeff") for text in texts]


def _options(arguments: Arguments, conventions: Conventions) -> Options:
    def words(parameter: str) -> list[str]:
        """Split flags as a shell would. torch runs them through a shell, so a string may hold quotes or many flags."""
        try:
            split = shlex.split(" ".join(_texts(arguments, parameter)))
        except ValueError as error:
            raise ArgumentError(f"{parameter} cannot be split into words: {error}.") from None
        return [_build_folder.resolve_flag(conventions.build_folder, word) for word in split]

    cuda_flags, arch = _build_options.split_targets(_without_link_flags(words("extra_cuda_cflags")))
    include_paths = arguments["extra_include_paths"]
    if isinstance(include_paths, list | tuple):
        include_paths = [path.strip() if isinstance(path, str) else path for path in include_paths]
    options = Options(
        flags=flags.read(cuda_flags),
        link_flags=flags.read(words("extra_ldflags")),
        cpp_flags=flags.read([NO_OPTIMISATION, *_without_link_flags(words("extra_cflags"))]),
        first_roots=(absolute_path("build_directory", conventions.cache_root),) if conventions.cache_root else (),
        print_commands=bool(arguments["verbose"]),
        print_log=bool(arguments["verbose"]),
    )
    return options.updated({"arch": arch, "include_dirs": include_paths})


def _without_link_flags(words: list[str]) -> list[str]:
    """Remove two-word linker flags, such as "-l m", from a list of compile flags.

    kilnjit would pass such flags to the linker. Under torch they have no effect, because torch compiles with -c.
    """
    kept = []
    rest = iter(words)
    for word in rest:
        if word not in _LINK_FLAGS_WITH_VALUE:
            kept.append(word)
            continue
        value = next(rest, "")
        if word != "-l" and not flags.is_for_linker(flags.Word(value)):
            kept += [word, value]  # kilnjit gives this pair only to the compiler, so it has no effect, as in torch.
    return kept
