"""Compiles and links with g++ or clang++."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence

from kilnjit._cpp import host_image, symbols, variables
from kilnjit._model import queries
from kilnjit._model.artifact import Artifact, Report
from kilnjit._model.recipe import NO_OPTIMISATION, TEXT_FOLDER, VERBATIM, Recipe, with_real_paths
from kilnjit._system.elf import Elf, read_elf
from kilnjit._toolchains.host import inline_statics, shareable, short_route
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import link_check
from kilnjit._toolchains.setbacks import Adjustments, FullBuildNeeded, Reason, Setback
from kilnjit._toolchains.toolchain import PACKAGE_LINK, Toolchain
from kilnjit._toolchains.workspace import Output, Workspace
from kilnjit.errors import ArgumentError, CompileError

SUFFIXES = {"object": ".o", "shared": ".so", "executable": ".out"}
DEPFILE_FLAGS = ("-MD", "-MF", "unit.d")
_UNKNOWN_TYPE = r"error: (.*(unknown type name|undeclared identifier) .%(name)s|.?%(name)s.? (was|does|is) not)"
_NEEDS_CUDA = r"(fatal error: '?|cannot find -l)cu(da|blas|fft|rand|solver|sparse|dnn)\w*(\.h|\b)"
# Advice that is appended to a CompileError if the compiler's log matches the pattern.
_ADVICE = {
    _UNKNOWN_TYPE % {"name": "_Float16"}: (
        "On the host, float16 needs at least g++ 12 or clang 15. On aarch64, older compilers call it __fp16."
    ),
    _UNKNOWN_TYPE % {"name": "__bf16"}: "On the host, bfloat16 needs at least g++ 13 or clang 17.",
    _NEEDS_CUDA: "To use CUDA's headers and libraries, load the source with {option}.",
}
# These override user flags that would omit a struct from the debug information, or make that information unreadable.
_FULL_DEBUG_FLAGS = {
    "gcc": ["-femit-struct-debug-detailed=any", "-gno-strict-dwarf", "-gz=none"],
    "clang": ["-fstandalone-debug", "-gno-strict-dwarf", "-gz=none"],
}
# A *query* is a compile that only asks for a type's layout or a constant's value. These flags are removed from a
# query, because not every compiler lets a later flag override them.
_HIDES_DEBUG_INFORMATION = ("-gtoggle", "-gsimple-template-names", "-gmodules")
_MAX_LOG = 1 << 16
_FEATURE_FLAGS = {"fast_math": ["-ffast-math"], "lineinfo": ["-g1"], "debug": ["-g", "-Og"], "lto": ["-flto"]}
_CPP_STANDARD_FLAG = r"-std=\w+\+\+"  # Matches the start of "-std=c++20" and "-std=gnu++17".
# Compiler flags with these prefixes must also be passed when linking.
_FLAG_FOR_LINKING_TOO = r"-(f|m|O|pthread|stdlib|-coverage|-sysroot)"


def compile(
    recipe: Recipe, toolchain: Toolchain[Compiler], workspace: Workspace, objects: Sequence[Artifact]
) -> Output:
    _check_kind(recipe)
    try:
        if len(recipe.sources) == 1:
            if recipe.kind == "object" or not recipe.framework:
                return compile_source(recipe, toolchain.tools, workspace)
            # A torch source may be compiled with unused declarations pruned from its headers. Such a compile can only
            # produce an object, so link separately.
            compiled = compile_source(recipe._replace(kind="object"), toolchain.tools, workspace)
            objects = [Artifact(compiled.binary, ".o", compiled.report, {}, {})]
            workspace.log = ""
        return link(recipe, toolchain.tools, workspace, objects)
    except CompileError as error:
        for pattern, advice in _ADVICE.items():
            if re.search(pattern, error.log):
                option = "with_cuda=True" if recipe.is_extension else "lang='cuda'"
                error.args = (f"{error}\n{advice.format(option=option)}",)
        raise


def command(recipe: Recipe, toolchain: Toolchain[Compiler], output: str) -> list[str]:
    """Return one command that builds all the sources."""
    _check_kind(recipe)
    lang = "c" if all(source.lang == "c" for source in recipe.sources) else "c++"
    arguments = compile_flags(recipe, toolchain.tools, lang)
    for source in recipe.sources:
        arguments += ["-x", source.lang, source.path]
    if recipe.kind == "object" and len(recipe.sources) == 1:
        arguments.append("-c")
    else:
        arguments += after_sources(link_flags(recipe))
    links = {**recipe.links, **toolchain.links}
    return [*toolchain.tools.command, *with_real_paths(arguments, links), "-o", output]


def _check_kind(recipe: Recipe) -> None:
    if recipe.kind not in SUFFIXES:
        raise ArgumentError(f"kind={recipe.kind!r} needs CUDA source. Use a .cu file, or lang='cuda'.")


def code_flags(recipe: Recipe, compiler: Compiler) -> list[str]:
    """Return the flags for every compile of host code, including the compiles that nvcc starts."""
    if VERBATIM in recipe.modes:
        return _header_path_flags(compiler)
    flags = ["-fPIC"]
    if not recipe.is_extension:
        flags.append("-fno-semantic-interposition")
    if recipe.entries is not None:
        flags.append("-fvisibility-inlines-hidden")
    if recipe.has_line_info:  # With DWARF 5, perf's addr2line attributes a header's code to the including file.
        flags.append("-gdwarf-4")
    if compiler.brand == "gcc" and not recipe.is_extension:
        flags.append("-fno-gnu-unique")  # A GNU_UNIQUE symbol would be shared by all the libraries in a process.
    return [*flags, *_header_path_flags(compiler), *shareable.compile_flags(recipe, compiler)]


def _header_path_flags(compiler: Compiler) -> list[str]:
    """Return the flags that stop g++ from making header paths absolute."""
    return ["-fno-canonical-system-headers"] if compiler.brand == "gcc" else []


def compile_flags(recipe: Recipe, compiler: Compiler, lang: str) -> list[str]:
    if VERBATIM in recipe.modes:
        return [*code_flags(recipe, compiler), *recipe.flags]
    flags = code_flags(recipe, compiler) if recipe.is_extension else ["-O3", *code_flags(recipe, compiler)]
    if lang == "c":
        flags = [flag for flag in flags if flag != "-fvisibility-inlines-hidden"]
    is_cpp = lang == "c++"
    is_cpp_standard = "++" in recipe.std
    if recipe.std and is_cpp_standard == is_cpp:
        flags.append(f"-std={recipe.std}")
    elif is_cpp:
        flags.append("-std=c++17")
    for feature in recipe.features:
        flags += _FEATURE_FLAGS[feature]
    user_flags = shareable.without_stripping(recipe, [*recipe.flags, *recipe.host_flags])
    if recipe.is_extension and user_flags[:1] == [NO_OPTIMISATION]:
        del user_flags[0]  # -O0 would override an optimisation level in $CXX.
    if not is_cpp:
        user_flags = [flag for flag in user_flags if not re.match(_CPP_STANDARD_FLAG, flag)]
    if queries.of(recipe):
        user_flags = [flag for flag in user_flags if flag not in _HIDES_DEBUG_INFORMATION]
    return [*flags, f"-I{PACKAGE_LINK}/include", *recipe.preprocessor, *user_flags, *query_flags(recipe, compiler)]


def query_flags(recipe: Recipe, compiler: Compiler) -> list[str]:
    """Return the flags to append for a query. They depend on the compiler, so they cannot be in the recipe."""
    query = queries.of(recipe)
    return _FULL_DEBUG_FLAGS.get(compiler.brand, []) if query and query.kind == queries.LAYOUT else []


def is_before_cpp20(words: Sequence[str]) -> bool:
    standards = re.findall(r"-std[= ]\w+\+\+(\w)", " ".join(words))
    return standards[-1:] != ["2"]


def link_flags(recipe: Recipe) -> list[str]:
    if recipe.kind == "object":  # These flags combine several sources into one object.
        return ["-r", "-nostdlib"]
    mode = ["-shared"] if recipe.kind == "shared" else []
    if mode and not recipe.is_extension:
        # Bind the library's calls to its own functions, even if the process has other functions with the same names.
        mode.append("-Wl,-Bsymbolic")
    return [*mode, *shareable.link_flags(recipe, recipe.link_flags), *run_path_flags(recipe.run_paths), "-lm"]


def after_sources(flags: list[str]) -> list[str]:
    """If the link flags name a file, prepend `-x none` so that the file is not compiled as source."""
    has_files = any(not flag.startswith("-") for flag in flags)
    return ["-x", "none", *flags] if has_files else flags  # clang warns about an unneeded `-x none`.


def run_path_flags(folders: Iterable[str]) -> list[str]:
    return [word for folder in folders for word in ("-Xlinker", f"-rpath={folder}")]


def compile_source(recipe: Recipe, compiler: Compiler, workspace: Workspace) -> Output:
    """Compile a single source, and link it in the same command unless the recipe asks for an object."""
    (source,) = recipe.sources
    unit_name = "unit.c" if source.lang == "c" else "unit.cpp"
    main_file = workspace.main_file(unit_name)
    output_name = "output" + SUFFIXES[recipe.kind]
    mode = ["-c"] if recipe.kind == "object" else after_sources(link_flags(recipe))

    flags = [workspace.spell(flag) for flag in compile_flags(recipe, compiler, source.lang)]
    if VERBATIM not in recipe.modes:
        flags.append(f"-fmacro-prefix-map={os.path.dirname(source.path)}/=")
    flags.append("-pipe")
    adjustments = Adjustments()  # Shared by all retries, so that each keeps what the earlier ones learned.
    if shareable.likely_needs_far_flags(recipe):
        adjustments.far_flags = True

    def compile_unit(head: str, bindings: str, last_flags: Sequence[str] = ()) -> tuple[None, Elf | None]:
        workspace.log = ""
        workspace.commands.clear()
        workspace.write(unit_name, os.fsencode(shareable.around(recipe, head) + bindings))
        return None, workspace.retries.repeat(functools.partial(attempt, [*flags, *last_flags]), adjustments)

    def attempt(flags: Sequence[str], adjustments: Adjustments) -> Elf | None:
        far_flags = shareable.far_flags(compiler) if adjustments.far_flags else []
        files = [*DEPFILE_FLAGS, "-x", source.lang, main_file, *mode, "-o", output_name]
        try:
            run([*compiler.command, *far_flags, *flags, *files], flags)
        except CompileError as error:
            if far_flags and shareable.rules_out_far_flags(error.log, None):
                raise Setback(Reason.FAR_FLAGS_REFUSED) from None
            raise
        elf = None if recipe.entries is None else read_elf(workspace.read(output_name))
        if elf and adjustments.far_flags is None and shareable.needs_far_flags(recipe, elf):
            raise Setback(Reason.FAR_FLAGS_NEEDED)
        if far_flags and shareable.rules_out_far_flags("", elf):
            raise Setback(Reason.FAR_FLAGS_REFUSED)
        return elf

    def run(command: list[str], flags: Sequence[str]) -> None:
        if not workspace.takes_short_route:
            inline_statics.run_and_bind(recipe, workspace, command, output_name)
            workspace.check_against_depfile(main_file)
        elif source.lang == "c":
            raise FullBuildNeeded("it is C")
        else:
            workspace.commands.append(command)  # Not run. The report shows it as the equivalent command.
            short_route.compile_object(workspace, compiler, flags, main_file, output_name)

    def preprocess(head: str) -> bytes:
        workspace.write(unit_name, os.fsencode(head))
        return preprocessed(workspace, [*compiler.command, *flags, "-E", "-x", source.lang, unit_name])

    as_cpp20 = functools.partial(compile_unit, last_flags=["-std=gnu++2a"]) if is_before_cpp20(flags) else None
    workspace.retries.compile_with_glue(recipe, compile_unit, preprocess, as_cpp20)
    return output(recipe, workspace, output_name)


def preprocessed(workspace: Workspace, command: Sequence[str], unset: Sequence[str] = ()) -> bytes:
    """Run a preprocessor and return its output. The build's report shows neither the command nor its messages."""
    try:
        return os.fsencode(workspace.run(command, unset, keeps_messages=False).output)
    finally:
        workspace.commands.pop()


def link(
    recipe: Recipe, compiler: Compiler, workspace: Workspace, objects: Sequence[Artifact], extra: Sequence[str] = ()
) -> Output:
    """Link the objects of a recipe's sources. `extra` lists additional objects and libraries."""
    object_names = workspace.write_parts(objects)
    output_name = "output" + SUFFIXES[recipe.kind]
    # As in torch, an extension's link gets only extra_ldflags, and no compiler flags.
    user_flags = () if recipe.is_extension else (*recipe.flags, *recipe.host_flags, *recipe.cpp_flags)
    flags = [flag for flag in user_flags if re.match(_FLAG_FOR_LINKING_TOO, flag)]
    if "lto" in recipe.features:
        flags.append("-flto")
    flags += shareable.compile_flags(recipe, compiler)  # With LTO, the link generates the code.
    routes = tuple(route for part in objects for route in part.report.routes)
    has_pruned_code = recipe.kind != "object" and any(part.report.has_pruned_code for part in objects)
    if has_pruned_code:
        flags += link_check.FLAGS
    command = [*compiler.command, *flags, *object_names, *link_flags(recipe), *extra, "-o", output_name]
    inline_statics.run_and_bind(recipe, workspace, command, output_name)
    workspace.expect_reads(object_names)
    if has_pruned_code:
        workspace.log = link_check.check(workspace.log, recipe)
    workspace.log = "".join(part.report.log for part in objects) + workspace.log
    linked = output(recipe, workspace, output_name)
    return linked._replace(report=linked.report._replace(routes=routes))


def report(workspace: Workspace) -> Report:
    command = tuple(map(workspace.with_real_paths, workspace.commands[0]))
    log = workspace.log.replace(f"{TEXT_FOLDER}/", "")
    if len(log) > _MAX_LOG:
        log = log[:_MAX_LOG] + "\n[cut]\n"
    recipe = workspace.recipe
    has_route = recipe.may_take_short_route or workspace.has_pruned_kernels
    routes = ((recipe.sources[0].name, workspace.settings.why_full_build),) if has_route else ()
    return Report(command=command, log=log, routes=routes)


def output(recipe: Recipe, workspace: Workspace, name: str) -> Output:
    """Return the file `name` and its report. For a library that Python calls, report its functions and variables."""
    binary = workspace.read(name)
    build_report = report(workspace)
    if recipe.kind == "shared" and recipe.entries is not None:
        elf = read_elf(binary)
        if not elf:
            message = f"{recipe.label}: the output is not a 64-bit library."
            raise CompileError(message, command=build_report.command, log=build_report.log)
        state = variables.of(elf, workspace.user_code())
        if not state and shareable.applies_to(recipe):
            state = host_image.hidden_state(elf, recipe.link_flags)
        build_report = build_report._replace(entries=symbols.entries(elf, False), variables=state)
    return Output(binary, SUFFIXES[recipe.kind], build_report)
