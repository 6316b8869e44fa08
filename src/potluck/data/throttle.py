"""Slows a virtual device: inside a loader's loop, it sleeps in proportion to the work that it has just done."""

import time

import torch

from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass
from potluck.data.loop_tracker import LoopTracker
from potluck.distributed.work import CommStats
from potluck.hardware.module import module_of


class DeviceThrottle(Callback):
    def __init__(self, speed: float, device: torch.device, loop_tracker: LoopTracker, stats: CommStats) -> None:
        self._extra = 1 / speed - 1
        self._device = device
        self._loop_tracker = loop_tracker
        self._stats = stats
        self._mark = self._working_time()
        stats.pace = self.sleep_off_excess

    def on_pass_start(self, loop: LoaderPass) -> None:
        self.sleep_off_excess()

    def on_batch_end(self, loop: LoaderPass) -> None:
        self.sleep_off_excess()

    def sleep_off_excess(self) -> None:
        """Also called before each collective, so that the other ranks feel the delay."""
        if not self._loop_tracker.open:
            self._mark = self._working_time()
            return
        module_of(self._device).synchronize()
        now = self._working_time()
        owed = max(0.0, now - self._mark) * self._extra
        time.sleep(owed)
        self._mark = self._working_time()

    def _working_time(self) -> float:
        return time.perf_counter() - self._stats.waited
