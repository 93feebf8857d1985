"""Checks that kilnjit's build of an extension is the same program as torch's."""

import difflib
import os
import re
import subprocess

from kilnjit._backends.cuda import disassembler
from kilnjit._system import settings

# nvcc names an anonymous namespace, and the namespace of a static symbol, after the file and some hashes. In a mangled
# name, the length of such a name comes before it.
_PRIVATE_NAME = re.compile(r"(\d\d)(?=_GLOBAL__N_|_INTERNAL_)")


def without_private_names(text):
    parts = []
    position = 0
    while match := _PRIVATE_NAME.search(text, position):
        parts += [text[position : match.start()], "7private"]
        position = match.end() + int(match[1])
    return "".join([*parts, text[position:]])


def kernels(library):
    """Return the instructions of each kernel in a library, with their encodings. The key is its target and name."""
    environment = settings.read()
    cuobjdump = disassembler.find("cuobjdump", environment)
    nvdisasm = disassembler.find("nvdisasm", environment)
    assert cuobjdump and nvdisasm, "comparing SASS needs cuobjdump and nvdisasm"
    env = {**os.environ, "NVDISASM_PATH": os.path.dirname(nvdisasm)}
    finished = subprocess.run([cuobjdump, "-sass", library], env=env, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr

    copies = {}
    target = instructions = None
    for line in without_private_names(finished.stdout).splitlines():
        words = line.split()
        if words[:2] == ["code", "for"]:
            target = words[2].removesuffix("a")  # kilnjit builds sm_90a where torch builds sm_90.
        elif words[:2] == ["Function", ":"]:
            instructions = []
            copies.setdefault(f"{target} {words[2]}", []).append(instructions)
        elif words and words[0].startswith("/*"):
            instructions.append(" ".join(words))
    # Several sources can each have a kernel of one name. The order in which they were linked does not matter.
    return {name: [line for copy in sorted(found) for line in copy] for name, found in copies.items()}


def kernel_differences(theirs, ours):
    """Return a description of each way in which the kernels of torch's library and kilnjit's differ."""
    expected, found = kernels(theirs), kernels(ours)
    assert expected, f"{theirs} has no kernels"
    # Merely including CUB instantiates its EmptyKernel. The short route has it only if the code can reach it.
    missing = [name for name in expected if name not in found and "11EmptyKernelIvE" not in name]
    differences = [f"only torch has {name}" for name in missing]
    differences += [f"only kilnjit has {name}" for name in found if name not in expected]
    for name in expected:
        if name in found and found[name] != expected[name]:
            lines = list(difflib.unified_diff(expected[name], found[name], "torch", "kilnjit", lineterm="", n=1))
            differences.append("\n".join([f"the instructions of {name} differ:", *lines[:20]]))
    return differences


def observation_differences(theirs, ours, place="observations"):
    """Return a description of each value that differs between two sets of observations."""
    if theirs == ours:
        return []
    if not (isinstance(theirs, dict) and isinstance(ours, dict) and theirs.keys() == ours.keys()):
        return [f"{place}:\n  torch:   {theirs!r}\n  kilnjit: {ours!r}"]
    differences = []
    for key in theirs:
        differences += observation_differences(theirs[key], ours[key], f"{place}[{key!r}]")
    return differences


def assert_same_program(case, theirs, ours):
    """Compare torch's build with kilnjit's short route. With no observations, this compares only the kernels."""
    assert theirs.error is None, theirs.error
    assert ours.error is None, ours.error
    assert ours.took_short_route, ours.log  # A comparison of two full builds would prove nothing.
    differences = observation_differences(theirs.observations, ours.observations)
    if case.needs_cuda:
        differences += kernel_differences(theirs.library, ours.library)
    assert not differences, "\n".join(differences)
