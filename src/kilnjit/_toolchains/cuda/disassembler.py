"""Disassembles a kernel's machine code (SASS) with cuobjdump or nvdisasm."""

from __future__ import annotations

import os
import re
import sys

from kilnjit._model.artifact import Artifact
from kilnjit._system import processes, scratch
from kilnjit._system.settings import Settings
from kilnjit._toolchains.cuda import toolkits
from kilnjit.errors import ToolchainError


def find(name: str, settings: Settings) -> str | None:
    """Find one of NVIDIA's programs in a toolkit, on PATH, or in Triton's wheel."""
    folders = [f"{toolkit.root}/bin" for toolkit in toolkits.search(settings)]
    folders += settings.search_path
    folders += [f"{site}/triton/backends/nvidia/bin" for site in sys.path if site]
    return next(filter(None, (settings.which(f"{folder}/{name}") for folder in folders)), None)


def sass(artifact: Artifact, kernel: str | None, settings: Settings) -> str:
    """Return the SASS of `kernel`, or of the whole binary if no function has that name."""
    nvdisasm = find("nvdisasm", settings)
    cuobjdump = find("cuobjdump", settings)
    # nvdisasm alone can read only a cubin. cuobjdump reads any binary, but needs nvdisasm too.
    command = []
    if cuobjdump:
        command = [cuobjdump, "-sass"]
    elif nvdisasm and artifact.suffix == ".cubin":
        command = [nvdisasm, "-c"]
    if not (nvdisasm and command):
        raise ToolchainError(
            "SASS needs NVIDIA's disassembler: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm."
        )
    with scratch.temporary_folder(settings.temp_folders) as folder:
        with open(os.path.join(folder, "binary"), "wb") as file:
            file.write(artifact.binary)
        finished = processes.run([*command, "binary"], settings, folder, {"NVDISASM_PATH": os.path.dirname(nvdisasm)})
    if finished.status:
        raise ToolchainError(f"{command[0]} could not disassemble the binary: {finished.errors.strip()}")
    # The listing of each function starts with a line such as "Function : saxpy".
    head, *functions = re.split(r"(?m)^(?=\t*Function : )", finished.output)
    chosen = [text for text in functions if text.split()[2:3] == [kernel]]
    return head + "".join(chosen or functions)
