"""Tell two spirals apart, in Accelerate's style. Only the import is Potluck's."""

import torch
from spirals import spirals
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from potluck.accelerate import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
data = TensorDataset(*map(torch.from_numpy, spirals()))
model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
loader, test_loader = DataLoader(data, batch_size=32, shuffle=True), DataLoader(data, batch_size=64)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 15 * len(loader))
model, optimizer, loader, test_loader, scheduler = accelerator.prepare(model, optimizer, loader, test_loader, scheduler)

for _ in range(15):
    for x, y in loader:
        accelerator.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

with torch.no_grad():
    hits = [accelerator.gather_for_metrics(model(x).argmax(1) == y) for x, y in test_loader]
accelerator.print(f"accuracy={torch.cat(hits).float().mean():.4f}")
