"""`python judge.py FOLDER` builds, checks and times each .cpp and .cu file in a folder. Each binds a `forward`.

The folder's task.py defines `inputs(device)`, which returns the arguments, and `reference`, which gives the result.
"""

import functools
import runpy
import sys
from pathlib import Path

import kilnjit as kj
from kilnjit.torch import load

folder = Path(sys.argv[1])
task = runpy.run_path(str(folder / "task.py"))

for source in sorted([*folder.glob("*.cpp"), *folder.glob("*.cu")]):
    inputs = task["inputs"]("cuda" if source.suffix == ".cu" else "cpu")
    try:
        forward = load("entry", [source]).forward
        checked = kj.check(forward, *inputs, reference=task["reference"], timeout=5)
    except (kj.Error, AttributeError) as error:
        print(f"{source.name}: not judged: {str(error).splitlines()[0]}")
        continue
    if checked:  # Only a call that passed is safe to run in this process.
        seconds = kj.bench(functools.partial(forward, *inputs)).median
        print(f"{source.name}: passed, {seconds * 1e6:.1f} us", *checked.unchecked, sep="; not checked: ")
    else:
        print(f"{source.name}: {checked.findings[0]}")
