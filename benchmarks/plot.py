"""Draws the measurements of speed.py: python benchmarks/plot.py MEASUREMENTS.json PICTURE.png"""

import json
import statistics
import sys
from pathlib import Path

import matplotlib.pyplot as plt


def ratios(measurements):
    """By work and peer. The masking grid counts as one work for each kind of logits."""
    found = {}
    for one in measurements:
        for peer, time in one["peers"].items():
            if not peer.startswith("ours"):
                label = f"{one['work'].partition(':')[0]} / {peer}"
                found.setdefault(label, []).append(time / one["ours"])
    return found


def main(source, picture):
    run = json.loads(Path(source).read_text())
    cells = ratios(run["measurements"])
    figure, axes = plt.subplots(figsize=(9, 1 + 0.3 * len(cells)), layout="constrained")
    for place, values in enumerate(cells.values()):
        axes.plot(values, [place] * len(values), "o", color="tab:blue", alpha=0.3, markersize=4)
        axes.plot(statistics.geometric_mean(values), place, "|", color="black", markersize=14)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(cells)), list(cells))
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time over ours: each cell, and their geometric mean")
    axes.set_title(run["environment"]["device"])
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
