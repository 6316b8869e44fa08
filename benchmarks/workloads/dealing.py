"""The time and rank 0's added peak memory for one shuffled epoch whose samples cost nothing to load."""

import json
import resource
import sys
import time

from torch.utils.data import DataLoader

import potluck


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


run, size = potluck.Run(), int(sys.argv[2])
loader = DataLoader(range(size), batch_size=256, shuffle=True, collate_fn=len)
before, start = peak_mebibytes(), time.perf_counter()
seen = sum(run.prepare(loader) if sys.argv[1] == "potluck" else loader)
seconds = time.perf_counter() - start
assert seen * run.world_size == size
run.print(json.dumps({"seconds": seconds, "MiB": peak_mebibytes() - before}))
