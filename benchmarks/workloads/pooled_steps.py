"""Samples a second of a Hugging Face classifier, on texts of 16 tokens: `LIBRARY MODEL BATCH WARM_UP STEPS`.

LIBRARY is `potluck`, `plain` (one process), `ddp` or `powersgd` (rank 16). The clock stops when the loop has ended, so
it includes local sync's last exchange. It runs in bf16 if the CPU has instructions for that, and else in fp32.
"""

import json
import sys
import time
from types import SimpleNamespace

import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

library, name, (batch, warm_up, steps) = sys.argv[1], sys.argv[2], map(int, sys.argv[3:])
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
samples = batch * (warm_up + steps)
# Word frequencies fall off as in real text.
data = TensorDataset((20000 ** torch.rand(samples, 16)).long() + 5, torch.randint(77, (samples,)))
model = transformers.AutoModelForSequenceClassification.from_pretrained(name, num_labels=77).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-5, fused=True)
has_bf16 = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
usage = SimpleNamespace(waited=0.0)
backward, loader = torch.Tensor.backward, DataLoader(data, batch)

if library == "potluck":
    import potluck

    run = potluck.Run()
    model, optimizer, loader = run.prepare(model, optimizer, loader)
    # The counter behind the closing table's `waiting`.
    backward, usage = run.backward, run._comm.stats
elif library != "plain":
    dist.init_process_group("gloo")
    # One bucket, since PowerSGD orders several buckets' collectives differently on each rank.
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1000 if library == "powersgd" else 25)
    loader = DataLoader(data, batch // 2, sampler=DistributedSampler(data))
    if library == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=16, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

for _ in run.epochs(1) if library == "potluck" else range(1):
    for number, (tokens, labels) in enumerate(loader):
        if number == warm_up:
            if library == "potluck":
                # Under local sync one machine may be some steps ahead.
                run.mean(0)
            started, waited = time.perf_counter(), usage.waited
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
            loss = model(tokens, labels=labels).loss
        backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
seconds = time.perf_counter() - started
print(json.dumps({"samples": batch * steps / seconds, "waiting": (usage.waited - waited) / seconds}), flush=True)
