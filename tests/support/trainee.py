"""A training script for tests that stop, kill and restart real processes. Its options come from a file, `orders.json`.

Rank 0 prints each step's samples, and at the end saves the weights as weights.pt.
"""

import json
import os
import time
from pathlib import Path

import torch
from scenarios.parts import mlp, samples, sgd, squared_error
from torch.utils.data import DataLoader

EPOCHS, SAMPLES = 3, 29


def train(run, after_step=lambda numbers: None):
    torch.manual_seed(0)
    data = [(x.double(), y.double(), number) for number, (x, y) in enumerate(samples(SAMPLES))]
    model = mlp().double()
    model, optimizer, loader = run.prepare(model, sgd(model), DataLoader(data, 6, shuffle=True))
    for _ in run.epochs(EPOCHS):
        for batch in loader:
            run.backward(squared_error(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            after_step(run.gather(batch[2]).tolist())
    return run.state_dict(model)


def main():
    import potluck

    run = potluck.Run()
    orders = json.loads(Path("orders.json").read_text()) if os.path.exists("orders.json") else {}

    def after_step(numbers):
        run.print("step", run.step, *numbers)
        if run.step == orders.get("crash_at") and run.rank == run.world_size - 1 and not os.path.exists("crashed"):
            Path("crashed").touch()
            raise RuntimeError("a planted fault")
        while run.step == orders.get("pause_at") and not os.path.exists("go"):
            time.sleep(0.05)

    weights = train(run, after_step)
    if run.is_main:
        torch.save(weights, "weights.pt")


if __name__ == "__main__":
    main()
