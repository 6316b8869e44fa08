"""Pools at a GPU's pace, against one machine: `python benchmarks/paced.py [CASE ...]`, on an idle machine.

The machines are real hosts and joiners with default settings, on a link of 20 Mbit/s and 80 ms. The pace is simulated:
see workloads/paced.py.
"""

import contextlib
import functools
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from homes import last_line, started
from slow_line import SlowLine

from potluck.distributed.pool.invite import Invite

WORKLOAD = Path(__file__).resolve().parent / "workloads" / "paced.py"
STEPS, RATE, ROUND_TRIP = 939, 20e6 / 8, 0.08
#: The model, the machines, the logging, and the target.
CASES = {
    "bert": ("bert", 2, "log:25", 1.6),
    "albert": ("albert", 2, "log:25", 1.7),
    "every-step": ("albert", 2, "log:1", 1.65),
    "four": ("albert", 4, "log:25", 2.5),
}


@functools.cache
def seconds_alone(model: str) -> float:
    with started("", WORKLOAD, model, STEPS, "log:25") as process:
        return json.loads(last_line(process))["seconds"]


def pooled(model: str, machines: int, logging: str) -> tuple[list[dict[str, float]], float]:
    """Each machine's figures, and `auto`'s forecast."""
    script, options = (WORKLOAD, model, STEPS, logging), ("--listen", "127.0.0.1:0", "--machines", machines)
    with contextlib.ExitStack() as stack, open("notes.txt", "w+", encoding="utf-8") as notes:
        command = "-m", "potluck", "host", "--no-share-files", *options, *script
        host = stack.enter_context(started("", *command, stderr=notes))
        invite = Invite.decode(host.stdout.readline().split()[2])
        line = SlowLine(int(invite.url.rpartition(":")[2]), RATE, ROUND_TRIP)
        join = "-m", "potluck", "join", replace(invite, url=f"ws://127.0.0.1:{line.port}").encode(), *script
        joiners = [stack.enter_context(started("", *join, stderr=subprocess.DEVNULL)) for _ in range(machines - 1)]
        try:
            figures = [json.loads(last_line(machine)) for machine in (host, *joiners)]
        finally:
            print(said := Path(notes.name).read_text(encoding="utf-8"), file=sys.stderr)
    return figures, float(re.search(r"Expect (\S+) times", said)[1])


if __name__ == "__main__":
    if set(sys.argv[1:]) - set(CASES):
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in sys.argv[1:] or CASES:
            model, machines, logging, target = CASES[name]
            figures, expected = pooled(model, machines, logging)
            seconds = max(machine["seconds"] for machine in figures)
            alone = seconds_alone(model)
            gain = alone / seconds
            print(
                f"{name}: {seconds:.1f} s against {alone:.1f} alone, {gain:.2f} times (target {target}). "
                f"auto expected {expected} ({expected / gain - 1:+.0%}). "
                f"The host sent {8e-6 * figures[0]['sent'] / seconds:.1f} Mbit/s.",
                flush=True,
            )
