"""Draws a report: one panel of bars for each measure that has several peers."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness import Report, Row, show


def draw(report: Report, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    measures: dict[str, list[Row]] = {}
    for row in (row for row in report.rows if row.peer):
        measures.setdefault(row.measure, []).append(row)
    panels = {measure: rows for measure, rows in measures.items() if len(rows) > 1} or measures
    heights = [len(rows) + 1 for rows in panels.values()]
    figure = Figure((7.5, 0.26 * sum(heights) + 0.45 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), height_ratios=heights, squeeze=False)
    for axes, (measure, rows) in zip(grid[:, 0], panels.items(), strict=True):
        times = {"kilnjit": rows[0].ours, **{row.peer.replace("`", ""): row.theirs for row in rows}}
        names = sorted(times, key=times.__getitem__, reverse=True)
        colours = ["#d9480f" if name == "kilnjit" else "#adb5bd" for name in names]
        bars = axes.barh(names, [times[name] for name in names], color=colours)
        axes.bar_label(bars, [show(times[name], rows[0].unit) for name in names], padding=4)
        axes.set_title(measure.replace("`", ""), loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xmargin=0.12)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kilnjit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
