"""MiniLM's samples a second and peak resident memory, with a global batch of 32 texts of 32 tokens."""

import importlib
import json
import os
import resource
import sys
import time
from statistics import median

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH, WARM_UP, STEPS = 32, 3, 12
library = sys.argv[1]

torch.manual_seed(0)
samples = BATCH * (WARM_UP + STEPS)
data = TensorDataset(torch.randint(1000, 20000, (samples, 32)), torch.randint(77, (samples,)))
name = "sentence-transformers/all-MiniLM-L6-v2"
model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=77).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

if library == "potluck":
    import potluck

    run = potluck.Run()
    model, optimizer, loader = run.prepare(model, optimizer, DataLoader(data, BATCH))
    backward = run.backward
elif library.endswith("accelerate"):
    accelerator = importlib.import_module(library).Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, BATCH // 2))
    backward = accelerator.backward
elif library == "fabric":
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    model, optimizer = fabric.setup(model, optimizer)
    loader, backward = fabric.setup_dataloaders(DataLoader(data, BATCH // 2)), fabric.backward
else:
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    loader, backward = DataLoader(data, BATCH // 2, sampler=DistributedSampler(data)), torch.Tensor.backward

ends = []
for tokens, labels in loader:
    backward(model(tokens, labels=labels).loss)
    optimizer.step()
    optimizer.zero_grad()
    ends.append(time.perf_counter())

assert len(ends) == WARM_UP + STEPS
peak = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
dist.all_reduce(peak, dist.ReduceOp.MAX)
if os.environ["RANK"] == "0":
    step = median(ends[n] - ends[n - 1] for n in range(WARM_UP, len(ends)))
    print(json.dumps({"samples": BATCH / step, "memory": peak.item()}), flush=True)
if library in ("ddp", "accelerate"):
    dist.destroy_process_group()
