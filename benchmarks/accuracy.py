"""Real fine-tunes on two devices, whose link carries 0.01 bit a step for each weight that changes.

That is what 20 Mbit/s gives BERT-base at a GPU's pace. Each is compared with exact sync, whose result is that of one
process, and with what one device reaches in the pool's time. On a CPU, give a --pace that it can keep.
"""

import argparse
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

WORKLOAD = Path(__file__).resolve().parent / "workloads" / "fine_tune.py"
BITS, ROUND_TRIP = 0.01, "80ms"
#: Half of the batch takes this part of the pace.
HALF = 0.55
GPU_PACE = 0.1


def mean_of_seeds(args: argparse.Namespace, options: list[str], steps: int, pace: float) -> dict[str, float]:
    def figures_for(seed: int) -> dict[str, float]:
        script = WORKLOAD, args.model, args.train, args.test, args.lr, steps, seed, pace, *args.slow_encoding
        command = [sys.executable, "-m", "potluck", "launch", "--precision", "auto", *options, *map(str, script)]
        line = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()[-1]
        print(*options, f"{steps} steps, seed {seed}: {line}", file=sys.stderr, flush=True)
        return json.loads(line)

    with ThreadPoolExecutor(args.at_once) as threads:
        runs = list(threads.map(figures_for, range(args.seeds)))
    return {key: fmean(run[key] for run in runs) for key in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "train", "test", "lr"):
        parser.add_argument(name)
    parser.add_argument("--steps", type=int, default=626)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--at-once", type=int, default=1, help="seeds to run at the same time")
    parser.add_argument("--pace", type=float, default=GPU_PACE, help="seconds for a whole batch on one device")
    parser.add_argument(
        "--slow-encoding", nargs=1, type=int, default=[], metavar="RANK", help="rounds of 64 steps, at most that rank"
    )
    args = parser.parse_args()
    exact = mean_of_seeds(args, [], args.steps, 0)
    link = f"{BITS * exact['changing'] / (HALF * args.pace) / 1000:.0f}kbit,{ROUND_TRIP}"
    pool = mean_of_seeds(args, ["--virtual", "2", "--link", link], args.steps, args.pace)
    alone = mean_of_seeds(args, [], round(pool["seconds"] / args.pace), 0)
    print(
        f"{args.model}, {args.steps} steps, {link}: exact {exact['score']:.4f}; pool {pool['score']:.4f} in "
        f"{pool['seconds'] * GPU_PACE / args.pace:.1f} s at a GPU's pace, waiting {pool['waiting']:.1%}, "
        f"{pool['bits'] / exact['changing']:.4f} bit a weight and step; one device in that time {alone['score']:.4f}"
    )


if __name__ == "__main__":
    main()
