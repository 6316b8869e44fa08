"""Gives an optimizer this rank's part of a whole `state_dict`."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from potluck.hardware.memory import count_as_on_device, in_cpu_memory
from potluck.parallel.memory.offload import load_on_cpu
from potluck.parallel.strategies.base import Fetch, Strategy

# These follow the device and the version of torch, not the training.
_IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")


def load_optimizer(
    optimizer: Optimizer, saved: dict[str, Any], strategy: Strategy, offloads: bool, fetch: Fetch, kept: int = 0
) -> None:
    """As many groups as it has. The first `kept` keep their settings, which the script may have changed."""
    groups, parameters = [], dict[int, Tensor]()
    for number, (group, theirs) in enumerate(zip(optimizer.param_groups, saved["param_groups"], strict=False)):
        own = group.keys() - {"params"} if number < kept else group.keys() & _IMPLEMENTATION
        groups.append({**theirs, **{key: group[key] for key in own}})
        parameters.update(zip(theirs["params"], group["params"], strict=True))
    states = {}
    for number, state in saved["state"].items():
        if number not in parameters and isinstance(number, int):
            continue
        if number in parameters and isinstance(state, dict):
            with in_cpu_memory():
                state = strategy.local_state(parameters[number], {k: fetch(v) for k, v in state.items()}, offloads)
        if state is not None:
            states[number] = state
    if offloads:
        load_on_cpu(optimizer, {**saved, "state": states, "param_groups": groups})
    else:
        optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})
        count_as_on_device(strategy.local(part) for state in optimizer.state.values() for part in state.values())
