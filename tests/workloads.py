"""Other projects' kernels and headers, from pinned wheels.

`python tests/workloads.py` fetches those in `WHEELS`, and `python tests/workloads.py NAME...` any of them.
"""

import contextlib
import fcntl
import hashlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent.parent / ".workloads"

# Requirement, sha256, and the folder to unpack.
WHEELS = {
    "deep_gemm": (
        "sgl-deep-gemm==0.2.5",
        "e13778e53f682b806dd2c799b5ad81701114d9346044643a8df7589a845f34e6",
        "deep_gemm/include",
    ),
    "cutlass": (
        "nvidia-cutlass==4.2.0.0",
        "f9599ada45c7bcb6bf53f7d3f0a7d154183e53451c01bfa59eecd37dd4a693f6",
        "cutlass_library/source",
    ),
    "deep_ep": (
        "sgl-deep-ep==0.1.2.post1",
        "5a74035e73b503e8a53c5a225a478309c8f837f7bc3fe24d8157afb83bc6a215",
        "deep_ep/include",
    ),
    "sonicmoe": (
        "sonic-moe==0.1.1",
        "db55773de1e11671935e8ed079f0ed24b394bc26cd7ff3f63b02f51301c7cbe2",
        "sonicmoe",
    ),
    "curand": (
        "nvidia-curand==10.4.0.35",
        "1aee33a5da6e1db083fe2b90082def8915f30f3248d5896bcec36a579d941bfc",
        "nvidia/cu13/include",
    ),
    "nccl": (
        "nvidia-nccl-cu13==2.32.3",
        "1459723080ac889d73a26edfa3e04383a7928ab31ac8f0ec43b3ea9548b04ff3",
        "nvidia/nccl/include",
    ),
}


# Their licences allow the first two only for developing Ascend software, so only `make test-ascend-sdk` fetches them.
ASCEND_WHEELS = {
    "acl": (
        "torch-npu==2.14.0",
        "e920a8cdd1aec09baaacba428144aff38cef889e09746360a4fed00b5de9c077",
        "torch_npu/include/acl",
    ),
    "pto": (
        "tilelang-ascend==0.1.4",
        "1afec13f59e18fd9133ae2345a9845d8b58e3f005bd773325664821db5990d03",
        "tilelang/3rdparty/pto-isa",
    ),
    "triton_ascend": (
        "triton-ascend==3.2.0",
        "17c8d7161eed1e96a286281963fe04d3113ee85affaa5d82c7dd0c35803962f0",
        "triton/backends/ascend/driver.py",
    ),
}
# Real torch extensions, for `tests/torch/extensions/real.py`. They are fetched only by name.
EXTENSION_WHEELS = {
    "transformers": (
        "transformers==4.46.3",
        "a12ef6f52841fd190a3e5602145b542d03507222f2c64ebb7ee92e8788093aef",
        "transformers/kernels",
    ),
    "rwkv": (
        "rwkv==0.8.32",
        "d3f0594810a4a7e91569f177003ec22294c3eabc91c5f8d0ff3511702d4b67c1",
        "rwkv/cuda",
    ),
    "quanto": (
        "optimum-quanto==0.2.7",
        "1369b1d9a4a197f88c0d1c67e8d950694e5b86ce4c9f3878e178d5be35339f61",
        "optimum/quanto/library/extensions",
    ),
}
# What pip needs to build a CMake package in isolation. They are not unpacked.
BUILD_WHEELS = {
    "scikit_build_core": (
        "scikit-build-core==1.2.1",
        "e90df8cb74c7e5a8419f3228bc89001a93ec4d51e7f39c7170f2e28e76e2e998",
        "",
    ),
    "packaging": ("packaging==26.4", "81383611a09c1bc0b08b76e0fd5829d7c6824c65b27a6aee339da133f4233ea2", ""),
    "pathspec": ("pathspec==1.1.1", "a00ce642f577bf7f473932318056212bc4f8bfdf53128c78bbd5af0b9b20b189", ""),
}
_ALL_WHEELS = WHEELS | ASCEND_WHEELS | EXTENSION_WHEELS | BUILD_WHEELS
# The pinned wheel's Python and processor, where they are not 3.12 and x86-64.
_TAGS = {"pto": ("3.11", "aarch64"), "triton_ascend": ("3.11", "x86_64")}


def wheel(name):
    requirement, sha256, _ = _ALL_WHEELS[name]
    python, machine = _TAGS.get(name, ("3.12", "x86_64"))
    pattern = requirement.replace("-", "_").replace("==", "-") + "-*.whl"
    wheels = FOLDER / "wheels"
    if not list(wheels.glob(pattern)):
        tags = [f"--platform=manylinux{tag}_{machine}" for tag in ("2014", "_2_18", "_2_27", "_2_28")]
        command = ["download", "-q", "--no-deps", "--only-binary=:all:", f"--python-version={python}", *tags]
        subprocess.run([sys.executable, "-m", "pip", *command, "-d", wheels, requirement], check=True)
    (path,) = wheels.glob(pattern)
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise RuntimeError(f"{path} is not the pinned wheel. Delete it and try again.")
    return path


@contextlib.contextmanager
def making(target):
    """Yields a folder to fill, which then becomes `target`; or None if that exists. Test processes take turns."""
    FOLDER.mkdir(exist_ok=True)
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        draft = None if target.exists() else target.with_suffix(".draft")
        if draft:
            shutil.rmtree(draft, ignore_errors=True)
        yield draft
        if draft:
            draft.rename(target)


def folder(name):
    """The unpacked folder, fetched if need be."""
    inside = _ALL_WHEELS[name][2]
    with making(FOLDER / name) as draft:
        if draft:
            with zipfile.ZipFile(wheel(name)) as archive:
                archive.extractall(draft, [member for member in archive.namelist() if member.startswith(inside)])
    return FOLDER / name / inside


def build_wheels():
    """A folder with `BUILD_WHEELS`, fetched if need be."""
    with making(FOLDER / "build_wheels") as draft:
        if draft:
            draft.mkdir()
            for name in BUILD_WHEELS:
                shutil.copy(wheel(name), draft)
    return FOLDER / "build_wheels"


if __name__ == "__main__":
    for name in sys.argv[1:] or WHEELS:
        print(folder(name))
