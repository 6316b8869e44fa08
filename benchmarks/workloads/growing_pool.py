"""A float64 MLP with 4.3 MB of gradient, under each sync method. Rank 0 compares it with one process."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import potluck

BATCH, STEPS, WARM_UP = 64, 48, 8
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
inputs = torch.randn(BATCH * STEPS, 16)
data = TensorDataset(inputs, (inputs @ torch.randn(16, 4)).tanh())


def train(run: potluck.Run | None) -> tuple[nn.Module, float]:
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 4))
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.05), DataLoader(data, BATCH)
    if run:
        model, optimizer, loader = run.prepare(model, optimizer, loader)
    for number, (x, y) in enumerate(loader):
        if run and number == WARM_UP:
            run.mean(0)
            run.print("begin")
        (run.backward if run else torch.Tensor.backward)(nn.functional.mse_loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()
    return model, nn.functional.mse_loss(model(inputs), data.tensors[1]).item()


plain, plain_loss = train(None)
for sync in ("exact", "compressed", "local"):
    run = potluck.Run(sync=sync)
    model, loss = train(run)
    off = max((a - b).abs().max().item() for a, b in zip(model.parameters(), plain.parameters(), strict=True))
    run.mean(0)
    run.print(json.dumps({"sync": sync, "steps": STEPS - WARM_UP, "loss": loss, "plain_loss": plain_loss, "off": off}))
