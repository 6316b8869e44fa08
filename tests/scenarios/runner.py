"""Runs every scenario on this rank, and saves the results for test_loops.py and test_big_models.py."""

import faulthandler
import functools
import inspect
import random
import sys
import traceback

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from potluck.utils.log import Notes
from scenarios import (
    by_value,
    divided_by_value,
    divided_weights,
    dividing,
    like_plain,
    ordinary,
    ordinary_resuming,
    pipelined,
    resuming,
)


def scenarios_in(module):
    return {
        name: function
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if list(inspect.signature(function).parameters) == ["Run"]
    }


SCENARIOS = scenarios_in(like_plain) | scenarios_in(by_value) | scenarios_in(resuming)
DIVIDING = (
    scenarios_in(dividing) | scenarios_in(divided_by_value) | scenarios_in(divided_weights) | scenarios_in(pipelined)
)
CORRECT = scenarios_in(like_plain) | scenarios_in(resuming) | scenarios_in(dividing) | scenarios_in(pipelined)
#: These need several ranks.
ORDINARY = scenarios_in(ordinary) | scenarios_in(ordinary_resuming)
# The fake device has no sparse tensors and no compiler.
NOT_ON_THE_FAKE_DEVICE = {"sparse_embedding", "compiled_before_and_after_prepare"}


def applies(name, strategy):
    return getattr(DIVIDING[name], "strategy", strategy) == strategy


def is_played(name, device, ranks):
    if name == "resume_with_other_kinds_of_data":
        # A third of all the time, and neither a device nor a fourth rank brings anything new to it.
        return device == "cpu" and ranks < 4
    return device != "fake" or name not in NOT_ON_THE_FAKE_DEVICE


def play(name, Run):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        return tree_map_only(
            torch.Tensor, lambda tensor: tensor.detach().cpu(), (SCENARIOS | DIVIDING | ORDINARY)[name](Run)
        )
    finally:
        torch.set_default_dtype(torch.float32)


def main(device, strategies="", replicas="1", *names):
    """With `strategies`, it plays the scenarios for big models under each. `ordinary` plays those loops."""
    import potluck

    if device == "fake":
        from support import fake_device

        fake_device.install()
    faulthandler.enable()
    warnings, warn = [], Notes.warn
    Notes.warn = lambda notes, message: (warnings.append(message), warn(notes, message))
    run, results = potluck.Run(), {}
    assert run.device.type == device
    plays = [(name, name, potluck.Run) for name in SCENARIOS if not strategies]
    if strategies == "ordinary":
        plays, strategies = [(name, name, potluck.Run) for name in names or ORDINARY], ""
    for strategy in filter(None, strategies.split(",")):
        Run = functools.partial(potluck.Run, strategy=strategy, replicas=int(replicas), sync="exact", progress=False)
        plays += [(f"{strategy} {name}", name, Run) for name in names or DIVIDING if applies(name, strategy)]
    for key, name, Run in plays:
        if not is_played(name, device, run.world_size):
            continue
        try:
            warnings.clear()
            results[key] = "returned", play(name, Run)
            assert not warnings or name not in CORRECT, f"a false alarm: {warnings}"
        except Exception:
            results[key] = "raised", traceback.format_exc()
            print(key, results[key][1], file=sys.stderr)
    torch.save(results, f"rank{run.rank}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
