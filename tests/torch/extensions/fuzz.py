"""Builds random probes by the short route and in full, and compares the two.

`python -m tests.torch.extensions.fuzz COUNT` tries that many on all cores. A full build costs far more than a short
one, so one full build holds a whole batch of probes, and each probe has a short build of its own.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch

from kilnjit.torch import _modules
from tests.torch.extensions import differential, host_code, probes, runner
from tests.torch.extensions.vocabulary import HEADER_SETS

ALIKE = "alike"
DIFFERENT = "different"
REFUSED = "refused"
FULL_BUILD = "took the full build"  # A comparison of two full builds proves nothing.
ILL_FORMED = "ill-formed"  # Not even the full build accepts the probe.
FAULTS = (DIFFERENT, REFUSED)
_ATTEMPTS = 8


class Verdict(NamedTuple):
    header_set: str
    probe: str
    kind: str
    operations: int = 0
    detail: str = ""
    source: str = ""

    def __str__(self):
        return f"{self.header_set} {self.probe}: {self.kind}\n{self.detail}".strip()


def usable_header_sets():
    """Return the names of the header sets. Under nvcc, torch's headers need a CUDA build of torch."""
    return [name for name in HEADER_SETS if torch.version.cuda or not name.startswith("cuda-")]


def judge(set_name, seeds, folder, deadline=None):
    """Return a verdict on the probe of each seed. Those that are not reached by the deadline have none."""
    batch = Batch(set_name, Path(folder))
    drawn = [probes.draw(HEADER_SETS[set_name], seed) for seed in seeds]
    if deadline and time.time() > deadline:
        return []
    accepted = batch.build_in_full(drawn)
    verdicts = []
    for probe in drawn:
        if deadline and time.time() > deadline:
            break
        if probe.name in accepted:
            verdicts.append(batch.judge(accepted[probe.name]))
        else:
            verdicts.append(Verdict(set_name, probe.name, ILL_FORMED))
    return verdicts


class Batch:
    def __init__(self, set_name, folder):
        self._set_name = set_name
        self._header_set = HEADER_SETS[set_name]
        self._folder = folder
        self._host_code = self._kernels = None

    def build_in_full(self, drawn):
        """Build the probes together, and return by name what is left of them.

        An expression can be valid and yet fail in the body of a template that it calls. Such operations are dropped.
        """
        name = f"batch_from_{drawn[0].name}"
        for _ in range(_ATTEMPTS):
            outcome = self.build(name, probes.source(self._header_set, drawn, labelled=True), full_build=True)
            if not outcome.error:
                self._host_code = host_code.Build(outcome.library)
                self._kernels = self._kernels_of(outcome)
                return {probe.name: probe for probe in drawn}
            fewer = probes.without_errors(drawn, outcome.log)
            if fewer == drawn:
                break
            drawn = fewer
        print(f"The full build of {self._set_name} {name} still fails: {outcome.error[:500]}", file=sys.stderr)
        return {}

    def judge(self, probe):
        source = probes.source(self._header_set, [probe])
        outcome = self.build(probe.name, source)
        if outcome.error:
            # nvcc can accept a probe among the others of its batch, and yet refuse it alone.
            alone = self.build(probe.name, source, full_build=True)
            kind = ILL_FORMED if alone.error else REFUSED
            detail = outcome.error
        elif not outcome.took_short_route:
            kind, detail = FULL_BUILD, "; ".join(route.detail for route in outcome.routes)
        elif report := "\n".join(self._differences(probe, source, outcome)):
            kind, detail = DIFFERENT, f"{probes.describe(probe, report)}\n{report}"
        else:
            kind, detail = ALIKE, ""
        return Verdict(self._set_name, probe.name, kind, len(probe.operations), detail, source)

    def _differences(self, probe, source, outcome):
        assert f"{probe.name}::run" in " ".join(self._host_code.by_name)
        comparison = host_code.Comparison(self._host_code, host_code.Build(outcome.library))
        comparison.compare_exported(prefix=f"{probe.name}::")
        found = self._kernels_of(outcome)
        mangled = f"_ZN{len(probe.name)}{probe.name}"
        expected = {name: instructions for name, instructions in self._kernels.items() if mangled in name}
        if not differential.instruction_differences(expected, found):
            return comparison.differences
        # The other kernels of a batch can move constants and change what is inlined, so build this probe alone.
        alone = self.build(probe.name, source, full_build=True)
        return comparison.differences + differential.instruction_differences(self._kernels_of(alone), found)

    def _kernels_of(self, outcome):
        return differential.kernels(outcome.library) if self._header_set.is_cuda else {}

    def build(self, name, source, full_build=False):
        path = self._folder / self._set_name / f"{name}.{'cu' if self._header_set.is_cuda else 'cpp'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
        keywords = {"name": "probes", "sources": [str(path)], "is_python_module": False, "extra_cflags": ["-w"]}
        keywords["extra_cuda_cflags"] = ["-w", *self._header_set.flags]
        # The library is only read. Were it loaded, one function that torch does not export would fail a whole batch.
        not_loading = mock.patch.object(_modules, "load", lambda name, binary, *rest: (binary, None))
        with not_loading, mock.patch.dict(os.environ, KILNJIT_FULL_BUILD=str(int(full_build))):
            return runner.build_here(runner.Call("load", keywords).as_case(), "kilnjit")


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--seed", type=int, default=0, help="that of the first probe, which is in its name")
    parser.add_argument("--headers", nargs="+", choices=HEADER_SETS, default=usable_header_sets())
    parser.add_argument("--batch", type=int, default=25, help="how many probes share a full build")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, help="start no batch or probe after this time")
    parser.add_argument(
        "--keep", type=Path, help="a folder for the source and the report of each probe that is not alike"
    )
    return parser.parse_args()


def _verdicts(arguments, folder):
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    batches = [seeds[start : start + arguments.batch] for start in range(0, len(seeds), arguments.batch)]
    deadline = arguments.seconds and time.time() + arguments.seconds
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        names = itertools.cycle(arguments.headers)
        jobs = [pool.submit(judge, next(names), batch, folder, deadline) for batch in batches]
        for job in as_completed(jobs):
            yield from job.result()


def main():
    arguments = _arguments()
    counts = collections.defaultdict(collections.Counter)
    operations = 0
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("KILNJIT_CACHE_DIR", f"{folder}/cache")
        for verdict in _verdicts(arguments, folder):
            counts[verdict.header_set][verdict.kind] += 1
            if verdict.kind == ALIKE:
                operations += verdict.operations
                continue
            print(str(verdict)[:1000], flush=True)
            if arguments.keep:
                arguments.keep.mkdir(parents=True, exist_ok=True)
                Path(arguments.keep, f"{verdict.header_set}-{verdict.probe}.txt").write_text(
                    f"{verdict}\n\n{verdict.source}"
                )
    for name, kinds in counts.items():
        print(f"{name}: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common())}")
    total = sum(counts.values(), collections.Counter())
    print(f"{total[ALIKE]:,} of {total.total():,} probes were alike, with {operations:,} operations")
    sys.exit(any(total[kind] for kind in FAULTS) or not total[ALIKE])


if __name__ == "__main__":
    main()
