"""Installs kilnjit's import hook at startup, and then runs any other sitecustomize module that this file shadows.

A child process of any Python version may inherit this folder in PYTHONPATH, so use only syntax that all versions
accept.
"""

import os
import sys


def _patch(module):  # type: ignore[no-untyped-def]
    import importlib

    try:
        takeover = importlib.import_module("kilnjit.torch._takeover")
    except ImportError:
        return  # This Python does not have kilnjit, so leave torch's own build functions in place.
    takeover.patch(module)


if sys.version_info >= (3, 11):  # noqa: UP036
    import _kilnjit_import_hook  # type: ignore[import-not-found]

    _kilnjit_import_hook.install(_patch)
    if os.environ.get("KILNJIT_CHECK"):
        try:  # noqa: SIM105
            __import__("kilnjit")  # At exit, it says what was not checked, even if the program loads nothing.
        except ImportError:
            pass

_folder = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [path for path in sys.path if os.path.abspath(path) != _folder]

# If there is no other sitecustomize, this raises ImportError, which Python's `site` module silently ignores.
_this_module = sys.modules.pop("sitecustomize")
__import__("sitecustomize")
