"""Which GPUs to build for. A target is written `90a`, or `90+PTX` to embed PTX for later GPUs as well."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kilnjit._system.settings import Settings
from kilnjit.errors import LoadError, ToolchainError

# The names that TORCH_CUDA_ARCH_LIST allows.
_FAMILIES = {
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
}
_FORM = r"(sm_?|compute_)?(\d{1,2})\.?(\d)([af]?)(\+ptx)?"


def choose(arch: str, settings: Settings, device: int | None = None) -> tuple[str, ...]:
    """From `arch=`, KILNJIT_ARCH, the device, or TORCH_CUDA_ARCH_LIST; never a guess."""
    for text, origin in ((arch, "arch="), (settings.get("KILNJIT_ARCH"), "KILNJIT_ARCH")):
        if text and text.lower() != "native":
            return parse(text, origin)
    from kilnjit._call import driver

    try:
        return parse(str(driver.capability(driver.current_device() if device is None else device)), "the device")
    except LoadError as error:
        if text := settings.get("TORCH_CUDA_ARCH_LIST"):
            return parse(as_torch_means(text), "TORCH_CUDA_ARCH_LIST")
        raise ToolchainError(
            f"the GPU to build for is not known, since {error} "
            "To compile with no GPU, give arch='90' or set KILNJIT_ARCH=90."
        ) from None


def as_torch_means(text: str) -> str:
    """TORCH_CUDA_ARCH_LIST in the words of `arch=`. There, 10.0 means sm_100, which a later sm_103 can run too.

    9.0 stays sm_90a, which runs on every GPU that sm_90 does.
    """
    families = _FAMILIES | {"blackwell": "10.0;10.3;12.0;12.1+PTX"}
    words = [part for word in re.split(r"[;,\s]+", text) for part in families.get(word.lower(), word).split(";")]
    return ";".join(re.sub(r"(?i)^(1\d)\.(\d)(?=$|\+ptx)", r"sm_\1\2", word) for word in words if word)


def parse(text: str, origin: str) -> tuple[str, ...]:
    words = [
        part for word in re.split(r"[;,\s]+", text.lower()) for part in _FAMILIES.get(word, word).split(";") if part
    ]
    targets = set()
    for word in words or [text]:
        if not (match := re.fullmatch(_FORM, word.lower())):
            raise ToolchainError(
                f"{origin} has {word!r}, which is no CUDA target. Write 90, 9.0, sm_90a or '8.0;9.0+PTX'."
            )
        prefix, major, minor, suffix, ptx = match.groups()
        number = int(major + minor)
        # From Hopper on, a bare number means all of that GPU's instructions. `sm_90` means just what it says.
        specific = suffix or ("a" if number >= 90 and not prefix else "")
        if ptx or prefix == "compute_":
            targets.add(f"{number}{suffix}+PTX")
        if specific != suffix or not (ptx or prefix == "compute_"):
            targets.add(f"{number}{specific}")
    return tuple(sorted(targets, key=lambda target: (number_of(target), "+" in target, target)))


def number_of(target: str) -> int:
    return int(re.split(r"\D", target)[0])


def check(targets: Sequence[str], supported: Sequence[int], version: Sequence[int], compiler: str) -> None:
    for target in targets:
        number = number_of(target)
        lacks_variant = ("a" in target and number < 90) or (
            "f" in target and (number < 100 or tuple(version) < (12, 9))
        )
        if number not in supported or lacks_variant:
            advice = "an older" if number < min(supported) else "a newer"
            raise ToolchainError(
                f"{compiler} cannot build for sm_{target.removesuffix('+PTX')}. It knows "
                f"{', '.join(map(str, sorted(supported)))}; `a` starts at 90, and `f` at 100 with CUDA 12.9. "
                f"Set arch= or KILNJIT_ARCH to one of those, or use {advice} toolkit."
            )


def gencodes(targets: Sequence[str], lto: bool) -> list[str]:
    flags: list[str] = []
    for target in targets:
        name = target.removesuffix("+PTX")
        # `9.0+PTX` is sm_90a's code and compute_90's PTX, which later GPUs can run.
        codes = [] if name != target and f"{name}a" in targets else [f"sm_{name}", *[f"lto_{name}"] * lto]
        codes += [f"compute_{name}"] * (name != target)
        flags += (f"-gencode=arch=compute_{name},code={code}" for code in codes)
    return list(dict.fromkeys(flags))
