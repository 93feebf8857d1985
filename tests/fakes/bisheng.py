"""A stand-in bisheng. It logs its command line, refuses an unexpected one, and builds for the CPU with g++.

A launch runs its kernel once, at once, with `stand_in_blocks` and `stand_in_stream` set. Its device pass only
preprocesses. Like a bisheng that has no dependency output for that pass, it writes no depfile.
"""

import json
import os
import re
import subprocess
import sys
import time

PRELUDE = """
#define __global__
#define __gm__
#define AICORE
static long stand_in_blocks;
static void* stand_in_stream;
"""
EXPECTED = r"-fPIC (-shared|-c) (-xcce|-x asc) --npu-arch=dav-\d{4} -O2 -std=c\+\+\d\d .*-MD -MF unit\.d unit\.(cpp|asc) .*-o \S+"


def main(words):
    if words == ["--version"]:
        return print("clang version 15.0.5 (stand-in)")
    with open(os.environ["STAND_IN_LOG"], "a") as log:
        print(json.dumps({"call": "bisheng", "words": words}), file=log)
    time.sleep(float(os.environ.get("STAND_IN_SECONDS", 0)))
    if "--cce-fatobj-link" in words:
        return subprocess.run(["g++", *(word for word in words if word != "--cce-fatobj-link")]).returncode
    if not re.fullmatch(EXPECTED, " ".join(words)):
        return f"bisheng: error: unexpected command line {words}"
    unit = next(word for word in words if re.fullmatch(r"unit\.(cpp|asc)", word))
    flags = [word for word in words if re.match(r"-[ID]|-std", word)]
    subprocess.run(["g++", *flags, "-D__CCE_AICORE__", "-E", "-x", "c++", unit], stdout=subprocess.DEVNULL)
    with open(unit) as file:
        done = subprocess.run(
            ["g++", *flags, "-E", "-x", "c++", "-"], input=PRELUDE + file.read(), text=True, stdout=-1
        )
    code = re.sub(r"(\w+)<<<(\w+), nullptr, (\w+)>>>", r"stand_in_blocks = \2, stand_in_stream = \3, \1", done.stdout)
    build = ["g++", *words[:2], *flags, "-x", "c++-cpp-output", "-", *words[-2:]]
    return done.returncode or subprocess.run(build, input=code, text=True).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
