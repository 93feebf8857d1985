"""A new back end is one folder and one line."""

import sys

import numpy as np
import pytest

import kilnjit as kj
from kilnjit import _toolchains
from kilnjit._cli import doctor
from kilnjit._model import languages
from kilnjit._system import settings
from tests.helpers import write

BACKEND = """
from kilnjit._toolchains.doctor import Check
from kilnjit._toolchains.host.backend import HostBackend
from kilnjit.errors import ToolchainError

class ToyBackend(HostBackend):
    name = "toy"
    dtype_names = {"float16": "short"}
    has_targets = True

    def choose_target(self, arch, settings, device):
        return self.parse_target(arch, "arch=")

    def parse_target(self, text, origin):
        if not text.startswith("toy"):
            raise ToolchainError(f"{origin} has no toy target.")
        return (text,)

    def compile(self, recipe, *rest):
        sources = tuple(source._replace(lang="c++") for source in recipe.sources)
        return super().compile(recipe._replace(sources=sources, flags=(f"-DLANES={recipe.target[0][3:]}",)), *rest)

    def doctor_checks(self, settings, cached_probe):
        return [Check("toy", lambda: "wound up", False)]

BACKEND = ToyBackend()
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    write(tmp_path / "backends/toy", {"__init__.py": "", "backend.py": BACKEND})
    monkeypatch.setattr(_toolchains, "__path__", [*_toolchains.__path__, str(tmp_path / "backends")])
    monkeypatch.setitem(languages.LANGUAGES, "toy", languages.Language("toy", (".toy",), ".toy"))
    yield
    for name in [name for name in sys.modules if name.startswith("kilnjit._toolchains.toy")]:
        del sys.modules[name]


def test_it_is_called_cached_examined_recorded_and_bundled(toy, project, cache, monkeypatch):
    path = write(project, {"k.toy": "template <class T> int bytes(int n) { return n * LANES * sizeof(T); }"})

    def variant(arch):
        return kj.load(path, arch=arch).bytes[np.float16]

    monkeypatch.setenv("KILNJIT_RECORD", str(project / "run.jsonl"))
    assert variant("toy4")(3) == 24 and variant("toy4").compile().cached
    assert kj.available("toy", arch="toy4") and not kj.available("toy", arch="90")
    assert doctor.Diagnosis("toy", "ok", "wound up") in doctor.examine(settings.read())

    assert kj.prebuild(project / "run.jsonl", arch="toy8", bundle=project / "k.kjb").built == 1
    for name, value in {"BUNDLE": project / "k.kjb", "CACHE_DIR": project / "empty", "COMPILE": "forbid"}.items():
        monkeypatch.setenv(f"KILNJIT_{name}", str(value))
    assert variant("toy8")(3) == 48
    with pytest.raises(kj.NotPrebuiltError, match="only for toy8"):
        variant("toy4")(3)
