"""`python -m benchmarks [SUITE ...]` measures kilnjit and its peers side by side, and prints a table."""

from __future__ import annotations

import argparse
import compileall
import importlib
import os
import sys
import tempfile
from pathlib import Path

import kilnjit
from benchmarks import against, harness

# Each suite, and whether it needs a GPU.
SUITES = {
    "calls.host": False,
    "calls.unusual_tensors": False,
    "calls.launch": True,
    "calls.other_launches": True,
    "calls.further_kernel": True,
    "operators.host": False,
    "operators.dispatcher": False,
    "operators.under_jit": False,
    "operators.growth": False,
    "operators.on_device": True,
    "operators.gemm": True,
    "tuning.cold": True,
    "tuning.later_calls": True,
    "tuning.gemm": True,
    "tuning.sizes_on_host": False,
    "tuning.sizes_on_device": True,
    "tuning.large_on_host": False,
    "tuning.large_on_device": True,
    "checks.host": False,
    "checks.on_device": True,
    "checks.sanitizer": True,
    "extension_checks.host": False,
    "extension_checks.on_device": True,
    "extension_checks.judging": True,
    "extension_checks.catches": True,
    "structs.host": False,
    "structs.launch": True,
    "structs.growth": False,
    "ordinary_files.first_kernel": False,
    "startup.cold_host": False,
    "startup.cold_kernel": True,
    "startup.warm": False,
    "cache.many_headers": False,
    "cache.many_entries": False,
    "cache.remote_miss": False,
    "scan.growth": False,
    "variants.one_at_a_time": False,
    "variants.many": False,
    "variants.on_device": True,
    "extensions.load": False,
    "extensions.stub": False,
    "extension_builds.sources": False,
    "extension_builds.real": False,
    "captures.host": False,
    "captures.on_device": True,
    "deployment.bundle": False,
    "leaks.loads": False,
    "leaks.callbacks": False,
    "leaks.jax_floats": False,
    "against.previous": False,
    "packages.steps.everything": True,
}
# These take too long to run unless they are named. `python -m benchmarks.packages` runs this one in steps.
LONG_SUITES = ("packages.steps.everything",)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}, or the start of their names")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--against", default=against.baseline, help="the commit or folder for the suite of that name")
    arguments = parser.parse_args()
    against.baseline = arguments.against
    chosen = [name for name in SUITES if name.startswith(tuple(arguments.suites or [""]))]
    if not arguments.suites:
        chosen = [name for name in chosen if name not in LONG_SUITES]
    if not chosen:
        parser.error("no suite has such a name")

    compileall.compile_dir(Path(kilnjit.__file__).parent, quiet=1)  # As pip does, and did for the peers.
    os.environ["PATH"] += f":{Path(sys.executable).parent}"  # The peers look for ninja there.
    os.environ["TORCH_NO_COMPILER_WRAPPER"] = "1"  # With ccache in front, torch's cold builds would not be cold.
    report, gpu = harness.Report(), harness.has_gpu()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILNJIT_CACHE_DIR"] = cache
        for name in chosen:
            module, function = name.rsplit(".", 1)
            if SUITES[name] and not gpu:
                report.skipped.append(f"{name} (no GPU)")
            else:
                getattr(importlib.import_module(f"benchmarks.{module}"), function)(report)
    print(report.json() if arguments.json else report.markdown())


if __name__ == "__main__":
    main()
