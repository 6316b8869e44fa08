"""A job at a GPU's pace: `MODEL STEPS LOG`.

LOG is `log:N` or `mean:N`, for run.log or run.mean every N steps; or `print:1`, for a line at each step.

The weights have the model's real shapes, and the traffic is real. The device's work is a wait: 100 ms for the whole
batch, of which a tenth does not shrink with the share. Each step adds noise to a sixteenth of every tensor, so all
weights change in 16 steps; a whole update would take a CPU longer than the wait. The clock runs from the first step
until all ranks hold the final weights.
"""

import json
import math
import sys
import time

import torch
import transformers
from torch.utils.data import DataLoader

import potluck

BATCH, SECONDS, FIXED, EPOCH, PARTS = 32, 0.1, 0.1, 313, 16
name, steps, (how, every) = sys.argv[1], int(sys.argv[2]), sys.argv[3].split(":")
config = {
    "bert": transformers.BertConfig(),
    "albert": transformers.AlbertConfig(hidden_size=768, num_attention_heads=12, intermediate_size=3072),
}[name]
config.num_labels = 77
torch.manual_seed(0)
model = transformers.AutoModelForSequenceClassification.from_config(config)
run = potluck.Run(log_to="paced.jsonl")
noise = 1e-4 * torch.randn(1 << 22, generator=torch.Generator().manual_seed(run.rank))


class Noise(torch.optim.Optimizer):
    def __init__(self, parameters) -> None:
        # `eps` marks it as adaptive, like Adam.
        super().__init__(parameters, {"lr": 1.0, "eps": 1e-8})
        parts = [parameter.detach().view(-1).tensor_split(PARTS) for parameter in self.param_groups[0]["params"]]
        self._turns = list(zip(*parts, strict=True))

    def step(self) -> None:
        turn, source = self._turns[run.step % PARTS], noise[run.step % 1000 * 997 :]
        torch._foreach_add_(turn, [source[: len(part)] for part in turn])


epochs = math.ceil(steps / EPOCH)
loader = DataLoader(torch.arange(BATCH * (steps // epochs)), BATCH, shuffle=True)
optimizer = Noise(model.parameters())
model, optimizer, loader = run.prepare(model, optimizer, loader)
run.mean(0)
started, updating = time.perf_counter(), 0.0
for _ in run.epochs(epochs):
    for batch in loader:
        time.sleep(max(0.0, SECONDS * (FIXED + (1 - FIXED) * len(batch) / BATCH) - updating))
        loss = model.classifier.bias.sum()
        run.backward(loss)
        # The update stands for work of the device's too, so the next wait is that much shorter.
        before = time.perf_counter()
        optimizer.step()
        updating = time.perf_counter() - before
        model.classifier.bias.grad = None
        if how == "print":
            run.print(run.step)
        elif run.step % int(every) == 0:
            run.log({"loss": run.mean(loss)}) if how == "mean" else run.log({"loss": loss}, mean=True)
run.mean(0)
seconds = time.perf_counter() - started
sums = run.gather(torch.stack([parameter.detach().double().sum() for parameter in model.parameters()])[None])
assert (sums == sums[0]).all(), "the ranks' weights differ"
# The counters behind the closing table.
usage = run._comm.stats
print(json.dumps({"seconds": seconds, "waited": usage.waited, "coding": usage.coding, "sent": usage.sent}), flush=True)
