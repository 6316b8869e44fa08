"""Draws docs/accuracy.svg from the table of accuracy against time in docs/benchmarks.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
ROW = re.compile(r"^\| (One machine|Two machines) \| \d+ \| ([\d.]+) s \| ([\d.]+)% \|", re.MULTILINE)

rows = ROW.findall((DOCS / "benchmarks.md").read_text(encoding="utf-8"))
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "potluck"})
figure, panel = pyplot.subplots(figsize=(6, 3), layout="constrained")
for name, colour in {"Two machines": "tab:blue", "One machine": "grey"}.items():
    points = sorted((float(seconds), float(accuracy)) for who, seconds, accuracy in rows if who == name)
    panel.plot(*zip(*points, strict=True), "o-", color=colour, label=name)
panel.set(title="MiniLM on BANKING77", xlabel="seconds, at a simulated 100 ms a batch", ylabel="test accuracy, %")
panel.legend(loc="lower right")
figure.savefig(DOCS / "accuracy.svg", metadata={"Date": None, "Creator": None})
