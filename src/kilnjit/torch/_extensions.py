"""Defines `load` and `load_inline`, with the parameters of their namesakes in torch.utils.cpp_extension."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from kilnjit._api import build_files
from kilnjit._cpp.glue_text import literal
from kilnjit._model import flags
from kilnjit._model import sources as source_files
from kilnjit._model.options import Options
from kilnjit._model.recipe import NO_OPTIMISATION
from kilnjit._model.sources import Origin, Sources
from kilnjit._system.paths import StrPath, absolute_path
from kilnjit._toolchains.cuda import targets
from kilnjit.errors import ArgumentError, suggestion
from kilnjit.torch import _build_options, _modules

Flags = Sequence[str] | None
Texts = str | Sequence[str] | None

_LINK_FLAGS_WITH_VALUE = ("-l", "-Xlinker", "--linker-options")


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
    """Build a torch extension through the cache, and load it. Return its module, or its path if it is not one."""
    _refuse(load, unknown, extra_sycl_cflags=extra_sycl_cflags, with_sycl=with_sycl)
    if is_python_module and is_standalone:
        raise ArgumentError("is_standalone=True needs is_python_module=False.")
    origins = source_files.from_paths(sources, "c++")  # torch reads any unknown suffix as C++.
    if sycl := [origin.path for origin in origins if origin.path.endswith(".sycl")]:
        raise ArgumentError(f"sources has {sycl[0]}, but kilnjit does not build SYCL.")
    origins = [item._replace(lang="cuda") if item.path.endswith((".cu", ".cuh")) else item for item in origins]
    options = _options(extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths, build_directory, verbose)
    options = _build_options.with_torch(
        options, None if is_standalone else _name(name), _needs_cuda(origins, with_cuda)
    )
    if is_standalone:
        output = os.path.join(build_directory, _name(name)) if build_directory else None
        return os.fspath(build_files.build_sources(Sources(origins), "executable", output, options))
    return _build_and_load(name, origins, options, is_python_module)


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
    """Do as `load` does, but for source text. Python bindings are generated for the names in `functions`."""
    sycl = {"sycl_sources": sycl_sources, "extra_sycl_cflags": extra_sycl_cflags, "with_sycl": with_sycl}
    _refuse(load_inline, unknown, **sycl)

    def unit(texts: list[str], lang: str, stem: str, *headers: str) -> Origin:
        head = []
        if not no_implicit_headers:
            head = [f"#include <{header}>" for header in headers]
            head.append("#line 1")  # Errors then give line numbers in the user's own text.
        return source_files.from_text("\n".join([*head, *texts]), lang, f"{name}.{stem}")

    cpp = [*_texts("cpp_sources", cpp_sources), *_module(functions, with_pytorch_error_handling)]
    origins = [unit(cpp, "c++", "main", "torch/extension.h")]
    if cuda_sources:
        cuda = _texts("cuda_sources", cuda_sources)
        origins.append(unit(cuda, "cuda", "cuda", "torch/types.h", "cuda.h", "cuda_runtime.h"))
    options = _options(extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths, build_directory, verbose)
    options = _build_options.with_torch(options, _name(name), _needs_cuda(origins, with_cuda))
    return _build_and_load(name, origins, options, is_python_module)


def _build_and_load(name: str, origins: Sequence[Origin], options: Options, as_module: bool) -> Any:
    if options.arch.lower() not in ("", "native") and any(origin.lang == "cuda" for origin in origins):
        targets.parse(options.arch, "TORCH_CUDA_ARCH_LIST or extra_cuda_cflags")  # A later error would name arch=.
    binary = build_files.obtain_binary(Sources(origins), "shared", options)
    extension = _modules.load(name, binary, as_file=not as_module)
    if as_module:
        return extension.module()
    # The file that an earlier call loaded may have been evicted since.
    return extension.path if extension.path and os.path.exists(extension.path) else binary.path


def _refuse(function: Callable[..., Any], unknown: Mapping[str, object], **unsupported: object) -> None:
    """Raise for a keyword that torch does not have either, or for one of torch's that kilnjit does not support."""
    if given := [*unknown, *(name for name, value in unsupported.items() if value)]:
        code = function.__code__
        advice = suggestion(given[0], code.co_varnames[: code.co_argcount]) if unknown else ""
        raise ArgumentError(f"kilnjit.torch.{code.co_name} does not support {given[0]}=.{advice or ' Leave it out.'}")


def _name(name: object) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_]\w*", name, re.A)):
        raise ArgumentError(f"name needs letters, digits and underscores, as a C++ name does, but got {name!r}.")
    return name


def _needs_cuda(origins: Sequence[Origin], with_cuda: bool | None) -> bool:
    kernels = [origin.path for origin in origins if origin.lang == "cuda"]
    if kernels and with_cuda is not None and not with_cuda:
        raise ArgumentError(f"with_cuda is False, but {kernels[0]} is CUDA source.")
    return bool(kernels or with_cuda)


def _texts(parameter: str, given: object) -> list[str]:
    texts = given or []
    if isinstance(given, str):
        texts = [given]
    elif isinstance(given, Iterable):
        texts = list(given)
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ArgumentError(f"{parameter} needs a string or a list of strings, but got {given!r:.80}.")
    return [text.removeprefix("\ufeff") for text in texts]


def _words(parameter: str, given: Flags) -> list[str]:
    """Split flags as a shell would. torch gives them to a shell, so callers quote them, or put several in one."""
    try:
        return shlex.split(" ".join(_texts(parameter, given)))
    except ValueError as error:
        raise ArgumentError(f"{parameter} cannot be split into words: {error}.") from None


def _compile_flags(parameter: str, given: Flags) -> list[str]:
    """Return the words of these flags, without those for the linker that take two words. They do nothing with -c."""
    kept = []
    rest = iter(_words(parameter, given))
    for word in rest:
        if word not in _LINK_FLAGS_WITH_VALUE:
            kept.append(word)
            continue
        value = next(rest, "")
        if word != "-l" and not flags.is_for_linker(flags.Word(value)):
            kept += [word, value]  # The compiler ignores the pair itself.
    return kept


def _options(
    cflags: Flags,
    cuda_cflags: Flags,
    ldflags: Flags,
    include_paths: Sequence[StrPath] | None,
    build_directory: StrPath | None,
    verbose: bool,
) -> Options:
    cuda, arch = _build_options.split_targets(_compile_flags("extra_cuda_cflags", cuda_cflags))
    if isinstance(include_paths, list | tuple):
        include_paths = [path.strip() if isinstance(path, str) else path for path in include_paths]
    given = {"arch": arch, "include_dirs": include_paths}
    return (
        Options()
        .updated(given)
        ._replace(
            flags=flags.read(cuda),
            link_flags=flags.read(_words("extra_ldflags", ldflags)),
            cpp_flags=flags.read([NO_OPTIMISATION, *_compile_flags("extra_cflags", cflags)]),
            first_roots=(absolute_path("build_directory", build_directory),) if build_directory else (),
            print_commands=bool(verbose),
            print_log=bool(verbose),
        )
    )


def _module(functions: str | Sequence[str] | Mapping[str, str] | None, translate_errors: bool) -> list[str]:
    """Return the lines of C++ that define a Python module with these functions."""
    if functions is None:
        return []
    lines = []
    for name in _texts("functions", functions):
        if not re.fullmatch(r"\w+(::\w+)*", name):
            raise ArgumentError(f"functions needs the names of C++ functions, but has {name!r}.")
        doc = functions[name] if isinstance(functions, Mapping) else name
        target = f"torch::wrap_pybind_function({name})" if translate_errors else name
        lines.append(f"  m.def({literal(name)}, {target}, {literal(doc)});")
    return ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {", *lines, "}"]
