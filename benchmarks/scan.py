"""How the scan of a source, and the making of its glue, grow with the source."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Callable

from benchmarks.harness import Report, interleaved
from kilnjit._cpp import glue, scan
from kilnjit._model.recipe import Source

SMALL = 500
PIECES: dict[str, Callable[[int], str]] = {
    "functions": lambda n: f"int f{n}(const float* x, int n) {{ return x[n] + {n}; }}\n",
    "methods": lambda n: f"int Solver::m{n}(int a) {{ return a * 3; }}\n",
    "`#ifndef` blocks": lambda n: f"#ifndef M{n}\n#define M{n}\nint f{n}() {{ return 0; }}\n#endif\n",
    "globals": lambda n: f"static const int g{n} = {n};\n",
    "comments that are never closed": lambda n: f"int f{n}(); /* {n}\n",
}


def _seconds(text: bytes) -> float:
    scan.outline.cache_clear()
    gc.collect()
    gc.freeze()  # The collector would otherwise walk all that the other suites have imported.
    source, start = Source("_kjtext/a.cpp", "c++", text), time.process_time()
    glue.bindings(source, glue.plain_requests(source, kernels=False))
    scan.has_state(text)
    return time.process_time() - start


def growth(report: Report) -> None:
    for name, piece in PIECES.items():
        texts = {count: "".join(map(piece, range(10_000, 10_000 + count))).encode() for count in (SMALL, 10 * SMALL)}
        times = interleaved({str(count): functools.partial(_seconds, text) for count, text in texts.items()}, 15)
        report.ratio(
            f"Scan of {10 * SMALL:,} {name}", times[str(10 * SMALL)], f"of {SMALL}", times[str(SMALL)], "ms", 12
        )
