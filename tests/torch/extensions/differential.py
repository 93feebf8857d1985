"""Checks that kilnjit's build of an extension is the same program as torch's."""

import difflib
import os
import subprocess

from kilnjit._system import settings
from kilnjit._toolchains.cuda import disassembler
from tests.torch.extensions import allowed, host_code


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
    for line in allowed.without_private_names(finished.stdout).splitlines():
        words = line.split()
        if words[:2] == ["code", "for"]:
            target = allowed.plain_target(words[2])
        elif words[:2] == ["Function", ":"]:
            instructions = []
            copies.setdefault(f"{target} {words[2]}", []).append(instructions)
        elif words and words[0].startswith("/*"):
            instructions.append(" ".join(words))
    # Several sources can each have a kernel of one name. The order in which they were linked does not matter.
    return {name: [line for copy in sorted(found) for line in copy] for name, found in copies.items()}


def kernel_differences(theirs, ours):
    """Return a description of each way in which the kernels of torch's library and kilnjit's differ."""
    expected = kernels(theirs)
    assert expected, f"{theirs} has no kernels"
    return instruction_differences(expected, kernels(ours))


def instruction_differences(expected, found):
    """Do as `kernel_differences` does, for two results of `kernels`."""
    missing = [name for name in expected if name not in found and not allowed.may_lack_kernel(name)]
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


def program_differences(theirs, ours, has_kernels):
    """Return the differences between two outcomes. Host code is compared only if it was built without optimisation."""
    differences = observation_differences(theirs.observations, ours.observations)
    if has_kernels:
        differences += kernel_differences(theirs.library, ours.library)
    if not theirs.optimised:
        differences += host_code.differences(theirs.library, ours.library, theirs.bound_functions)
    return differences


def assert_same_program(case, theirs, ours):
    """Compare torch's build with kilnjit's short route."""
    assert theirs.error is None, theirs.error
    assert ours.error is None, ours.error
    assert ours.took_short_route, ours.log  # A comparison of two full builds would prove nothing.
    differences = program_differences(theirs, ours, case.needs_cuda)
    assert not differences, "\n".join(differences)
