"""An import hook that calls `patch(module)` as soon as torch.utils.cpp_extension has been imported.

After a program calls `use_for_cpp_extension`, every Python process that it starts runs this file at startup. That
Python may lack kilnjit, so this file imports only `sys`.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

MODULE = "torch.utils.cpp_extension"


def install(patch: "Callable[[ModuleType], None]") -> None:
    uninstall()
    sys.meta_path.insert(0, KilnjitFinder(MODULE, patch))


def uninstall() -> None:
    # Not isinstance: a child process imports this file under two names, and so has two KilnjitFinder classes.
    sys.meta_path[:] = [finder for finder in sys.meta_path if getattr(finder, "kilnjit_patches", None) != MODULE]


class KilnjitFinder:
    def __init__(self, module_name: str, patch: "Callable[[ModuleType], None]") -> None:
        self.kilnjit_patches = module_name
        self._patch = patch

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != self.kilnjit_patches:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec and spec.loader:
                spec.loader = _PatchingLoader(spec.loader, self._patch)  # type: ignore[assignment]
                return spec
        return None


class _PatchingLoader:
    def __init__(self, loader: "Loader", patch: "Callable[[ModuleType], None]") -> None:
        self._loader = loader
        self._patch = patch

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        self._loader.exec_module(module)
        self._patch(module)
