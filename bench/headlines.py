"""Draws docs/speed.png from the README's table of headline figures."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib.figure import Figure

REPOSITORY = Path(__file__).parents[1]
# The work, our figure, the ratio, and the peer.
ROW = re.compile(r"^\| (.+?) \| .+? \| ([\d.]+)x \| (.+?) \|$", re.MULTILINE)


def main() -> None:
    rows = ROW.findall((REPOSITORY / "README.md").read_text().replace("`", ""))
    ratios = [float(ratio) for _, ratio, _ in rows]
    figure = Figure(figsize=(9, 0.34 * len(rows) + 0.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [work for work, _, _ in rows],
        [ratio - 1 for ratio in ratios],
        left=1,
        color=["tab:green" if ratio >= 1 else "tab:red" for ratio in ratios],
    )
    for bar, (_, ratio, peer) in zip(bars, rows, strict=True):
        place = max(float(ratio), 1) * 1.04, bar.get_center()[1]
        axes.annotate(f"{ratio}x {peer}", place, va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.4, 5 * max(ratios)), xlabel="Speed beside the quickest peer")
    ticks = [0.5, 1, 2, 5, 10, 20]
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(REPOSITORY / "docs/speed.png", dpi=100)


if __name__ == "__main__":
    main()
