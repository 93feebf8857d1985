"""Keeps the public names importable from the modules that defined them in earlier releases.

For example, `from kilnjit.library import load` still works, although there is no such file.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Each former module is listed with the module that its names come from now, and with those names.
MOVED: dict[str, tuple[str, tuple[str, ...]]] = {
    "kilnjit.batches": ("kilnjit", ("precompile",)),
    "kilnjit.callables": ("kilnjit", ("Function", "Kernel")),
    "kilnjit.captures": ("kilnjit", ()),
    "kilnjit.captures.replaying": ("kilnjit", ("Difference", "Replayed", "replay")),
    "kilnjit.captures.sessions": ("kilnjit", ("Captures", "capture")),
    "kilnjit.captures.tuning": ("kilnjit", ("Trial", "Tuned", "tune")),
    "kilnjit.cli": ("kilnjit._cli.main", ("main",)),
    "kilnjit.collecting": ("kilnjit", ("capture_sources",)),
    "kilnjit.deploy": ("kilnjit", ()),
    "kilnjit.deploy.bundles": ("kilnjit", ("add_bundle",)),
    "kilnjit.deploy.prebuilding": ("kilnjit", ("Prebuilt", "prebuild")),
    "kilnjit.library": ("kilnjit", ("Library", "inline", "load")),
    "kilnjit.outputs": ("kilnjit", ("Built", "build", "compile_command")),
    "kilnjit.results": ("kilnjit", ("Compiled", "Parameter", "Resources", "Signature")),
    "kilnjit.status": ("kilnjit", ("Availability", "Stats", "available", "stats")),
    "kilnjit.torch.extensions": ("kilnjit.torch", ("load", "load_inline")),
    "kilnjit.torch.inductor": ("kilnjit.torch", ("use_for_inductor",)),
    "kilnjit.torch.operators": ("kilnjit.torch", ("custom_op",)),
    "kilnjit.torch.stubs": ("kilnjit", ("cpp_jit",)),
    "kilnjit.variables": ("kilnjit", ("Symbol",)),
}


class _MovedModules:
    """An import finder and loader that makes up the modules in MOVED."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        from importlib.machinery import ModuleSpec

        is_package = any(other.startswith(f"{name}.") for other in MOVED)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Returning None asks Python for an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        source, names = MOVED[module.__name__]
        for name in names:
            setattr(module, name, getattr(importlib.import_module(source), name))


def keep_importable() -> None:
    # It goes first, because Python would take a folder that an upgrade has left with only `__pycache__` for a package.
    sys.meta_path.insert(0, _MovedModules())
