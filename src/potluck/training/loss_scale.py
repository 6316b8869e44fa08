"""The dynamic loss scale of fp16, and the test for an overflow."""

import math

import torch
from torch import Tensor

from potluck.utils.errors import PotluckError


class LossScale:
    """Halves on an overflow, and doubles after a long run without one."""

    GROWTH_INTERVAL = 2000
    _MOST_SKIPS = 50

    def __init__(self) -> None:
        self.value = 2.0**16
        self._good = 0
        self._skipped = 0

    def state_dict(self) -> tuple[float, int]:
        return self.value, self._good

    def load_state_dict(self, state: tuple[float, int]) -> None:
        self.value, self._good = state

    def update(self, overflowed: bool) -> None:
        self._good, self._skipped = (0, self._skipped + 1) if overflowed else (self._good + 1, 0)
        if overflowed:
            self.value = max(self.value / 2, 2.0**-14)
        elif self._good % self.GROWTH_INTERVAL == 0:
            self.value = min(self.value * 2, 2.0**32)
        if self._skipped >= self._MOST_SKIPS:
            raise PotluckError(
                f"{self._skipped} steps in a row overflowed in fp16 at any loss scale, so nothing is being learnt. "
                "The loss or the model's own values are not finite: use precision bf16 or fp32, and check the data."
            )


def all_finite(values: list[Tensor]) -> bool:
    filled = [value for value in values if value.numel()]
    return not filled or math.isfinite(torch.nn.utils.get_total_norm(filled, math.inf))
