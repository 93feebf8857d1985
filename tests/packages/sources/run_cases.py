"""Runs some cases of a library, and prints the names of those that fail."""

import argparse
import ctypes
import shutil
import tempfile

parser = argparse.ArgumentParser()
parser.add_argument("library")
parser.add_argument("cases", nargs="+")
parser.add_argument("--hold-gil", action="store_true")
parser.add_argument("--copies", action="store_true", help="load a new copy for each case, with unused kernels")
options = parser.parse_args()
load = ctypes.PyDLL if options.hold_gil else ctypes.CDLL
with tempfile.TemporaryDirectory() as folder:
    for case in options.cases:
        path = shutil.copy(options.library, f"{folder}/{case}.so") if options.copies else options.library
        if load(path)[f"run_{case}"]():
            print(f"failed: {case}", flush=True)
