"""Seconds a step of SmolLM2-135M with LoRA in fp32, on 8 texts of 128 tokens: `potluck`, or `torch` for
torch.distributed.pipelining on two ranks."""

import itertools
import json
import os
import statistics
import sys
import time

import peft
import torch
import transformers
from torch import nn

STEPS, BATCH, LENGTH, WARM_UP = 6, 8, 128, 2
transformers.logging.disable_progress_bar()
torch.manual_seed(0)
texts, rank = torch.randint(49152, (STEPS, BATCH, LENGTH)), int(os.environ["RANK"])
base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
model = peft.get_peft_model(base.train(), peft.LoraConfig(r=16, task_type="CAUSAL_LM"))
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)


def with_potluck():
    import potluck

    run = potluck.Run(progress=False)
    samples = [{"input_ids": ids, "labels": ids} for ids in texts.flatten(0, 1)]
    loader = run.prepare(model, optimizer, torch.utils.data.DataLoader(samples, BATCH))[2]
    for batch in loader:
        run.backward(loss := model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


class Stage(nn.Module):
    """Cut by hand where the two take equally long. The frozen tied weight is on both."""

    def __init__(self) -> None:
        super().__init__()
        self.base, self.layers = base, base.model.layers[20:] if rank else base.model.layers[:20]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x if rank else base.model.embed_tokens(x)
        positions = base.model.rotary_emb(x, torch.arange(LENGTH)[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=positions)
        return base.lm_head(base.model.norm(x)) if rank else x


def with_torch():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    def loss_of(logits: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return base.loss_function(logits, ids, logits.shape[-1])

    torch.distributed.init_process_group("gloo")
    schedule = Schedule1F1B(PipelineStage(Stage(), rank, 2, torch.device("cpu")), BATCH, loss_of)
    for ids in texts:
        schedule.step(target=ids, return_outputs=False) if rank else schedule.step(ids)
        optimizer.step()
        optimizer.zero_grad()
        yield


times = [time.perf_counter() for _ in {"potluck": with_potluck, "torch": with_torch}[sys.argv[1]]()]
if rank == 0:
    print(
        json.dumps({"seconds": statistics.median(b - a for a, b in itertools.pairwise(times[WARM_UP - 1 :]))}),
        flush=True,
    )
