"""Potluck against its peers on this machine: `python benchmarks/run.py [NAME...]`.

The names are overhead, guards, scaling, start, dealing, big and loss.

The peers take turns within one run, and each figure is a median. Run it on an otherwise idle machine.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
LAUNCH = [sys.executable, "-m", "potluck", "launch", "--cpu", "--virtual", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1"]


def measure(*command: object) -> dict[str, float]:
    """The JSON that a workload prints last."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "-1", "STARTED": str(time.time())}
    done = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
    # Stock DDP now and then aborts as it exits, when the figure has been printed.
    if done.returncode and not (done.stdout.strip() and "torch.distributed.run" in command):
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def in_turns(rounds: int, commands: dict[str, list[object]]) -> dict[str, dict[str, float]]:
    results: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for number in range(rounds):
        for name in list(commands)[:: -1 if number % 2 else 1]:
            results[name].append(measure(*commands[name]))
    return {name: {key: median(run[key] for run in runs) for key in runs[0]} for name, runs in results.items()}


def overhead() -> None:
    for loader in ("without", "with"):
        times = measure(sys.executable, HERE / "workloads" / "tiny_step.py", loader)
        added = ", ".join(f"{name} {times[name]:+.1f}" for name in times if name != "plain")
        print(f"A {times['plain']:.0f} us step, {loader} a loader: {added} us.", end=" ")
        print(f"Potluck adds {times['potluck'] / times['fabric']:.2f} of Fabric's (target: 0.5 at most).")


def guards() -> None:
    mine = measure(*LAUNCH, HERE / "workloads" / "guards.py")
    print(f"In {mine['steps']} steps of MiniLM on 2 CPU ranks, the guards take {mine['part']:.2%} (target: under 1%).")
    print(f"They read from the device only at the steps {mine['reads']}.")


def scaling() -> None:
    script = HERE / "workloads" / "two_ranks.py"
    peers = {name: [*TORCHRUN, script, name] for name in ("ddp", "fabric", "accelerate")}
    results = in_turns(5, {name: [*LAUNCH, script, name] for name in ("potluck", "potluck.accelerate")} | peers)
    print("MiniLM on 2 CPU ranks (targets: 0.97 of DDP's speed at least, 1.05 of its memory at most):")
    for name, mine in results.items():
        speed, memory = (mine[key] / results["ddp"][key] for key in ("samples", "memory"))
        print(f"  {name:18} {mine['samples']:6.1f} samples/s ({speed:.2f}), {mine['memory']:.0f} MiB ({memory:.2f})")


def start() -> None:
    script = HERE / "workloads" / "first_step.py"
    results = in_turns(5, {"potluck": [*LAUNCH, script, "potluck"], "torchrun": [*TORCHRUN, script, "ddp"]})
    mine, theirs = (results[name]["seconds"] for name in ("potluck", "torchrun"))
    print(f"To the first step on 2 ranks: potluck launch {mine:.2f} s, torchrun {theirs:.2f} s.", end=" ")
    print(f"Ratio {mine / theirs:.2f} (target: 1 at most).")


def dealing() -> None:
    script, sizes = HERE / "workloads" / "dealing.py", (1_000_000, 10_000_000)
    starts = {"potluck": LAUNCH, "plain": [sys.executable]}
    results = in_turns(3, {f"{name} {n}": [*how, script, name, n] for name, how in starts.items() for n in sizes})
    print("One shuffled epoch of 1 and 10 million samples (target: growth of 10 at most):")
    for name in starts:
        small, large = (results[f"{name} {size}"] for size in sizes)
        parts = [f"{small[k]:.1f} and {large[k]:.1f} {k} (x{large[k] / small[k]:.1f})" for k in ("seconds", "MiB")]
        print(f"  {name:8} {', '.join(parts)}")


def big() -> None:
    script = HERE / "workloads" / "big_model.py"
    capped = {"one": [*LAUNCH[:-1], 1, "--memory", "1TiB"]}
    capped |= {name: [*LAUNCH, "--memory", "1600MiB", "--strategy", name] for name in ("shard", "split")}
    peaks = {name: measure(*launch, script, "potluck", 3)["peak"] / 2**20 for name, launch in capped.items()}
    print("SmolLM2-135M's peak of live tensors a device (target: 0.65 of one device's at most):")
    for name, peak in peaks.items():
        print(f"  {name:6} {peak:.0f} MiB ({peak / peaks['one']:.2f})")
    commands = {name: [*LAUNCH, "--strategy", name, script, "potluck", 6] for name in ("shard", "split")}
    results = in_turns(3, {**commands, "fsdp2": [*TORCHRUN, script, "fsdp2", 6]})
    print("Its speed on 2 CPU ranks (target: shard at 0.95 of FSDP2's at least):")
    for name, mine in results.items():
        print(f"  {name:6} {mine['seconds']:.2f} s a step ({results['fsdp2']['seconds'] / mine['seconds']:.2f})")


def loss() -> None:
    script = HERE / "workloads" / "fused_loss.py"
    results = in_turns(1, {name: [sys.executable, script, name] for name in ("plain", "fused", "recomputing")})
    print("Cross-entropy of 4,096 tokens over 49,152 words (target: 0.25 of the plain peak at most):")
    for name, mine in results.items():
        peak, errors = mine["peak"], [abs(mine[key] / results["plain"][key] - 1) for key in ("loss", "gradients")]
        print(
            f"  {name:12} {peak / 2**20:.0f} MiB ({peak / results['plain']['peak']:.2f}), {mine['seconds']:.1f} s,",
            end=" ",
        )
        print(f"loss and gradients off by {errors[0]:.0e} and {errors[1]:.0e}")


BENCHMARKS: dict[str, Callable[[], None]] = {
    f.__name__: f for f in (overhead, guards, scaling, start, dealing, big, loss)
}

if __name__ == "__main__":
    if set(sys.argv[1:]) - set(BENCHMARKS):
        sys.exit(__doc__)
    for chosen in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[chosen]()
        sys.stdout.flush()
