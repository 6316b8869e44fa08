"""What an optimizer holds and moves, in multiples of the trained weights' size."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class OptimizerCost:
    state: float
    #: Temporaries. A GPU updates all weights at once; a CPU takes them one by one, so there it is of the largest.
    scratch_on_gpu: float
    scratch_on_cpu: float
    #: How many times a step reads or writes that much.
    passes: float


COSTS = {
    "adamw": OptimizerCost(2, 1, 2, 20),
    "adam": OptimizerCost(2, 1, 2, 18),
    "adamw-fused": OptimizerCost(2, 0, 0, 7),
    "adamw-8bit": OptimizerCost(0.51, 0, 0, 4),
    "sgd": OptimizerCost(0, 0, 0, 3),
    "sgd-momentum": OptimizerCost(1, 0, 0, 8),
    "rmsprop": OptimizerCost(1, 1, 1, 13),
    "adagrad": OptimizerCost(1, 1, 1, 11),
    "adafactor": OptimizerCost(0, 1, 1, 14),
}


def name_of(optimizer: Any) -> str:
    """One that is unknown counts as AdamW."""
    name, settings = type(optimizer).__name__.lower(), optimizer.param_groups[0]
    if name == "sgd" and settings.get("momentum"):
        return "sgd-momentum"
    if name.startswith("adam") and settings.get("fused"):
        return "adamw-fused"
    return "adamw-8bit" if name.endswith("8bit") else name if name in COSTS else "adamw"
