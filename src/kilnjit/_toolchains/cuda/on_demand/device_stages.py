"""Runs the device half of nvcc's work (cicc, ptxas and fatbinary) on all of a source's kernels, or on some of them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kilnjit._model.formats.device_text import DeviceStages, Image
from kilnjit._model.formats.modules import DeviceModule
from kilnjit._system import parallel
from kilnjit._toolchains.cuda import nvcc_stages, ptx
from kilnjit._toolchains.cuda.nvcc_stages import Command, Stages, value_of
from kilnjit._toolchains.cuda.on_demand import gates, sharing
from kilnjit._toolchains.cuda.on_demand.gates import Gate
from kilnjit._toolchains.pruning.preprocessor_flags import without
from kilnjit._toolchains.setbacks import FullBuildNeeded
from kilnjit._toolchains.workspace import Workspace

# Each part of a split source repeats the compiler's front end, which costs about as much as this many kernels.
_MIN_KERNELS_PER_PART = 24
_OUTPUTS_OF_CICC = {
    "--gen_c_file_name": ".c",
    "--stub_file_name": ".stub.c",
    "--gen_device_file_name": ".gpu",
    "-o": ".ptx",
}
_IMAGE = r"(--image3=kind=(elf|ptx),sm=(\d+[af]?),file=)(.*)"


class CannotSplit(Exception):
    """Some kernels have to be compiled together with all the others."""


class _Compiled(NamedTuple):
    kernels: frozenset[str]
    variables: frozenset[str]


def from_nvcc(stages: Stages) -> DeviceStages:
    """Return nvcc's device stages without the names of their files. The caller fills in the other fields."""
    cicc = {}
    for command in stages.cicc:
        _, *words = nvcc_stages.without_workspace(command)
        cicc[value_of(command, "-o")] = _without_files(words, tuple(_OUTPUTS_OF_CICC), ".ii")
    images: dict[str, Image] = {}
    common = []
    for word in without(stages.fatbinary[0][1:], ("--create=", "--embedded-fatbin=")):
        if not word.startswith("--image"):
            common.append(word)
            continue
        target, image = _image(word, stages.ptxas)
        if images.setdefault(target, image) != image:
            raise FullBuildNeeded(f"it is compiled twice for sm_{target}")
    return DeviceStages(cicc, images, common, files={}, kernels={}, may_prune=False)


def _image(argument: str, ptxas_commands: Sequence[Command]) -> tuple[str, Image]:
    match = re.fullmatch(_IMAGE, argument)
    if not match:
        raise FullBuildNeeded(f"it holds an unusual kind of device code ({argument})")
    flag, kind, target, file = match.groups()
    if kind == "ptx":
        return f"{target}+PTX", Image(file, [], flag)
    command = next(command for command in ptxas_commands if file in command)
    source = next(word for word in command if word.endswith(".ptx"))
    return target, Image(source, _without_files(command[1:], ("-o",), ".ptx"), flag)


def _without_files(words: Sequence[str], output_flags: tuple[str, ...], input_suffix: str) -> Command:
    outputs = {index + step for index, word in enumerate(words) if word in output_flags for step in (0, 1)}
    return [word for index, word in enumerate(words) if index not in outputs and not word.endswith(input_suffix)]


def without_warnings(cicc: Command) -> Command:
    """Add -w, since leaving out bodies would cause warnings of unused names. cicc refuses a second -w."""
    return cicc if "-w" in cicc else [*cicc, "-w"]


def part_count(stages: DeviceStages, workspace: Workspace) -> int:
    """Return the number of parts in which to compile all the kernels."""
    with_keys = sum(key is not None for key in stages.kernels.values())
    return max(1, min(workspace.slots.count, with_keys // _MIN_KERNELS_PER_PART))


class DeviceCompiler:
    def __init__(self, workspace: Workspace, root: str, stages: DeviceStages, targets: Sequence[str]) -> None:
        """`root` is the toolkit's folder."""
        self._workspace = workspace
        self._root = root
        self._stages = stages
        self._images = [stages.images[target] for target in targets]
        self.is_pruned = stages.may_prune and not workspace.settings.why_full_build
        self.ptx_names = sorted({image.ptx for image in self._images})

    def one_kernel(self, texts: Mapping[str, bytes], symbol: str) -> DeviceModule:
        """Compile one kernel, or raise CannotSplit. `texts` holds the source, with marked bodies, for `ptx_names`."""
        key = self._stages.kernels.get(symbol)
        if key is None:
            raise CannotSplit
        module, _ = self._module(texts, Gate(gates.KEY_LIMIT, key), "one")
        return module

    def all_kernels(self, texts: Mapping[str, bytes]) -> list[DeviceModule]:
        """Compile everything, in several parts at once if that is possible and quicker."""
        count = part_count(self._stages, self._workspace)
        try:
            parts = self._parts(texts, count) if count > 1 else []
        except CannotSplit:
            parts = []
        if not parts:
            parts = [self._module(texts, None, "all")]
        modules = [module for module, _ in parts]
        _, variables = parts[0]  # Every part has a copy of the variables. The host uses the first part's.
        modules[0].symbols.extend(variables)
        return modules

    def _parts(self, texts: Mapping[str, bytes], count: int) -> list[tuple[DeviceModule, list[str]]]:
        jobs = [functools.partial(self._module, texts, Gate(count, index), f"part{index}") for index in range(count)]
        parts = parallel.side_by_side(*jobs)
        compiled = {symbol for module, _ in parts for symbol in module.symbols}
        if not compiled.issuperset(self._stages.kernels):
            raise CannotSplit
        return parts

    def _module(self, texts: Mapping[str, bytes], gate: Gate | None, name: str) -> tuple[DeviceModule, list[str]]:
        """Return a module that lists its kernels, and the symbols of its variables."""
        jobs = [functools.partial(self._compile, texts[each], each, gate, name) for each in self.ptx_names]
        results = parallel.side_by_side(*jobs)
        if gate and len({result.kernels for result in results}) > 1:
            raise CannotSplit
        files = [image.fatbinary + self._file_of(image, name) for image in self._images]
        self._run("bin/fatbinary", [f"--create={name}.fatbin", *self._stages.fatbinary, *files])
        kernels = sorted({symbol for result in results for symbol in result.kernels})
        variables = sorted({symbol for result in results for symbol in result.variables})
        return DeviceModule(kernels, self._workspace.read(f"{name}.fatbin")), variables

    def _compile(self, text: bytes, ptx_name: str, gate: Gate | None, name: str) -> _Compiled:
        """Write the PTX for one virtual architecture, and the machine code that is made from it."""
        workspace = self._workspace
        stem = f"{name}.{ptx_name}"
        outputs = [word for flag, suffix in _OUTPUTS_OF_CICC.items() for word in (flag, stem + suffix)]
        cicc = without_warnings(self._stages.cicc[ptx_name]) if gate else self._stages.cicc[ptx_name]
        with workspace.slots.one():
            workspace.write(f"{stem}.ii", gates.with_gates(text, gate) if gate else gates.with_every_body(text))
            self._run("nvvm/bin/cicc", [*cicc, f"{stem}.ii", *outputs])
            code = os.fsdecode(workspace.read(f"{stem}.ptx"))
            if self.is_pruned and not any(image.ptx == ptx_name and image.ptxas for image in self._images):
                nvcc_stages.check_calls_in(code)  # Otherwise ptxas checks them.
            kernels = frozenset(symbol for symbol, key in gates.keys_in(code).items() if key is None)
            if gate:
                if sharing.needs_whole_source(code, text):
                    raise CannotSplit
                workspace.write(f"{stem}.ptx", os.fsencode(gates.without_left_out_kernels(code)))
            for image in self._images:
                if image.ptx == ptx_name and image.ptxas:
                    self._run("bin/ptxas", [*image.ptxas, f"{stem}.ptx", "-o", self._file_of(image, name)])
        return _Compiled(kernels, frozenset(symbol for _, symbol, _ in ptx.VARIABLE.findall(code)))

    def _file_of(self, image: Image, name: str) -> str:
        return f"{name}.{self._images.index(image)}.cubin" if image.ptxas else f"{name}.{image.ptx}.ptx"

    def _run(self, program: str, arguments: Sequence[str]) -> None:
        variables = {"CICC_PATH": f"{self._root}/nvvm/bin", "NVVMIR_LIBRARY_DIR": f"{self._root}/nvvm/libdevice"}
        self._workspace.run([f"{self._root}/{program}", *arguments], variables=variables)
