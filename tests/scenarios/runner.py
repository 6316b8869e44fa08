"""Runs every scenario on this rank, and saves the results for test_loops.py."""

import faulthandler
import inspect
import random
import sys
import traceback

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from scenarios import by_value, like_plain, resuming


def scenarios_in(module):
    return {
        name: function
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if list(inspect.signature(function).parameters) == ["Run"]
    }


SCENARIOS = scenarios_in(like_plain) | scenarios_in(by_value) | scenarios_in(resuming)
# The fake device has no sparse tensors and no compiler.
NOT_ON_THE_FAKE_DEVICE = {"sparse_embedding", "compiled_before_and_after_prepare"}


def play(name, Run):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), SCENARIOS[name](Run))
    finally:
        torch.set_default_dtype(torch.float32)


def main(device):
    import potluck

    if device == "fake":
        from support import fake_device

        fake_device.install()
    faulthandler.enable()
    run, results = potluck.Run(), {}
    assert run.device.type == device
    for name in sys.argv[2:] or SCENARIOS:
        if device == "fake" and name in NOT_ON_THE_FAKE_DEVICE:
            continue
        try:
            results[name] = "returned", play(name, potluck.Run)
        except Exception:
            results[name] = "raised", traceback.format_exc()
            print(name, results[name][1], file=sys.stderr)
    torch.save(results, f"rank{run.rank}.pt")


if __name__ == "__main__":
    main(sys.argv[1])
