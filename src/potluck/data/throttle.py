"""Slows a virtual device: inside a loader's loop, it sleeps in proportion to the work that it has just done."""

import time

import torch

from potluck.data.loop_tracker import Cursor, Pass, Watcher
from potluck.distributed.communicator import Usage
from potluck.hardware.module import module_of


class Pace(Watcher):
    def __init__(self, speed: float, device: torch.device, cursor: Cursor, usage: Usage) -> None:
        self._extra = 1 / speed - 1
        self._device = device
        self._cursor = cursor
        self._usage = usage
        self._mark = self._working_time()
        usage.pace = self.fall_behind

    def pass_began(self, loop: Pass) -> None:
        self.fall_behind()

    def batch_wanted(self, loop: Pass) -> None:
        self.fall_behind()

    def fall_behind(self) -> None:
        """Also called before each collective, so that the other ranks feel the delay."""
        if not self._cursor.open:
            self._mark = self._working_time()
            return
        module_of(self._device).synchronize()
        now = self._working_time()
        owed = max(0.0, now - self._mark) * self._extra
        time.sleep(owed)
        self._mark = self._working_time()

    def _working_time(self) -> float:
        return time.perf_counter() - self._usage.waited
