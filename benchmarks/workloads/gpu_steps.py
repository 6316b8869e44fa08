"""BERT-base's step on a GPU, plain and under some sync methods: `STEPS METHOD:RANK ...`, on two ranks.

Only that rank computes the model, so that it has the GPU to itself as in a pool. The other only exchanges.
"""

import json
import sys
import time

import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import potluck

BATCH, LENGTH, WARM_UP = 32, 128, 40
steps, run = int(sys.argv[1]), potluck.Run()
with torch.device(run.device):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(num_labels=77)).train()
start = {name: value.clone() for name, value in model.state_dict().items()}


def seconds_a_step(run: potluck.Run | None, count: int, warm_up: int, computes: bool) -> float:
    model.load_state_dict(start)
    size = BATCH * (2 if run else 1)
    samples = size * (warm_up + count + 1)
    loader = DataLoader(TensorDataset(torch.randint(30000, (samples, LENGTH)), torch.randint(77, (samples,))), size)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    device, times = model.device, []
    if run:
        _, optimizer, loader = run.prepare(model, optimizer, loader)
    for number, (tokens, labels) in enumerate(loader):
        if number in (warm_up, warm_up + count):
            torch.accelerator.synchronize()
            times.append(time.perf_counter())
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(tokens.to(device), labels=labels.to(device)).loss if computes else model.classifier.bias.sum()
        run.backward(loss) if run else loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return (times[1] - times[0]) / count


for case in sys.argv[2:]:
    sync, computes = case.split(":")[0], int(case.split(":")[1]) == run.rank
    # Plain steps before and after, in case the machine's own speed drifts.
    plain = [seconds_a_step(None, 60, 10, True)] if computes else []
    pooled = potluck.Run(sync=sync, progress=False)
    mine = seconds_a_step(pooled, steps, min(WARM_UP, steps // 2), computes)
    plain += [seconds_a_step(None, 60, 10, True)] if computes else []
    if computes:
        usage = pooled._comm.stats
        figures = {"plain": plain, "step": mine, "coding": usage.coding, "waited": usage.waited, "sent": usage.sent}
        print(json.dumps({"sync": sync, "rank": run.rank, **figures}), flush=True)
    run.mean(0)
