"""Tell two spirals apart. plain_loop.py is ordinary PyTorch, and potluck_loop.py is its twin."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
turns, arms = torch.rand(1000) * 6, torch.randint(2, (1000,))
points = torch.stack([turns.cos(), turns.sin()], 1) * (turns * (2 * arms - 1))[:, None]

model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 2))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
loader = DataLoader(TensorDataset(points, arms), batch_size=64, shuffle=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10 * len(loader))

for epoch in range(10):
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    print(f"epoch {epoch}: weights sum to {sum(p.sum().item() for p in model.parameters()):.4f}")
