"""kilnjit's own version and folders."""

import os

from kilnjit import _core

VERSION = "0.1.0"
# The folder of the Python files and the headers.
FOLDER = os.path.dirname(os.path.dirname(__file__))
# The programs built from native/tools are installed beside the `_core` extension module. In an editable install, that
# folder differs from FOLDER.
TOOLS_FOLDER = os.path.dirname(_core.__file__)
