"""Finds the first step at which a rank's loss was not finite, without waiting for the device."""

import math
from collections import deque
from collections.abc import Sequence

from torch import Tensor

from potluck.hardware.transfer import Download


class FiniteLossWatch:
    def __init__(self) -> None:
        #: On this rank; 0 if there has been none.
        self.first_bad_step = 0
        self._losses: deque[tuple[int, Download]] = deque()

    def add(self, loss: Tensor, step: int) -> None:
        self._losses.append((step, Download([loss])))

    def has_new_fault(self) -> bool:
        """Among the losses that have reached the CPU since the last call."""
        found = False
        while self._losses and self._losses[0][1].done():
            step, download = self._losses.popleft()
            if not math.isfinite(download.wait()[0]):
                self.first_bad_step, found = self.first_bad_step or step, True
        return found


def describe_fault(first_bad_steps: Sequence[int], names: Sequence[str], is_exact: bool) -> str:
    step = min(filter(None, first_bad_steps))
    machines = dict.fromkeys(name for name, own in zip(names, first_bad_steps, strict=True) if own == step)
    outcome = (
        "Under exact sync that reaches every machine's weights, as it would on one device."
        if is_exact
        else "Such a gradient is left out, and training goes on."
    )
    return (
        f"the loss was not finite on {' and '.join(machines)} at step {step}. {outcome} "
        "Check the learning rate, and that machine's data and precision."
    )
