"""A small model whose steps take 100 ms, in a script that takes `SECONDS` to load. Rank 0 prints each step."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import potluck

time.sleep(float(sys.argv[1]))
torch.manual_seed(0)
inputs = torch.randn(32_000, 16)
loader = DataLoader(TensorDataset(inputs, inputs[:, :4].tanh()), 32, shuffle=True)
model = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 4))
run = potluck.Run()
model, optimizer, loader = run.prepare(model, torch.optim.Adam(model.parameters()), loader)
for x, y in run.steps(1_000_000, loader):
    time.sleep(0.1)
    run.backward(nn.functional.mse_loss(model(x), y))
    optimizer.step()
    optimizer.zero_grad()
    if run.stepped:
        run.print(run.step)
