"""A training script for tests that stop, kill and restart real processes. Its options come from a file, `orders.json`.

Rank 0 prints each step's samples, and at the end saves the weights as weights.pt.
It keeps the number of ranks in the file `size`.
"""

import json
import math
import os
import time
from pathlib import Path

import torch
from fork_client import kill_this_machine
from scenarios.parts import mlp, samples, sgd, squared_error
from torch.utils.data import DataLoader

EPOCHS, SAMPLES = 3, 29


def train(run, after_step=lambda numbers: None, epochs=EPOCHS, after_backward=lambda: None, **loading):
    torch.manual_seed(0)
    data = [(x.double(), y.double(), number) for number, (x, y) in enumerate(samples(SAMPLES))]
    model = mlp().double()
    model, optimizer, loader = run.prepare(model, sgd(model), DataLoader(data, 6, shuffle=True, **loading))
    for _ in run.epochs(epochs):
        for batch in loader:
            numbers = run.gather(batch[2]).tolist()
            run.backward(squared_error(model, batch))
            after_backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.stepped or run.accumulate > 1:
                after_step(numbers)
    return run.state_dict(model)


def main():
    import potluck
    from support.churn import is_a_joiner_coming

    run = potluck.Run()
    orders = json.loads(Path("orders.json").read_text()) if os.path.exists("orders.json") else {}

    def after_backward():
        if run.step == orders.get("die_at") and run.rank == 1 and not os.path.exists("crashed"):
            Path("crashed").touch()
            # Its gradient has been sent, and needs a moment to leave the launcher.
            time.sleep(0.3)
            kill_this_machine()

    def after_step(numbers):
        if run.is_main:
            Path("size").write_text(str(run.world_size))
        run.print("step", run.step, *numbers)
        if run.step == orders.get("crash_at") and run.rank == run.world_size - 1 and not os.path.exists("crashed"):
            Path("crashed").touch()
            raise RuntimeError("a planted fault")
        while run.step == orders.get("pause_at") and not os.path.exists("go"):
            time.sleep(0.05)
        if not os.path.exists("go"):
            time.sleep(orders.get("crawl", 0))
        while run.step >= orders.get("await_joiner_at", math.inf) and run.world_size == 1 and not is_a_joiner_coming():
            time.sleep(0.05)

    weights = train(run, after_step, orders.get("epochs", EPOCHS), after_backward, **orders.get("loading", {}))
    if run.is_main:
        torch.save(weights, "weights.pt")


if __name__ == "__main__":
    main()
