"""The steps that build with kilnjit: timed installs, the checks against references, and the bundle."""

from __future__ import annotations

import tempfile
from concurrent.futures import ThreadPoolExecutor

from benchmarks.packages import processes
from benchmarks.packages.archives import CONV, FLASH, GSPLAT
from benchmarks.packages.work import KILNJIT, ON_DEMAND, Build, Work

# A function of cases.py, and its arguments. Each package's first case is the one that is timed.
CASES = {
    FLASH: [
        ("attention", "bfloat16", 2, 1024, 8, 8, 128, True),
        ("attention", "bfloat16", 4, 333, 12, 3, 128, True),
        ("attention", "float16", 4, 512, 8, 8, 64, False),
        ("attention", "float16", 4, 777, 8, 2, 64, False),
        ("attention", "float16", 1, 1024, 2, 1, 64, False),  # With so few heads, it uses the split kernels.
        ("attention", "float16", 4, 512, 8, 4, 96, True),
    ],
    CONV: [
        ("convolution", "bfloat16", 2048, 4, True, True, False),
        ("convolution", "float16", 151, 3, False, False, False),
        ("convolution", "float32", 1134, 2, True, False, False),
        ("convolution", "float16", 372, 4, True, True, True),
        ("convolution", "float32", 65, 3, False, True, True),
    ],
    GSPLAT: [
        ("rasterization", 200, True),
        ("rasterization", 77, False),
        ("projection", 1001),
        ("harmonics", 1001, 3),
        ("harmonics", 64, 1),
    ],
}


def install(work: Work, package: str) -> None:
    """On an empty cache, time the install, a new process's first pass, and the same pass in a warm process."""
    build = Build(work, package, ON_DEMAND)
    build.clear()
    with processes.watching_all() as peak:
        _timed_install(build, "install")
        cold = build.ask("first_pass", CASES[package][0], KILNJIT_RECORD=str(build.record))
    work.save(package, "first pass", **cold, peak=vars(peak))
    work.save(package, "warm pass", **build.ask("first_pass", CASES[package][0]))


def all_kernels(work: Work, package: str) -> None:
    build = Build(work, package, "all-kernels")
    build.clear()
    _timed_install(build, "all kernels", KILNJIT_KERNELS="all")


def all_targets(work: Work, package: str) -> None:
    build = Build(work, package, "all-targets")
    build.clear()
    _timed_install(build, "all targets", all_targets=True)


def check(work: Work, package: str) -> None:
    build = installed(work, package)
    _check_cases(build, "check", KILNJIT_RECORD=str(build.record))


def bundle(work: Work, package: str) -> None:
    """Bundle what `check` has recorded, and check again with an empty cache and no compiling."""
    build = Build(work, package, ON_DEMAND)
    path = build.folder / "kernels.kjb"
    if not build.run([*KILNJIT, "bundle", "-o", path, build.record]).finished:
        raise TimeoutError("`kilnjit bundle` ran out of time")
    with tempfile.TemporaryDirectory() as empty:
        forbidden = {"KILNJIT_CACHE_DIR": empty, "KILNJIT_COMPILE": "forbid"}
        try:
            build.ask("check", CASES[package][0], **forbidden)
        except RuntimeError as error:
            work.save(package, "without a bundle", refusal=str(error)[-300:])
        else:
            raise RuntimeError("the package ran even without the bundle")
        _check_cases(build, "bundle", KILNJIT_BUNDLE=str(path), **forbidden)


def installed(work: Work, package: str) -> Build:
    """Return the build that `install` has left. If it is gone, install again without timing that."""
    build = Build(work, package, ON_DEMAND)
    if not build.library():
        build.clear()
        build.install()
        if package == GSPLAT:  # Its first import empties its build folder, so several processes must not race there.
            build.ask("load", "gsplat.cuda._backend")
    return build


def _timed_install(build: Build, name: str, **options: object) -> None:
    with processes.watching_all() as peak:
        outcome = build.install(**options)
    notes = [line for line in outcome.output.splitlines() if line.startswith("kilnjit")]
    seconds = round(outcome.seconds, 1)
    build.work.save(build.package, name, seconds=seconds, finished=outcome.finished, peak=vars(peak), notes=notes[-5:])
    if not outcome.finished:
        raise TimeoutError("the install ran out of time")


def _check_cases(build: Build, name: str, **env: str) -> None:
    def check_one(case: tuple[object, ...]) -> dict[str, object]:
        try:
            return build.ask("check", case, **env)
        except (RuntimeError, TimeoutError) as error:
            return {"passed": False, "problem": str(error)[-600:]}

    cases = CASES[build.package]
    with ThreadPoolExecutor(len(cases)) as pool:
        answers = dict(zip(map(str, cases), pool.map(check_one, cases), strict=True))
    build.work.save(build.package, name, **answers)
    if not all(answer["passed"] for answer in answers.values()):
        raise RuntimeError("a case failed")
