"""Trains a small model with Potluck and with plain PyTorch, and compares the two."""

import copy
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from potluck.training.run import Run

_BATCH, _STEPS = 24, 8
#: How far the weights may end from the plain script's, as a part of how far they moved.
_TOLERANCES, _INEXACT_TOLERANCE = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.1}, 0.9
_LEAVES_NO_TRACE = {"log_to": [], "progress": False, "checkpoint_dir": None, "checkpoint_every": None}


class Outcome(NamedTuple):
    error: float
    is_right: bool


def trial_run(**imposed: Any) -> Run:
    """With the user's settings, apart from these."""
    run: Run = type("TrialRun", (Run,), {"_IMPOSED": _LEAVES_NO_TRACE | imposed})()
    return run


def compare(run: Run, width: int = 8) -> Outcome:
    runtime, size = run._runtime, _BATCH * run.accumulate
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(max(2, run.world_size)))
    # A loss that is small enough never to overflow at fp16's first scale, which would skip a step.
    model, points = nn.Sequential(*blocks, nn.Linear(width, 2)), torch.randn(size * _STEPS - 3, width)
    data, start = TensorDataset(points, (points[:, 0] > 0).long()), _flat(model.state_dict())
    expected = _train(copy.deepcopy(model), DataLoader(data, size), None)
    error = float((_train(model, DataLoader(data, _BATCH), run) - expected).norm() / (expected - start).norm())
    exact = max(_TOLERANCES[name] for name in runtime.resolved.precisions)
    return Outcome(error, error <= (exact if runtime.reducer.method.is_exact else _INEXACT_TOLERANCE))


def _train(model: nn.Module, loader: DataLoader[Any], run: Run | None) -> torch.Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if run is not None:
        model, optimizer, loader = run.prepare(model, optimizer, loader)
    for x, y in loader:
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward() if run is None else run.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return _flat(model.state_dict() if run is None else run.state_dict(model))


def _flat(weights: dict[str, Any]) -> torch.Tensor:
    return torch.cat([weight.flatten() for weight in weights.values()])
