"""The part of MiniLM's training time that the guards take, and the steps in which they read from the device."""

import functools
import json
import time

import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import potluck
from potluck.training.guards import batches, loop, replicas, unprepared

BATCH, STEPS = 32, 100
spent, depth, reads = 0.0, 0, set()


def timed(method):
    @functools.wraps(method)
    def call(*args, **options):
        global spent, depth
        started, depth = time.perf_counter(), depth + 1
        try:
            return method(*args, **options)
        finally:
            depth -= 1
            spent += 0 if depth else time.perf_counter() - started

    return call


def noting_reads(read):
    def call(*args, **options):
        if depth:
            reads.add(run.step)
        return read(*args, **options)

    return call


GUARDS = loop.LoopGuards, replicas.ReplicaGuard, batches.TwoLoadersGuard, batches.MetricsGuard
for guard in (*GUARDS, unprepared.LayerGuard, unprepared.UnpreparedOptimizerGuard):
    for name, member in list(vars(guard).items()):
        if callable(member) and not name.startswith("__") and name != "newest":
            setattr(guard, name, timed(member))
for name in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__"):
    setattr(torch.Tensor, name, noting_reads(getattr(torch.Tensor, name)))

torch.manual_seed(0)
data = TensorDataset(torch.randint(1000, 20000, (BATCH * STEPS, 32)), torch.randint(77, (BATCH * STEPS,)))
name = "sentence-transformers/all-MiniLM-L6-v2"
model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=77).train()
run = potluck.Run(progress=False)
model, optimizer, loader = run.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4), DataLoader(data, BATCH))
started = time.perf_counter()
for _ in run.epochs(1):
    for tokens, labels in loader:
        run.backward(model(tokens, labels=labels).loss)
        optimizer.step()
        optimizer.zero_grad()
run.print(json.dumps({"part": spent / (time.perf_counter() - started), "steps": STEPS, "reads": sorted(reads)}))
