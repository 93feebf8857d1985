"""Has Inductor generate a CUTLASS GEMM, which needs no GPU. `python -m tests.inductor FILE` writes its source."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

from tests import workloads
from tests.helpers import environment

M, N, K = 256, 512, 128


def cutlass_checkout():
    """The wheel's files, laid out as the repository that Inductor expects."""
    source, root = workloads.folder("cutlass"), workloads.FOLDER / "cutlass-checkout"
    with workloads.making(root) as draft:
        if draft:
            with zipfile.ZipFile(workloads.wheel("cutlass")) as archive:
                archive.extractall(draft / "python", [name for name in archive.namelist() if "/source/" not in name])
            for name in ("include", "tools"):
                (draft / name).symlink_to(os.path.relpath(source / name, root))
    return root


def settings():
    return {
        "cutlass.cutlass_dir": str(cutlass_checkout()),
        "cutlass.cutlass_max_profiling_configs": 1,
        "cutlass.cutlass_max_profiling_swizzle_options": [1],
        "cutlass.cutlass_op_allowlist_regex": "void_f16_128x128x64_2x1x1.*align8_warpspecialized_cooperative_epi_tma",
        "cutlass.cutlass_prescreening": False,
        "cuda.arch": "90",
        "cuda.version": "13.0",
    }


def generate():
    import torch
    from torch._inductor import config, ir, lowering  # noqa: F401  The template cannot be imported before it.
    from torch._inductor.codegen.cutlass.gemm_template import CUTLASS3xGemmTemplate
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    def layout(rows, columns):
        return ir.FixedLayout(torch.device("cuda", 0), torch.float16, [rows, columns], [columns, 1])

    graph = GraphLowering(torch.fx.symbolic_trace(lambda: None))
    inputs = [ir.InputBuffer(name=name, layout=layout(*shape)) for name, shape in (("a", (M, K)), ("b", (K, N)))]
    graph.graph_inputs.update({item.name: ir.TensorBox.create(item) for item in inputs})
    choices = []
    with config.patch(settings()), V.set_graph_handler(graph), mock.patch("torch.cuda.is_available", lambda: True):
        CUTLASS3xGemmTemplate.add_cutlass_gemm_choices(choices, layout(M, N), inputs)
    return choices[0].bmreq.source_code


def write_source(path):
    """In a new process, since Inductor reads the variable as it is imported. Returns the entry's name."""
    env = environment(
        {"INDUCTOR_CUDA_BACKEND_GENERATE_TEST_RUNNER_CODE": 1, "TORCHINDUCTOR_CACHE_DIR": path.parent / "inductor"}
    )
    subprocess.run([sys.executable, "-m", "tests.inductor", path], env=env, check=True)
    return re.search(r"PT_EXPORT int (\w+)", path.read_text())[1]


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(generate())
