"""Machine code as text, through cuobjdump or nvdisasm."""

from __future__ import annotations

import os
import re
import sys

from kilnjit._backends.cuda import toolkits
from kilnjit._recipe.artifact import Artifact
from kilnjit._system import processes, scratch
from kilnjit._system.settings import Settings
from kilnjit.errors import ToolchainError


def find(name: str, settings: Settings) -> str | None:
    folders = [f"{toolkit.root}/bin" for toolkit in toolkits.search(settings)]
    folders += (*settings.search_path, *(f"{site}/triton/backends/nvidia/bin" for site in sys.path if site))
    return next(filter(None, (settings.which(f"{folder}/{name}") for folder in folders)), None)


def sass(artifact: Artifact, kernel: str | None, settings: Settings) -> str:
    nvdisasm, cuobjdump = find("nvdisasm", settings), find("cuobjdump", settings)
    # cuobjdump runs nvdisasm, which by itself reads only a cubin.
    command = (
        [cuobjdump, "-sass"] if cuobjdump else [nvdisasm, "-c"] if nvdisasm and artifact.suffix == ".cubin" else []
    )
    if not (nvdisasm and command):
        raise ToolchainError(
            "SASS needs NVIDIA's disassembler: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm."
        )
    folder = scratch.create(settings.temp_folders)
    try:
        with open(os.path.join(folder, "binary"), "wb") as file:
            file.write(artifact.binary)
        finished = processes.run([*command, "binary"], settings, folder, {"NVDISASM_PATH": os.path.dirname(nvdisasm)})
    finally:
        scratch.remove(folder)
    if finished.status:
        raise ToolchainError(f"{command[0]} could not disassemble the binary: {finished.errors.strip()}")
    head, *functions = re.split(r"(?m)^(?=\t*Function : )", finished.output)
    chosen = [text for text in functions if text.split()[2:3] == [kernel]]
    return head + "".join(chosen or functions)
