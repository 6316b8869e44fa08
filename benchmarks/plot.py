"""Draws docs/pool-speed.svg from the table of speeds in docs/benchmarks.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROW = re.compile(r"^\| ([^|]+) \| [^|]*\((\d\.\d\d)\)[^|]* \| [^|]*\((\d\.\d\d)\)[^|]* \|$", re.MULTILINE)

rows = ROW.findall((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "potluck"})
figure, panels = pyplot.subplots(1, 2, figsize=(8, 2.2), sharex=True, sharey=True, layout="constrained")
for column, (panel, link) in enumerate(zip(panels, ("50 Mbit/s", "10 Mbit/s"), strict=True), start=1):
    names, ratios = [row[0].replace("`", "") for row in rows], [float(row[column]) for row in rows]
    panel.bar_label(panel.barh(names, ratios, color=["tab:blue", "silver", "silver"]), fmt="%.2f", padding=3)
    panel.axvline(1, color="black", linewidth=0.8, linestyle=":")
    panel.set(title=f"ALBERT, {link}, 80 ms", xlabel="times one home alone", xlim=(0, 2.2))
panels[0].invert_yaxis()
figure.savefig(DOCS / "pool-speed.svg", metadata={"Date": None, "Creator": None})
