"""The script of `potluck check` when it is given none: trains a small model as configured, and compares."""

import copy
import os
import sys
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from potluck.config import settings
from potluck.training.run import Run

_BATCH, _STEPS = 24, 8
#: How far the weights may end from the plain script's, as a part of how far they moved.
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.1, "bf16": 0.1}


class _TrialRun(Run):
    _IMPOSED: ClassVar[dict[str, Any]] = {
        "log_to": [],
        "progress": False,
        "checkpoint_dir": None,
        "checkpoint_every": None,
    }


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


def main() -> None:
    run = _TrialRun()
    runtime, size = run._runtime, _BATCH * run.accumulate
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(max(2, run.world_size)))
    # A loss that is small enough never to overflow at fp16's first scale, which would skip a step.
    model, points = nn.Sequential(*blocks, nn.Linear(8, 2)), torch.randn(size * _STEPS - 3, 8)
    data, start = TensorDataset(points, (points[:, 0] > 0).long()), _flat(model.state_dict())
    expected = _train(copy.deepcopy(model), DataLoader(data, size), None)
    error = float((_train(model, DataLoader(data, _BATCH), run) - expected).norm() / (expected - start).norm())
    allowed = max(_TOLERANCES[name] for name in runtime.resolved.precisions) if runtime.reducer.method.is_exact else 0.9
    ran = (
        f"{run.world_size} rank(s) on {run.device.type}, {'/'.join(dict.fromkeys(runtime.resolved.precisions))}, "
        f"{runtime.reducer.strategy.name}, {'exact' if runtime.reducer.method.is_exact else 'inexact'} sync"
    )
    if not error <= allowed:
        sys.exit(f"{ran}: the weights are off plain PyTorch's by {error:.1%} of their change. Run `potluck doctor`.")
    if run.is_main and (folder := settings.read_file().get("checkpoint_dir")):
        nearest = next(path for path in (Path(folder).absolute(), *Path(folder).absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            sys.exit(f"checkpoint_dir is {folder}, but {nearest} is no folder that you can write to. Choose another.")
    run.print(f"OK: {ran}. After {run.step} steps the weights are within {error:.0e} of plain PyTorch's change.")


if __name__ == "__main__":
    main()
