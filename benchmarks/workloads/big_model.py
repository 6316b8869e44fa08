"""SmolLM2-135M in fp32 with AdamW, on 4 texts of 64 tokens: `potluck STEPS`, or `fsdp2 STEPS` for FSDP2 by hand."""

import itertools
import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

library, steps, rank = sys.argv[1], int(sys.argv[2]), int(os.environ["RANK"])
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
name, texts = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.randint(49152, (4 * steps, 64))
model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()

if library == "potluck":
    import potluck
    from potluck.hardware.memory import peak_bytes

    run = potluck.Run()
    model, loader = run.prepare(model, DataLoader([{"input_ids": ids, "labels": ids} for ids in texts], 4))
    optimizer = run.prepare(torch.optim.AdamW(model.parameters(), lr=1e-4))
    backward, clip = run.backward, run.clip_grad_norm_
else:
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (2,))
    for part in [*model.model.layers, model]:
        fully_shard(part, mesh=mesh)
    loader = DataLoader([{"input_ids": ids, "labels": ids} for ids in texts[rank::2]], 2)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    backward, clip = torch.Tensor.backward, torch.nn.utils.clip_grad_norm_

times = []
for batch in loader:
    backward(model(**batch).loss)
    clip(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    times.append(time.perf_counter())
peak = max(run._comm.all_gather_json("peaks", peak_bytes(run.device))) if library == "potluck" else 0
if rank == 0:
    print(
        json.dumps({"seconds": statistics.median(b - a for a, b in itertools.pairwise(times)), "peak": peak}),
        flush=True,
    )
