"""Builds *support objects*, which hold the inline functions of torch's headers that most extensions use.

The objects are compiled once, from support_sources/. If a source needs a function whose text exactly matches one in a
support object, native/pruner removes that function's body from the source, which is then linked with the object.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from kilnjit._system import parallel
from kilnjit._system.elf import Elf
from kilnjit._toolchains.host.toolchain import Compiler
from kilnjit._toolchains.pruning import layers, module_name, preprocessor_flags, pruner
from kilnjit._toolchains.setbacks import giving_up_on_errors
from kilnjit._toolchains.toolchain import PACKAGE_LINK
from kilnjit._toolchains.workspace import Workspace

TORCH = "support.torch"
PYBIND11 = "support.pybind11"
NAMES = (TORCH, PYBIND11)
EFFECTS = "support.effects"  # Holds the side effects of including torch/extension.h, such as initialisers.

_SOURCES = f"{PACKAGE_LINK}/_toolchains/pruning/support_sources"
# These are preprocessed in one run. torch.cpp would pull in far more functions if it followed torch/extension.h.
_PARTS = [
    f'#include "{_SOURCES}/common.h"\n'.encode(),
    f'#include "{_SOURCES}/torch.cpp"\n'.encode(),
    b"#include <torch/extension.h>\n",
    f'#include "{_SOURCES}/pybind11.cpp"\n'.encode(),
]
_BOUNDARY = b"kilnjit_next_part"
_MACRO_LINE = rb"\n#(?:define|undef) (\w+)"
_ENTERED_FILE = rb'\n# 1 ("[^"\n]*") 1'
_MACRO_OF_NVCC = r"__(CUDACC|NVCC|CUDA_ARCH|CUDA_API)"
# These flags change nothing in a support object.
_IRRELEVANT_FLAG = r"-(O|W|w$|pipe$|pthread$|pedantic|m64$|fPIC$|fopenmp|fdiagnostics|fmax-errors|ftemplate-)"
# These flags affect only arithmetic and speed. Optimised support objects do no arithmetic, so are built without them.
_TUNING_FLAG = (
    r"-m(arch|tune|cpu|avx|sse|fma|f16c|bmi|popcnt)"
    r"|-f(no-)?(fast-math|math-errno|unsafe-math|finite-math|fp-contract|unroll|tree-|inline|omit-frame)"
)


class Support:
    """Builds the support objects that match a source's compiler flags."""

    def __init__(self, workspace: Workspace, compiler: Compiler, flags: Sequence[str]) -> None:
        self._workspace = workspace
        self._compiler = compiler
        self._macro_flags = [flag for flag in preprocessor_flags.joined(flags) if preprocessor_flags.macro_of(flag)]
        levels = [flag for flag in flags if flag.startswith("-O")]
        self._is_optimised = bool(levels) and levels[-1] != "-O0"
        code_flags = [flag for flag in preprocessor_flags.without(flags) if not re.match(_IRRELEVANT_FLAG, flag)]
        if self._is_optimised:
            code_flags = [flag for flag in code_flags if not re.match(_TUNING_FLAG, flag)]
            # setuptools always passes -g, which would double the time for code that is not the user's.
            code_flags = [flag for flag in code_flags if flag != "-g"]
        code_flags.sort(key=lambda flag: flag.startswith("-std="))  # Normalise: nvcc passes -std= in another position.
        self._command = [*compiler.command, "-fPIC", "-O1" if self._is_optimised else "-O0", *code_flags]

    @giving_up_on_errors("torch's common inline functions could not be prepared for precompiling")
    def prepare(self) -> None:
        """Write the source of each support object, and the lists that the pruner reads with `--support NAME`."""
        framework = self._workspace.recipe.framework
        assert framework is not None
        flags = [flag for flag in framework.preprocessor if preprocessor_flags.macro_of(flag) != module_name.MACRO]
        self._obtain_sources(flags)
        seen = self._workspace.read(f"{TORCH}.macros").decode().split()
        users_flags = [flag for flag in self._macro_flags if flag not in framework.preprocessor]
        macros = {flag: preprocessor_flags.macro_of(flag) or "" for flag in users_flags}
        users_flags = [flag for flag in users_flags if not re.match(_MACRO_OF_NVCC, macros[flag])]
        if any(macros[flag] in seen for flag in users_flags):
            # The headers test one of the user's macros. With it defined, they may test others, so pass every macro.
            self._obtain_sources([*flags, *users_flags])

    @giving_up_on_errors("torch's common inline functions could not be precompiled")
    def compile(self, name: str) -> None:
        flags = ["-ffunction-sections", "-fdata-sections", "-pipe", "-w"]
        command = [*self._command, *flags, "-c", f"{name}.ii", "-o", f"{name}.o"]
        self._workspace.run_cached(f"{name}-object", command, [f"{name}.ii"], [f"{name}.o"])

    def extract(self, names: Sequence[str], users: Sequence[str]) -> str:
        """Write one object with only the support code that the objects in `users` need, and return its file name.

        Unneeded code would slow linking and loading, and might call functions that torch's libraries do not export.
        """
        symbols = [symbol for user in users for symbol in Elf(self._workspace.read(user)).symbols]
        undefined = [symbol.name for symbol in symbols if not symbol.section]
        roots = "".join(f"--undefined={name}\n" for name in undefined if re.fullmatch(r"\w+", name, re.A))
        roots_file = self._workspace.write("support.roots", roots.encode())
        flags = ["-r", "-nostdlib", "-Wl,--gc-sections,--undefined=kilnjit_support", f"-Wl,@{roots_file}"]
        self._workspace.run([*self._compiler.command, *flags, *(f"{name}.o" for name in names), "-o", "support.o"])
        return "support.o"

    def _obtain_sources(self, flags: Sequence[str]) -> None:
        command = [*self._command, f"-I{PACKAGE_LINK}/include", *flags]
        files = [f"{name}.{suffix}" for name in NAMES for suffix in ("ii", "functions", "macros", "headers")]
        files.append(f"{EFFECTS}.ii")
        make = functools.partial(self._make_sources, command)
        self._workspace.stages.obtain(self._workspace, "support-sources", command, files, make)

    def _make_sources(self, command: Sequence[str], workspace: Workspace) -> None:
        source = workspace.write("support.cpp", (_BOUNDARY + b"\n").join(_PARTS))
        # With -dU, g++ lists each macro that the text has tested or used.
        layers.run_preprocessor(workspace, [*command, "-dU"], source, "support.whole.ii")
        text = workspace.read("support.whole.ii")
        macros = b"\n".join(sorted(set(re.findall(_MACRO_LINE, text))))
        headers = b"\n".join(sorted(set(re.findall(_ENTERED_FILE, text))))
        texts = text.split(_BOUNDARY)
        texts[-1] = module_name.removed_from(texts[-1], module_name.NEUTRAL) or texts[-1]
        common, torch, extension, pybind11 = (workspace.write(f"support.{i}.ii", part) for i, part in enumerate(texts))

        def prune(name: str, options: Sequence[str], inputs: Sequence[str]) -> None:
            functions = pruner.run(workspace, options, f"{name}.ii", inputs)
            workspace.write(f"{name}.functions", "\n".join(functions).encode())
            workspace.write(f"{name}.macros", macros)
            workspace.write(f"{name}.headers", headers)

        # An optimised build must be able to inline Tensor's methods and the like, so then leave them out of the object.
        folders = ["/torch/csrc/"] if self._is_optimised else ["/c10/", "/ATen/", "/torch/"]
        torch_options = [word for folder in folders for word in ("--make-support", folder)]
        pybind11_options = ["--make-support", "/pybind11/", "--whole", "/pybind11/"]
        parallel.side_by_side(
            lambda: prune(TORCH, torch_options, [common, torch]),
            lambda: prune(PYBIND11, pybind11_options, [common, extension, pybind11]),
            lambda: pruner.run(workspace, [], f"{EFFECTS}.ii", [common, extension]),
        )
