"""Implements `kilnjit doctor`, which checks the cache, the settings, and each back end's compilers and devices."""

from __future__ import annotations

import platform
from dataclasses import asdict, dataclass

import typer

from kilnjit import _devices, _toolchains
from kilnjit._build import bundle_reader
from kilnjit._cache.remote import Remote
from kilnjit._cache.store import Store
from kilnjit._cli.output import AsJson, print_json, print_table, size_text
from kilnjit._system import package, settings
from kilnjit._system.settings import Settings
from kilnjit._toolchains.doctor import Check
from kilnjit.errors import Error, ToolchainError


@dataclass(frozen=True)
class Diagnosis:
    name: str
    # "ok", "error" or "missing". A failed check of something optional, such as a GPU, is "missing".
    status: str
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Check the compilers, devices and settings. Show why each compiler was chosen, and what is left to install."""
    findings = examine(settings.read())
    if as_json:
        print_json({finding.name: asdict(finding) for finding in findings})
    else:
        print_table(("", "", ""), ((item.name, item.status, item.detail) for item in findings))
    if any(finding.status == "error" for finding in findings):
        raise typer.Exit(1)


def examine(environment: Settings) -> list[Diagnosis]:
    store = Store(environment)
    checks = [
        Check("kilnjit", lambda: f"{package.VERSION} on Python {platform.python_version()}", required=True),
        Check("cache", lambda: _describe_cache(store, environment), required=True),
        Check("compile", lambda: _describe_compile_policy(environment), required=True),
    ]
    for backend in _toolchains.every():
        checks += backend.doctor_checks(environment, store.cached_probe)
        checks += _devices.get(backend.name).doctor_checks(environment, store.cached_probe)
    target_is_set = bool(environment.get("KILNJIT_ARCH"))
    checks.append(Check("target", lambda: _describe_target(environment), required=target_is_set))
    return [_run_check(check) for check in checks]


def _run_check(check: Check) -> Diagnosis:
    try:
        return Diagnosis(check.name, "ok", check.run())
    except Error as error:
        return Diagnosis(check.name, "error" if check.required else "missing", str(error))


def _describe_cache(store: Store, environment: Settings) -> str:
    written = store.roots.written()
    if written is None or written != store.roots.first:
        outcome = f"{written} is used instead" if written else "builds are not kept"
        raise ToolchainError(f"the cache folder cannot be used, so {outcome}. Set KILNJIT_CACHE_DIR.")
    others = "".join(f"; also reads {root}" for root in store.roots.read[1:])
    return f"{written}, up to {size_text(environment.cache_bytes)} and {environment.cache_files:,} files{others}"


def _describe_compile_policy(environment: Settings) -> str:
    Remote(environment)  # Checks the remote cache's variables, but does not contact it.
    paths = [bundle.path for bundle in bundle_reader.open_all(environment.bundle_paths)]
    return f"{environment.compile_policy}; bundles: {', '.join(paths) or 'none'}"


def _describe_target(environment: Settings) -> str:
    arch = environment.get("KILNJIT_ARCH")
    if arch.lower() in ("", "native"):
        backend = next(backend for backend in _toolchains.every() if backend.has_targets)
        targets = _devices.choose_target(backend.name, "", environment)
    else:
        backend, targets = _toolchains.parse_target(arch, "KILNJIT_ARCH")
    return ", ".join(map(backend.spell_target, targets))
