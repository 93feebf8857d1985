"""Parses and compares CUDA targets, which are the GPU architectures to build for.

A target is a string such as `90a`. A suffix, as in `90+PTX`, also embeds PTX for later GPUs.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from kilnjit._model.recipe import Recipe
from kilnjit.errors import ToolchainError

# TORCH_CUDA_ARCH_LIST allows these names.
_GENERATIONS = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0;5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0;6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "ampere+tegra": "8.7",
    "blackwell+tegra": "11.0",
    "turing": "7.5+PTX",
    "ampere": "8.0;8.6+PTX",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0;12.0+PTX",
    "rubin": "10.7+PTX",
}
_TEGRA = (53, 62, 72, 87, 101, 110)
# A report on a bundle of prebuilt binaries says which of these compute capabilities the bundle supports.
COMMON_GPUS = (75, 80, 86, 89, 90, 100, 103, 120, 121)
# Matches one target in lower case, such as 90, 9.0+ptx, sm_90a or compute_80.
_TARGET = r"(sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?"


def as_torch_means(text: str) -> str:
    """Translate a value of TORCH_CUDA_ARCH_LIST into a value for `arch=`.

    To torch, 10.0 means sm_100, which also runs on sm_103. To `arch=`, 10.0 means sm_100a, which does not. So 10.0 and
    later are rewritten in the form sm_100. 9.0 needs no rewrite, since sm_90a runs on every sm_90 GPU.
    """
    words = _split(text, _GENERATIONS | {"blackwell": "10.0;10.3;12.0;12.1+PTX"})
    return ";".join(re.sub(r"(?i)^(1\d)\.(\d)(?=$|\+ptx)", r"sm_\1\2", word) for word in words)


def parse(text: str, origin: str) -> tuple[str, ...]:
    """Parse a text such as "8.0;9.0+PTX" into sorted targets. `origin` names the setting, for error messages."""
    targets = set()
    for word in _split(text.lower(), _GENERATIONS) or [text]:
        match = re.fullmatch(_TARGET, word.lower())
        if not match:
            raise ToolchainError(
                f"{origin} has {word!r}, which is not a CUDA target. Write 90, 9.0, sm_90a or '8.0;9.0+PTX'."
            )
        prefix, major, minor, suffix, ptx = match.groups()
        number = int(major + minor)
        wants_ptx = bool(ptx) or prefix == "compute_"
        if wants_ptx:
            targets.add(f"{number}{suffix}+PTX")
        # From Hopper on, a bare number gets the GPU's full instruction set: 90 means sm_90a. `sm_90` stays sm_90.
        if number >= 90 and not prefix and not suffix:
            targets.add(f"{number}a")
        elif not wants_ptx:
            targets.add(f"{number}{suffix}")
    return tuple(sorted(targets, key=lambda target: (number_of(target), "+" in target, target)))


def number_of(target: str) -> int:
    """Return the compute capability of a target, such as 90 for `90a`."""
    return int(re.split(r"\D", target)[0])


def runs_on(target: str, capability: int) -> bool:
    """Say whether a GPU of this compute capability can run a target's code. `90+PTX` is machine code plus PTX."""
    number = number_of(target)
    if number == capability:
        return True
    if number > capability or "a" in target:
        return False
    if target.endswith("+PTX") and "f" not in target:
        return True
    # Machine code and `f` targets run on later minor versions, unless the target or the GPU is a Tegra.
    return number // 10 == capability // 10 and number not in _TEGRA and capability not in _TEGRA


def images_of(targets: Sequence[str]) -> list[str]:
    """Return the *images* in a binary for these targets. An image is machine code, as `80`, or PTX, as `80+PTX`."""
    machine_code = [target.removesuffix("+PTX") for target in targets if _has_machine_code(target, targets)]
    return list(dict.fromkeys([*machine_code, *targets]))


def code_run_on(images: Sequence[str], capability: int) -> list[str]:
    """Return the images that a GPU would run.

    The driver takes the newest machine code that fits, or else the newest PTX. If the newest architecture has several
    forms, such as `100` and `100f`, they are all returned.
    """
    ptx = {image for image in images if image.endswith("+PTX")}
    machine_code = set(images) - ptx
    for candidates in (machine_code, ptx):
        runnable = [image for image in candidates if runs_on(image, capability)]
        if runnable:
            newest = max(map(number_of, runnable))
            return sorted(image for image in runnable if number_of(image) == newest)
    return []


def needs_fatbin(targets: Sequence[str]) -> bool:
    """Say whether the targets need a fatbin. A cubin holds machine code for only one architecture, and no PTX."""
    return len(targets) > 1 or "+" in targets[0]


def check(recipe: Recipe, supported: Sequence[int], version: Sequence[int], compiler: str) -> None:
    """Raise ToolchainError if a compiler of this version cannot build for one of the recipe's targets."""
    setting = "TORCH_CUDA_ARCH_LIST or nvcc's -arch flag" if recipe.framework else "arch= or KILNJIT_ARCH"
    for target in recipe.target:
        number = number_of(target)
        lacks_a = "a" in target and number < 90
        lacks_f = "f" in target and (number < 100 or tuple(version) < (12, 9))
        if number not in supported or lacks_a or lacks_f:
            advice = "an older" if number < min(supported) else "a newer"
            raise ToolchainError(
                f"{compiler} cannot build for sm_{target.removesuffix('+PTX')}. It supports "
                f"{', '.join(map(str, sorted(supported)))}. The suffix `a` needs 90 or later, and `f` needs 100 or "
                f"later and CUDA 12.9. Set {setting} to a supported target, or use {advice} toolkit."
            )


def gencodes(targets: Sequence[str], lto: bool) -> list[str]:
    flags: list[str] = []
    for target in targets:
        name = target.removesuffix("+PTX")
        embeds_ptx = name != target
        codes = []
        if _has_machine_code(target, targets):
            codes.append(f"sm_{name}")
            if lto:
                codes.append(f"lto_{name}")
        if embeds_ptx:
            codes.append(f"compute_{name}")
        flags += [f"-gencode=arch=compute_{name},code={code}" for code in codes]
    return list(dict.fromkeys(flags))


def _has_machine_code(target: str, targets: Sequence[str]) -> bool:
    # `9.0+PTX` parses to `90a` and `90+PTX`. Since sm_90a code is already built, `90+PTX` adds only the PTX.
    name = target.removesuffix("+PTX")
    return name == target or f"{name}a" not in targets


def _split(text: str, generations: dict[str, str]) -> list[str]:
    """Split a list of targets into words, and replace each generation's name with its targets."""
    words = []
    for word in re.split(r"[;,\s]+", text):
        if word:
            words += generations.get(word.lower(), word).split(";")
    return words
