"""Runs the manual's code. A page's blocks run in order, in a folder that has `examples`.

Blocks marked `python` and `bash` are run, and a `cpp` block is written to the file that its first line names. Those
marked `sh` set a machine up, and are not run.
"""

import re
import sys
from pathlib import Path

from tests.helpers import ROOT, run

PAGES = {"readme": ROOT / "README.md", **{path.stem: path for path in sorted(ROOT.glob("docs/*.md"))}}


def blocks(page, kinds="python"):
    return re.findall(rf"^```({kinds})\n(.*?)^```", PAGES[page].read_text(), re.S | re.M)


def python(page):
    return [text for _, text in blocks(page)]


def run_page(page, folder):
    (folder / "examples").symlink_to(ROOT / "examples")
    steps = [
        "import os, subprocess",
        f"os.environ['PATH'] = {str(Path(sys.executable).parent)!r} + ':' + os.environ['PATH']",
    ]
    for kind, text in blocks(page, "python|bash|cpp"):
        if kind == "cpp":
            (folder / text.split()[1]).write_text(text)
        else:
            steps.append(text if kind == "python" else f"subprocess.run(['bash', '-ec', {text!r}], check=True)")
    (folder / "page.py").write_text("\n".join([*steps, "print('done')"]))
    said = run("import runpy; runpy.run_path('page.py')", cwd=folder)
    assert said.endswith("done")
    return said
