"""Draws one case of a comparison: python -m benchmarks.chart results.json chart.svg"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.systems import SYSTEMS

COLOURS = {
    "floor": "#b0b0b0",
    "ours": "#1f77b4",
    "offloading peer": "#d9822b",
    "sharding peer": "#e8c39e",
    "peer": "#e8c39e",
}


def draw(rows: list[dict]) -> Figure:
    rows = sorted(rows, key=lambda row: row["seconds"], reverse=True)
    names = [row["system"] for row in rows]
    panels = {
        "Seconds per step": [row["seconds"] for row in rows],
        "Peak memory of all ranks, GB": [row["peak_pss"] / 1e9 for row in rows],
    }
    figure = Figure(figsize=(9, 0.33 * len(rows) + 0.6), layout="constrained")
    for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        bars = axes.barh(names, values, color=[COLOURS[SYSTEMS[name].role] for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.15 * max(values)))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="written by benchmarks.compare --json")
    parser.add_argument("chart", type=Path)
    parser.add_argument("--case", default="headline")
    arguments = parser.parse_args()
    rows = json.loads(arguments.results.read_text())["cases"][arguments.case]["rows"]
    draw(list(rows.values())).savefig(arguments.chart)
