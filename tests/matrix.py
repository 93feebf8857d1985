"""`python -m tests.matrix [CORNER ...]` runs a quick part of the tests on the oldest and newest supported versions.

Python and torch come from conda-forge, and CUDA from NVIDIA's wheels. The environments are kept under build/matrix.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Corner(NamedTuple):
    conda: str
    wheels: str


CORNERS = {
    # CUDA 12's wheels have no nvcc.
    "oldest": Corner("python=3.11 pytorch-cpu=2.6 cuda-nvcc=12.8", "cuda-toolkit[cccl,cudart,nvcc,nvrtc]==12.8.*"),
    "newest-torch": Corner(
        "python=3.13 pytorch-cpu=2.14",
        "cuda-toolkit[cccl,crt,cudart,nvcc,nvrtc,nvvm]==13.5.* numpy==2.6.* jax==0.12.2",
    ),
    # conda-forge has no later torch for this Python. The wheels are those of the cuda12 extra.
    "newest-python": Corner(
        "python=3.14 pytorch-cpu=2.10 cuda-nvcc=12.9", "cuda-toolkit[cccl,cudart,nvcc,nvrtc]==12.9.* jax==0.11.2"
    ),
}
# The observer is tested on these. Ubuntu 22.04 and RHEL 9 have a glibc as old as the first, and RHEL 8 has the second.
OLD_GLIBCS = {"glibc-2.34": "sysroot_linux-64=2.34 ccache mold", "glibc-2.28": "sysroot_linux-64=2.28"}
TEST_TOOLS = ["ml_dtypes", "ninja", "pytest", "pytest-xdist", "setuptools"]
TESTS = [
    "tests/call/test_arguments.py",
    "tests/call/test_pointers.py",
    "tests/call/test_values.py",
    "tests/call/test_array_libraries.py",
    "tests/system/test_processes.py",
    "tests/toolchains/test_old_glibc.py",
    "tests/call/test_tensor_map.py",
    "tests/call/test_cuda_launch.py",
    "tests/call/test_cuda_memory.py",
    "tests/toolchains/cuda/test_nvrtc_meaning.py",
    "tests/toolchains/cuda/test_auto_meaning.py",
    "tests/toolchains/cuda/test_shared_variables.py",
    "tests/call/test_autograd.py",
    "tests/call/test_steps.py",
    "tests/op/test_jax_meshes.py",
    "tests/op/test_jax_values.py",
    "tests/torch/test_schemas.py",
    "tests/cache/test_keys.py::test_a_nested_header_counts_however_it_is_reached",
    "tests/cache/test_keys.py::test_a_header_that_is_only_probed_counts",
    "tests/tune/test_tune.py::test_the_quickest_right_candidate_wins_and_the_arguments_are_untouched",
    "tests/formats/test_version_1.py::test_a_record_and_a_bundle_still_open",
    "tests/op/test_calls.py",
    "tests/op/test_jax.py",
    "tests/op/test_tuning.py::test_bad_candidates_are_dropped_with_their_reasons",
    "tests/sandbox/check/test_planted.py",
    "tests/sandbox/extension/test_programs.py::test_a_program_stops_at_a_finding_whose_capture_can_be_checked",
    "tests/sandbox/extension/test_programs.py::test_a_reference_taken_before_the_capture_is_seen_and_is_the_same_afterwards",
    "tests/sandbox/extension/test_check.py::test_each_kind_of_tensor_arrives_as_it_was",
    "tests/sandbox/extension/test_check.py::test_a_backward_pass_in_cpp_is_checked",
    "tests/sandbox/extension/test_check.py::test_an_argument_that_cannot_travel_is_refused",
    "tests/op/test_torch.py::test_no_derivative_is_dropped_in_silence",
    "tests/op/test_torch.py::test_gradcheck_passes",
    "tests/op/test_torch.py::test_modes_and_transformations_still_see_the_operator",
    "tests/op/test_torch.py::test_one_compiled_graph_serves_every_size",
    "tests/op/test_torch.py::test_the_dispatcher_reaches_the_op_through_no_python_code",
    "tests/torch/test_differential.py",
    "tests/torch/test_shared_code.py::test_generated_bindings_behave_as_pybind11s_own",
    "tests/torch/test_routes.py::test_an_edit_compiles_only_the_side_that_it_changes",
    "tests/torch/test_routes.py::test_headers_that_do_not_suit_the_pruner_get_the_full_build",
    "tests/torch/test_extensions.py::test_changed_source_replaces_its_pybind_module_and_its_operators",
    "tests/torch/test_operators.py::test_an_in_place_write_never_gives_a_wrong_gradient_in_silence",
    "tests/torch/test_operators.py::test_strided_tensors_are_read_and_written_in_their_own_order",
]
# CUDA 12 launches through other runtime calls than CUDA 13 does. These tests need cmake.
OLDEST_TESTS = ["tests/packages", "tests/formats/test_on_demand.py"]
NO_MICROMAMBA = (
    "make test-matrix needs micromamba on PATH. It is one program: see "
    "https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
)


def environment(name, corner):
    """Make a conda environment if it is not there, and return its folder."""
    folder = ROOT / "build/matrix" / name
    done = folder / "corner.txt"
    if not done.exists() or done.read_text() != str(corner):
        shutil.rmtree(folder, ignore_errors=True)
        create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "-c", "conda-forge", "-p", folder]
        subprocess.run([*create, *corner.conda.split()], check=True)
        if corner.wheels:
            install(folder, *corner.wheels.split())
        done.write_text(str(corner))
    return folder


def install(folder, *requirements):
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)


def passes(name):
    corner = CORNERS[name]
    folder = environment(name, Corner(f"pip numpy {corner.conda}", " ".join([corner.wheels, *TEST_TOOLS])))
    install(folder, ROOT)
    # The machine's own toolkit must not take the place of the corner's.
    path = [part for part in os.environ["PATH"].split(":") if not os.path.exists(f"{part}/nvcc")]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA", "CONDA"))}
    env["PATH"] = ":".join([str(folder / "bin"), *path])
    if name == "oldest" and os.uname().machine == "x86_64":
        prefixes = [environment(glibc, Corner(packages, "")) for glibc, packages in OLD_GLIBCS.items()]
        env["OLD_GLIBC_PREFIX"] = ":".join(map(str, prefixes))
    subprocess.run([folder / "bin/kilnjit", "doctor"], env=env, check=True)
    command = [folder / "bin/python", "-m", "pytest", "--quiet", "--stand-in", "-n", "auto", "--maxprocesses", "8"]
    tests = [*TESTS, *OLDEST_TESTS] if name == "oldest" else TESTS
    return subprocess.run([*command, *tests], cwd=ROOT, env=env).returncode == 0


if __name__ == "__main__":
    if not shutil.which("micromamba"):
        sys.exit(NO_MICROMAMBA)
    if failed := [name for name in sys.argv[1:] or CORNERS if not passes(name)]:
        sys.exit(f"these corners failed: {', '.join(failed)}")
