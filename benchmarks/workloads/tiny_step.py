"""Microseconds for a tiny MLP's plain step, and what each library adds: the median difference within a round."""

import json
import random
import sys
import time
from statistics import median

import torch
from accelerate import Accelerator
from lightning_fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import potluck.accelerate

STEPS, BATCH, ROUNDS = 100, 8, 150
ACCELERATORS = {"accelerate": Accelerator, "potluck.accelerate": potluck.accelerate.Accelerator}


def contender(name: str):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(torch.randn(STEPS * BATCH, 16), torch.randn(STEPS * BATCH, 4)), BATCH)
    ready_made, backward = list(loader), torch.Tensor.backward
    if name == "fabric":
        fabric = Fabric(accelerator="cpu", devices=1)
        model, optimizer = fabric.setup(model, optimizer)
        loader, backward = fabric.setup_dataloaders(loader), fabric.backward
    elif name != "plain":
        # With its progress bar, as under `potluck launch`.
        run = potluck.Run(progress=True) if name == "potluck" else ACCELERATORS[name](cpu=True)
        model, optimizer, loader = run.prepare(model, optimizer, loader)
        backward = run.backward

    def microseconds_a_step() -> float:
        start = time.perf_counter()
        for x, y in loader if sys.argv[1] == "with" else ready_made:
            backward(nn.functional.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - start) / STEPS * 1e6

    return microseconds_a_step


contenders = {name: contender(name) for name in ("plain", "potluck", "fabric", *ACCELERATORS)}
order = random.Random(0)
rounds = [{name: contenders[name]() for name in order.sample(list(contenders), 5)} for _ in range(ROUNDS)]
added = {name: median(times[name] - times["plain"] for times in rounds) for name in contenders}
print(json.dumps({**added, "plain": median(times["plain"] for times in rounds)}))
