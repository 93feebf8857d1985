"""`python -m benchmarks.chart` draws the headline rows of docs/performance.md."""

from __future__ import annotations

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import ROOT

PAGE = ROOT / "docs/performance.md"
CHART = ROOT / "docs/headlines.svg"
# Each panel has a title, and the first cell of its rows on the page.
PANELS = {
    "Building a torch CUDA extension on an empty cache": "A typical source, on an empty cache",
    "Calling an add as an operator": "A kernel as an op",
    "Tuning 12 candidates, from source to the first result": "Tuning 12 candidates, cold, to the first result",
    "Launching a plain kernel": "Launch with torch tensors",
}
SECONDS = {"s": 1, "ms": 1e-3, "us": 1e-6}


def times_of(measure: str) -> dict[str, str]:
    """Return the time of kilnjit and of each peer, as the page writes them."""
    times = {}
    for line in PAGE.read_text().splitlines():
        if line.startswith(f"| {measure} |"):
            _, _, ours, peer, *_ = (cell.strip() for cell in line.split("|"))
            name, _, theirs = peer.replace("`", "").rpartition(": ")
            times["kilnjit"] = ours
            times[name or "torch"] = theirs  # The tables of builds name torch in their heading.
    if not times:
        raise ValueError(f"{PAGE} has no row for {measure!r}")
    return times


def in_seconds(time: str) -> float:
    number, unit = time.split()
    return float(number) * SECONDS[unit]


def main() -> None:
    panels = {title: times_of(measure) for title, measure in PANELS.items()}
    heights = [len(times) for times in panels.values()]
    figure = Figure((7.5, 0.24 * sum(heights) + 0.4 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), height_ratios=heights)
    for axes, (title, times) in zip(grid, panels.items(), strict=True):
        seconds = {name: in_seconds(time) for name, time in times.items()}
        names = sorted(seconds, key=seconds.__getitem__, reverse=True)
        colours = ["#d9480f" if name == "kilnjit" else "#adb5bd" for name in names]
        bars = axes.barh(names, [seconds[name] for name in names], color=colours)
        axes.bar_label(bars, [times[name] for name in names], padding=4)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.12)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kilnjit"}):
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
