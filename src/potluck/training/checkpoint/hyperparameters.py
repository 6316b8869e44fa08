"""The settings that an optimizer or a scheduler was made with, so that a resume can name those that it overrules."""

from collections import Counter
from typing import Any

from torch.optim import Optimizer

#: The rates have a note of their own, and the others change no result.
_NOT_COMPARED = {"lr", "initial_lr", "last_epoch", "foreach", "fused", "capturable", "differentiable", "verbose"}


def hyperparameters_of(item: Any) -> dict[str, str]:
    """As text, by name."""
    groups = item.param_groups if isinstance(item, Optimizer) else [vars(item)]
    return {
        key + f" of group {number}" * (number > 0): repr(value)
        for number, group in enumerate(groups)
        for key, value in group.items()
        if (type(value) in (bool, int, float, str, Counter) or key == "betas")
        and key not in _NOT_COMPARED
        and key[0] != "_"
    }


def overruled(saved: dict[str, str], own: dict[str, str]) -> str:
    return "; ".join(f"{key} is {saved[key]}, not {own[key]}" for key in own if saved.get(key, own[key]) != own[key])
