"""How a hit scales with the number of headers, and with the size of the cache; and what a remote miss costs."""

from __future__ import annotations

import functools
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kilnjit as kj
from benchmarks.harness import Report, in_new_process, interleaved, timed

HEADERS = 1200


def many_headers(report: Report) -> None:
    with tempfile.TemporaryDirectory() as folder:
        headers = [Path(folder, f"lib/part{index % 30}/header{index}.h") for index in range(HEADERS)]
        for index, path in enumerate(headers):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"#pragma once\nconstexpr int value{index} = {index};\n" + "// filler\n" * 500)
        includes = "".join(f'#include "{path.relative_to(folder)}"\n' for path in headers)
        for name, head in (("many", includes), ("plain", "")):
            Path(folder, f"{name}.cu").write_text(head + "__global__ void k() {}")
        runs = {
            name: functools.partial(in_new_process, "warm_file", f"{folder}/{name}.cu", cache=folder)
            for name in ("many", "plain")
        }
        time.sleep(2)  # A file that has only just been written is read again, not trusted by its stamp.
        for run in runs.values():
            run()
        names = [str(path) for path in headers]
        times = interleaved({**runs, "stat": lambda: timed(lambda: [os.stat(name) for name in names])}, 31)
    extra = times["many"] - times["plain"]
    report.ratio(
        f"Warm start with {HEADERS:,} headers, above a plain one", extra, "`os.stat` of each", times["stat"], "ms", 3
    )


def many_entries(report: Report) -> None:
    """The other entries are copies of the real one under other keys, and beside it: the worst case."""

    def hit(root: str) -> float:
        os.environ["KILNJIT_CACHE_DIR"] = root
        start = time.perf_counter()
        cached = kj.inline("int f() { return 1; }").f.compile().cached
        return time.perf_counter() - start if cached else float("inf")

    before = os.environ["KILNJIT_CACHE_DIR"]
    with tempfile.TemporaryDirectory() as folder:
        for count in (20, 20_000):
            hit(root := f"{folder}/{count}")
            (entry,), (note,) = Path(root).glob("entries/*/*/*"), Path(root).glob("notes/stamps-*")
            for index in range(count - 1):
                shutil.copytree(
                    entry,
                    entry.parent.with_name(f"{entry.parent.name[:9]}{index:032x}") / entry.name,
                    copy_function=os.link,
                )
                os.link(note, note.with_name(f"stamps-{index:032x}-{0:032x}"))
        times = interleaved({name: functools.partial(hit, f"{folder}/{name}") for name in ("20", "20000")}, 501)
    os.environ["KILNJIT_CACHE_DIR"] = before
    report.ratio("A hit among 20,000 entries", times["20000"], "among 20", times["20"], "ms", 1.2)


def remote_miss(report: Report) -> None:
    """Counts the requests that an S3 server on loopback gets while a build misses in a bucket of 3,000 entries."""
    if not report.has("moto", "s3fs"):
        return
    from moto.s3.models import s3_backends
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    bucket = s3_backends["123456789012"]["aws"]
    bucket.create_bucket("kernels", "us-east-1")
    for index in range(3000):  # A listing gives 1,000 at a time.
        bucket.put_object("kernels", f"team/{index:08x}-{index:032x}/entry.kj2", b"")
    requests: list[object] = []
    logging.getLogger("werkzeug").setLevel("INFO")
    logging.getLogger("werkzeug").addFilter(requests.append)  # It answers None, so nothing is printed.
    env = {
        "KILNJIT_REMOTE": "s3://kernels/team",
        "KILNJIT_REMOTE_READONLY": "1",
        "FSSPEC_S3_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }
    builds = {
        "a function": "kj.inline('void f() {}').f",
        "a kernel": "kj.inline('__global__ void k() {}', 'cuda', arch=90).kernel()",
    }
    for name, entry in builds.items():
        requests.clear()
        command = [sys.executable, "-W", "error:kilnjit", "-c", f"import kilnjit as kj; {entry}.compile()"]
        subprocess.run(command, env=os.environ | env, check=True)
        report.amount(f"A remote miss for {name}, among 3,000 entries", len(requests), "requests", 4)
    server.stop()
