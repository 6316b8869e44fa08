"""What one loss and its backward add to the peak, by torch's profiler: `plain`, `fused`, or `recomputing`, which is the
fused loss's path for half precision and for older versions of torch."""

import json
import sys
import time
from pathlib import Path

import torch
from torch.nn import functional

import potluck
from potluck.parallel.memory.loss import by_recomputing

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))
from support.peak import peak_of

torch.manual_seed(0)
hidden, weight = torch.randn(4096, 576).requires_grad_(), (torch.randn(49152, 576) / 24).requires_grad_()
target, losses = torch.randint(49152, (4096,)), []
LOSSES = {
    "plain": lambda: functional.cross_entropy(functional.linear(hidden, weight), target),
    "fused": lambda: potluck.linear_cross_entropy(hidden, weight, target),
    "recomputing": lambda: by_recomputing(hidden, weight, target, None, -100, 0.0) / len(target),
}


def step() -> None:
    losses.append(LOSSES[sys.argv[1]]())
    losses[0].backward()


started = time.perf_counter()
peak = peak_of(step)
seconds = time.perf_counter() - started
# Weighted at random, so that it depends on every value and its place.
gradients = sum(float((t.grad.double().square() * torch.rand(t.shape)).sum()) for t in (hidden, weight))
print(json.dumps({"peak": peak, "seconds": seconds, "loss": losses[0].item(), "gradients": gradients}))
