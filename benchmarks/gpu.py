"""The time that each sync method adds to BERT-base's step on a GPU: `python benchmarks/gpu.py [local] [others]`.

Local sync runs over a link of 20 Mbit/s and 80 ms. The others run over loopback, so their figures hold no link.
"""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

WORKLOAD = Path(__file__).resolve().parent / "workloads" / "gpu_steps.py"
LAUNCH = [sys.executable, "-m", "potluck", "launch", "--virtual", "2", "--shares", "1,1"]
RUNS = {
    "local": ["--link", "20mbit,80ms", WORKLOAD, "300", "local:0", "local:1"],
    "others": [WORKLOAD, "10", "exact:0", "compressed:0"],
}

for name in sys.argv[1:] or RUNS:
    for line in subprocess.run(
        [*LAUNCH, *RUNS[name]], stdout=subprocess.PIPE, text=True, check=True
    ).stdout.splitlines():
        print(line, file=sys.stderr)
        result = json.loads(line)
        plain, step = 1000 * fmean(result["plain"]), 1000 * result["step"]
        who = "a member" if result["rank"] else "the host"
        print(
            f"{result['sync']}, on {who}: {step - plain:+.1f} ms on {plain:.1f} ({step / plain - 1:+.1%})", flush=True
        )
