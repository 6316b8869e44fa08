"""Draws docs/accuracy-over-time.svg from the tables of accuracies in docs/benchmarks.md. It needs matplotlib."""

import re
from collections import defaultdict
from pathlib import Path

from accuracy import GPU_PACE
from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
#: The model and its steps; exact sync's accuracy; the pool's, and its seconds; and one machine's in that time.
ROW = re.compile(r"^\| ([\w-]+)[^|]* \| (\d+) \| ([\d.]+)% \| ([\d.]+)% \| ([\d.]+) s \| ([\d.]+)% \|", re.MULTILINE)

pool, alone = defaultdict(list), defaultdict(list)
for model, *figures in ROW.findall((DOCS / "benchmarks.md").read_text(encoding="utf-8")):
    steps, exact, pooled, seconds, in_that_time = map(float, figures)
    pool[model].append((seconds, pooled))
    alone[model] += [(seconds, in_that_time), (GPU_PACE * steps, exact)]

pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "potluck"})
figure, panels = pyplot.subplots(1, len(pool), figsize=(9, 3), sharey=True, squeeze=False, layout="constrained")
for panel, model in zip(panels[0], pool, strict=True):
    panel.plot(*zip(*sorted(pool[model]), strict=True), "o-", color="tab:blue", label="Two machines")
    panel.plot(*zip(*sorted(alone[model]), strict=True), "s--", color="gray", label="One machine")
    panel.set(title=model, xlim=(0, None))
    panel.grid(alpha=0.3)
figure.supxlabel("seconds at a simulated 100 ms a batch", fontsize="medium")
panels[0, 0].set(ylabel="final accuracy on BANKING77, %")
panels[0, 0].legend(loc="lower right")
figure.savefig(DOCS / "accuracy-over-time.svg", metadata={"Date": None, "Creator": None})
