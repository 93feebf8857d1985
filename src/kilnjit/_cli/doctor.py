"""`kilnjit doctor`."""

from __future__ import annotations

import sys
from dataclasses import asdict, dataclass

import typer

from kilnjit import _backends
from kilnjit._backends.doctor import Check
from kilnjit._build import bundle_reader
from kilnjit._cache.remote import Remote
from kilnjit._cache.store import Store
from kilnjit._cli.output import AsJson, print_json, print_table, size_text
from kilnjit._system import package, settings
from kilnjit._system.settings import Settings
from kilnjit.errors import Error, ToolchainError


@dataclass(frozen=True)
class Finding:
    name: str
    status: str  # "ok"; "missing", for what only some users need; or "error".
    detail: str


def doctor(as_json: AsJson = False) -> None:
    """Check the compilers, devices and settings. It says why each was chosen, and what to install."""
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

    def deployment() -> str:
        Remote(environment)  # It reads its variables, and asks the remote nothing.
        paths = [bundle.path for bundle in bundle_reader.open_all(environment.bundle_paths)]
        return f"{environment.compile_policy}; bundles: {', '.join(paths) or 'none'}"

    def target() -> str:
        named = environment.get("KILNJIT_ARCH")
        if named.lower() in ("", "native"):
            backend = next(backend for backend in _backends.every() if backend.has_targets)
            chosen = backend.choose_target("", environment, None)
        else:
            backend, chosen = _backends.parse_target(named, "KILNJIT_ARCH")
        return ", ".join(map(backend.spell_target, chosen))

    checks = [
        Check("kilnjit", lambda: f"{package.VERSION} on Python {sys.version.split()[0]}", True),
        Check("cache", cache, True),
        Check("compile", deployment, True),
    ]
    for backend in _backends.every():
        checks += backend.doctor_checks(environment, store.cached_probe)
    return [*map(_finding, [*checks, Check("target", target, bool(environment.get("KILNJIT_ARCH")))])]


def _finding(check: Check) -> Finding:
    try:
        return Finding(check.name, "ok", check.run())
    except Error as error:
        return Finding(check.name, "error" if check.required else "missing", str(error))
