"""A pretrained model's peak of live tensors, and its seconds a step: `MODEL TASK STEPS BATCHxLENGTH...`.

Under `potluck launch --memory`, the peak is what the cap counts. Under plain Python, there is no Potluck and no peak.
"""

import gc
import itertools
import json
import os
import statistics
import sys
import time

import torch
import transformers
from torch.utils.data import DataLoader

name, task, steps, *shapes = sys.argv[1:]
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
is_launched, is_vision = "POTLUCK_PLACE" in os.environ, "resnet" in name
kind = "CausalLM" if task == "causal-lm" else "ImageClassification" if is_vision else "SequenceClassification"


def sample(length: int) -> dict[str, torch.Tensor]:
    if is_vision:
        return {"pixel_values": torch.randn(3, length, length), "labels": torch.tensor(0)}
    ids = torch.randint(5, 20000, (length,))
    labels = ids if task == "causal-lm" else torch.tensor(0)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def measure(batch: int, length: int) -> dict[str, float]:
    backward, before = torch.Tensor.backward, 0
    with in_cpu_memory() if is_launched else torch.no_grad():
        torch.manual_seed(0)
        model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32).train()
        loader = DataLoader([sample(length) for _ in range(batch * int(steps))], batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    if is_launched:
        run = potluck.Run(progress=False)
        before = _cpu_cap().peak = _cpu_cap().used
        model, optimizer, loader = run.prepare(model, optimizer, loader)
        backward = run.backward
    times = [time.perf_counter()]
    for inputs in loader:
        backward(model(**inputs).loss)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter())
    peak = max(run._comm.all_gather_json("peaks", _cpu_cap().peak - before)) if is_launched else 0
    return {"peak": peak, "seconds": statistics.median(b - a for a, b in itertools.pairwise(times[1:]))}


if is_launched:
    import potluck
    from potluck.hardware.memory import _cpu_cap, in_cpu_memory

results = {}
for shape in shapes:
    results[shape] = measure(*map(int, shape.split("x")))
    gc.collect()
if os.environ.get("RANK", "0") == "0":
    print(json.dumps(results))
