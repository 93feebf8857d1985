"""The toy language is C++ in which a `__global__` function runs once for each `toy_thread`."""

from pathlib import Path

from kilnjit import _toolchains
from kilnjit._toolchains.protocol import Backend
from kilnjit.errors import ToolchainError

HOST = _toolchains.get("host")
PRELUDE = Path(__file__).resolve().with_name("prelude.h")


def as_host_code(recipe):
    sources = tuple(source._replace(lang="c++") for source in recipe.sources)
    flags = (f"-DLANES={recipe.target[0].removeprefix('toy')}", "-include", str(PRELUDE))
    return recipe._replace(kind="shared", sources=sources, flags=flags)


class ToyBackend(Backend):
    name = "toy"
    dtype_names = {"float16": "short"}
    has_targets = True
    has_kernels = True

    def parse_target(self, text, origin):
        if not text.startswith("toy"):
            raise ToolchainError(f"{origin} has no toy target.")
        return (text,)

    def find_toolchain(self, recipe, settings, cached_probe):
        return HOST.find_toolchain(as_host_code(recipe), settings, cached_probe)

    def compile(self, recipe, toolchain, workspace, objects):
        output = HOST.compile(as_host_code(recipe), toolchain, workspace, objects)
        return output._replace(report=output.report._replace(variables=()))

    def doctor_checks(self, settings, cached_probe):
        return []


BACKEND = ToyBackend()
