"""`kilnjit doctor`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass

import typer

import kilnjit
from kilnjit import settings
from kilnjit.backends.ascend import runtime as ascend_runtime
from kilnjit.backends.ascend import targets as ascend_targets
from kilnjit.backends.ascend import toolchain as ascend
from kilnjit.backends.cuda import disassembler, driver, targets, toolchain, toolkits
from kilnjit.backends.host import toolchain as host
from kilnjit.cache.store import Store
from kilnjit.cli.output import AsJson, print_json, print_table, size_text
from kilnjit.errors import Error, ToolchainError
from kilnjit.settings import Settings


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # "ok"; "missing", for what only some users need; or "error".
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Show what was found, why it was chosen, and what to install for what is missing."""
    findings = examine(settings.read())
    if as_json:
        print_json({finding.name: asdict(finding) for finding in findings})
    else:
        print_table(("", "", ""), ((item.name, item.status, item.detail) for item in findings))
    raise typer.Exit(any(finding.status == "error" for finding in findings))


def examine(environment: Settings) -> list[Finding]:
    store = Store(environment)

    def cache() -> str:
        written = store.roots.written()
        if written is None or written != store.roots.first:
            raise ToolchainError(f"the cache folder cannot be used, so {written or 'none'} is. Set KILNJIT_CACHE_DIR.")
        others = "".join(f"; also reads {root}" for root in store.roots.read[1:])
        return f"{written}, up to {size_text(environment.cache_bytes)} and {environment.cache_files:,} files{others}"

    def compiler(only_c: bool) -> str:
        found = host.find_compiler(environment, store.recall, [], "", only_c)
        return f"{found} at {' '.join(found.command)}, from {found.why}"

    def nvrtc() -> str:
        found = toolchain.find_nvrtc(environment, store.recall)
        return f"{found} at {found.library}, from {found.why}; kernels use it first"

    def nvcc() -> str:
        found = toolchain.find_nvcc(environment, store.recall)
        return f"{found} at {' '.join(found.command)}, from {found.why}, with {found.host}"

    def searched() -> str:
        found = [kit for kit in toolkits.search(environment) if kit.nvcc or kit.library("libnvrtc")]
        places = [f"{kit.nvcc[0] if kit.nvcc else kit.root} ({kit.why})" for kit in found]
        return f"in order of preference: {', '.join(places)}" if places else "none"

    def devices() -> str:
        found = [
            f"{driver.device_name(index)} (sm_{driver.capability(index)})" for index in range(driver.device_count())
        ]
        return f"{', '.join(found)}; the driver is for CUDA {driver.version()}"

    def target() -> str:
        with contextlib.suppress(ToolchainError):
            return ascend_targets.parse(environment.get("KILNJIT_ARCH"), "KILNJIT_ARCH")[0]
        return ", ".join(f"sm_{name}" for name in targets.choose("", environment))

    def sass() -> str:
        if not (found := disassembler.find("nvdisasm", environment)):
            raise ToolchainError("only .sass needs it: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm.")
        return found

    def bisheng() -> str:
        found = ascend.find_bisheng(environment, store.recall)
        return f"{found} at {found.path}, from {found.why}"

    def pto() -> str:
        if not (found := ascend.find_pto(environment)):
            raise ToolchainError("only PTO kernels for Ascend need it: set PTO_LIB_PATH.")
        return found

    def npus() -> str:
        acl = ascend_runtime.acl()
        (cube, vector), soc = acl.cores(0), acl.soc_name()
        (built_as,) = ascend_targets.parse(soc, "the device")
        return f"{acl.device_count()} x {soc} ({built_as}), with {cube} cube and {vector} vector cores"

    def is_set(*names: str) -> bool:
        return any(map(environment.get, names))

    # What the user has asked for by name must work. The rest may be absent.
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("kilnjit", lambda: f"{kilnjit.__version__} on Python {sys.version.split()[0]}", True),
        ("cache", cache, True),
        ("c++", lambda: compiler(False), True),
        ("c", lambda: compiler(True), True),
        ("toolkits", searched, True),
        ("nvrtc", nvrtc, False),
        ("nvcc", nvcc, is_set("CUDACXX")),
        ("nvdisasm", sass, False),
        ("gpu", devices, False),
        ("bisheng", bisheng, is_set("ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME")),
        ("pto", pto, is_set("PTO_LIB_PATH")),
        ("npu", npus, False),
        ("target", target, is_set("KILNJIT_ARCH")),
    ]
    return [_finding(*check) for check in checks]


def _finding(name: str, check: Callable[[], str], required: bool) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Error as error:
        return Finding(name, "error" if required else "missing", str(error))
