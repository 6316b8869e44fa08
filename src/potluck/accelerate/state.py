"""In place of `accelerate.state`."""

from potluck.integrations.accelerate.absent import lookup_for
from potluck.integrations.accelerate.state import AcceleratorState, PartialState

__all__ = ["AcceleratorState", "PartialState"]
__getattr__ = lookup_for(__name__)
