"""Does what placing this folder in kilnjit, and adding its two lines there, would do."""

import os

from kilnjit import _devices, _toolchains
from kilnjit._model import languages

for package in (_devices, _toolchains):
    package.__path__.append(os.path.dirname(os.path.dirname(__file__)))
languages.LANGUAGES["toy"] = languages.Language("toy", (".toy",), ".toy", has_kernels=True)
_devices.NAMES.append("toy")
