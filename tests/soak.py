"""`python -m tests.soak [ROUNDS]`: 16 processes build and call while they are killed and the cache is abused.

They work in threads and in forked children too, and a header that they all read is edited under their builds. A round
is one act of abuse, and lasts until the workers have finished at least two more calls. It fails on a wrong or stale
result, on any error, or if a worker makes no progress for two minutes.
"""

import collections
import contextlib
import faulthandler
import os
import random
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path

import kilnjit as kj
from kilnjit._system import settings

WORKERS, SOURCES, EDITED_SOURCES, STATES, PATIENCE = 16, 12, 4, 3, 120


def edition(project):
    """The number in the header that keeps being edited."""
    return int(Path(project, "edition.h").read_text().split()[-1])


def call_once(project, rng, loaded):
    """Each state of k.h has a folder of its own, so that the right answer is always known."""
    source, state = rng.randrange(SOURCES), rng.randrange(STATES)
    reads_edition = source < EDITED_SOURCES
    compiles, oldest = kj.stats().compiles, edition(project) * reads_edition
    function = kj.load(f"{project}/{source}.cpp", include_dirs=f"{project}/{state}").f
    result = function()
    built_from, rest = divmod(result, 10_000)
    right = rest == 100 * source + state and oldest <= built_from <= edition(project) * reads_edition
    loaded[:] = [*loaded[-20:], (function, result)]
    right &= all(earlier() == expected for earlier, expected in loaded[:])  # Old ones must survive the abuse too.
    os.write(1, b"wrong\n" if not right else b"built\n" if kj.stats().compiles > compiles else b"hit\n")


def reporting_errors(task):
    try:
        task()
    except BaseException:
        traceback.print_exc()
        os.write(1, b"error\n")


def work(project, seed):
    warnings.simplefilter("ignore")
    faulthandler.register(signal.SIGALRM, chain=True)
    rng, loaded = random.Random(seed), []

    def task():
        reporting_errors(lambda: call_once(project, random.Random(rng.random()), loaded))

    while True:
        way = rng.choice(["alone", "alone", "threads", "fork"])
        thread = threading.Thread(target=task if way != "alone" else None)
        thread.start()
        if way == "fork":
            time.sleep(rng.random() / 50)  # The fork comes at any point of the thread's work.
            if (child := os.fork()) == 0:
                signal.alarm(PATIENCE - 10)  # If it hangs, it says where, and ends.
                task()
                os._exit(0)
            os.write(1, b"fork\n" if os.waitpid(child, 0)[1] == 0 else b"error\n")
        else:
            task()
        thread.join()
        time.sleep(rng.random() / 5)


def abuse(rng, cache, workers, counts):
    from kilnjit._cache import inventory  # The workers must make their own first imports of it.

    (action,) = rng.choices(["kill", "prune", "clear", "damage", "edit"], [15, 5, 3, 67, 10])
    if action == "edit":
        draft = cache.parent / "draft.h"
        draft.write_text(f"#define EDITION {edition(cache.parent) + 1}")
        draft.replace(cache.parent / "edition.h")
    elif action == "kill":
        rng.choice(workers).kill()
    elif action == "damage":
        files = [Path(folder, name) for folder, _, names in os.walk(cache) for name in names]
        with contextlib.suppress(OSError, IndexError), (path := rng.choice(files)).open("r+b") as file:
            file.seek(rng.randrange(path.stat().st_size + 1))
            rng.choice([file.truncate, lambda: file.write(rng.randbytes(4)), path.unlink])()
    else:
        inventory.prune(settings.read(), *((rng.randrange(1 << 20), 10**6) if action == "prune" else (0, 0)))
    counts[action] += 1


def soak(rounds, folder):
    rng, cache = random.Random(0), folder / "cache"
    os.environ.update(KILNJIT_CACHE_DIR=str(cache), TMPDIR=str(folder))
    for source in range(SOURCES):
        head = '#include "edition.h"' if source < EDITED_SOURCES else "#define EDITION 0"
        text = f"{head}\n#include <k.h>\nlong f() {{ return 10000L * EDITION + {100 * source} + K; }}"
        (folder / f"{source}.cpp").write_text(text)
    (folder / "edition.h").write_text("#define EDITION 0")
    for state in range(STATES):
        (folder / str(state)).mkdir()
        (folder / f"{state}/k.h").write_text(f"#define K {state}")

    selector, heard, counts = selectors.DefaultSelector(), {}, collections.Counter()

    def start():
        command = [sys.executable, "-m", "tests.soak", "worker", folder, str(rng.random())]
        process = subprocess.Popen(command, stdout=subprocess.PIPE)
        selector.register(process.stdout, selectors.EVENT_READ, process)
        heard[process] = time.monotonic()

    def calls():
        return counts["built"] + counts["hit"]

    try:
        for _ in range(WORKERS):
            start()
        for _ in range(rounds):
            abuse(rng, cache, list(heard), counts)
            goal = calls() + 2
            while calls() < goal:
                for key, _ in selector.select(1):
                    said = os.read(key.fd, 4096).decode().split()
                    counts.update(said)
                    heard[key.data] = time.monotonic()
                    if not said:
                        if key.data.wait() != -signal.SIGKILL:
                            sys.exit(f"a worker ended with status {key.data.returncode}")
                        selector.unregister(key.fileobj).fileobj.close()
                        del heard[key.data]
                        start()
                if counts["wrong"] or counts["error"]:
                    sys.exit("a wrong result" if counts["wrong"] else "an error")
                if time.monotonic() - min(heard.values()) > PATIENCE:
                    stuck = min(heard, key=heard.get)
                    stuck.send_signal(signal.SIGALRM)
                    stuck.wait()
                    sys.exit("a worker hangs")
    finally:
        for process in heard:
            process.kill()
        for process in heard:
            process.communicate()  # This waits for its forked children too, which still need the folder.
    return counts


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        work(*sys.argv[2:])
    rounds, start = int((sys.argv[1:] or [1000])[0]), time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        counts = soak(rounds, Path(folder))
    summary = ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))
    print(f"{rounds} rounds in {time.monotonic() - start:.0f} s with no wrong result, error or hang: {summary}")
