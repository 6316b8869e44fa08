"""How large a share a device's memory would hold."""

import time

import psutil
import torch

from potluck.hardware import memory

UNLIMITED = 1 << 20
#: The rest is left for longer samples and for fragmentation.
_USABLE = 0.85
_FRESH_SECONDS = 0.5
#: What a GPU's driver and libraries take, and the part of the tensors' size that its allocator wastes.
DRIVER_BYTES, ALLOCATOR_WASTE = 600 << 20, 0.1


class Headroom:
    def __init__(self, device: torch.device, cap: int | None, ranks_on_device: int) -> None:
        self._device = device
        self._ranks = ranks_on_device
        self._cap = cap
        self._largest = 1
        self._answer, self._answered_at = UNLIMITED, 0.0
        #: None for a CPU without a cap, whose room comes and goes with other programs.
        self.capacity = cap or size_of(device, ranks_on_device)

    def room(self) -> int:
        """For live tensors."""
        if self.capacity is None:
            return int(psutil.virtual_memory().available / self._ranks / (1 + ALLOCATOR_WASTE))
        if self._device.type == "cpu":
            return self.capacity
        return int((self.capacity - (0 if self._cap else DRIVER_BYTES)) / (1 + ALLOCATOR_WASTE))

    def most_samples(self, size: int) -> int:
        """Call it between steps, with the size of the share that just ran.

        All that a step adds to the resting memory is put down to its samples. That errs on the safe side, and less so
        each time the share grows.
        """
        if size <= self._largest and time.monotonic() - self._answered_at < _FRESH_SECONDS:
            return self._answer
        self._largest, self._answered_at = max(self._largest, size), time.monotonic()
        resting, peak = memory.used_bytes(self._device), memory.peak_bytes(self._device)
        room = self.capacity or resting + psutil.virtual_memory().available // self._ranks
        if peak > resting:
            fitting = self._largest * (_USABLE * room - resting) / (peak - resting)
            self._answer = int(min(max(fitting, self._largest), UNLIMITED))
        return self._answer


def size_of(device: torch.device, ranks: int) -> int | None:
    if device.type == "mps":
        return torch.mps.recommended_max_memory() // ranks
    if device.type in ("cuda", "xpu"):
        return int(torch.get_device_module(device).get_device_properties(device).total_memory) // ranks
    return None
