"""A script with all the usual parts, for tests in which a pool's members change. It reads its orders from files.

Rank 0 prints each step's samples. It saves each evaluation, the final weights, and the steps that its process has seen.
"""

import json
import os
import time
from pathlib import Path

import torch
from fork_client import kill_this_machine
from scenarios.parts import mlp, samples, sgd, squared_error
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

SAMPLES, BATCH = 46, 8


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[number] for number in torch.randperm(len(self.rows)))


def train(run, epochs, at=lambda place, *values: None, batch_size=BATCH, stream=False, norm=True, **loading):
    torch.manual_seed(0)
    data = [(x.double(), y.double(), number) for number, (x, y) in enumerate(samples(SAMPLES))]
    model = mlp(*[nn.BatchNorm1d(6)] * norm).double()
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(Stream(data) if stream else data, batch_size, shuffle=not stream, **loading)
    model, optimizer, schedule, loader, held_out = run.prepare(model, optimizer, schedule, loader, DataLoader(data, 16))
    for epoch in run.epochs(epochs):
        model.train()
        for batch in loader:
            at("forward")
            numbers = run.gather(batch[2]).tolist()
            loss = squared_error(model, batch)
            at("backward")
            loss.register_hook(lambda _: at("sum"))
            run.backward(loss)
            at("update")
            run.clip_grad_norm_(model.parameters(), 0.8)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            at("step", numbers)
        model.eval()
        outputs = []
        with torch.no_grad():
            for batch in held_out:
                at("evaluation")
                outputs.append(run.gather(model(batch[0])))
        at("save", epoch, torch.cat(outputs))
    return run.state_dict(model)


def main():
    import potluck

    run, orders, seen = potluck.Run(), json.loads(Path("orders.json").read_text()), []

    def at(place, *values):
        if run.rank and run.rank == run.world_size - 1 - orders.get("spared", 0) and os.path.exists(f"die in {place}"):
            os.remove(f"die in {place}")
            # What it has sent needs a moment to leave the launcher.
            time.sleep(0.2)
            kill_this_machine()
        if place == "step" and run.is_main and run.stepped:
            Path("size").write_text(str(run.world_size))
            seen.append(run.step)
            print("step", run.step, *values[0])
        if place == "save" and run.is_main:
            torch.save(values[1], f"evaluation{values[0]}.pt")
        if place == "save" and orders.get("saves"):
            run.save("saved")
        if not os.path.exists("go"):
            time.sleep(orders.get("crawl", 0.02))

    weights = train(run, orders["epochs"], at, **orders.get("loading", {}))
    torch.save({"weights": weights, "seen": seen}, f"result{run.rank}.pt")


if __name__ == "__main__":
    main()
