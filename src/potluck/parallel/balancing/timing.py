"""How long one rank worked on a step, apart from waiting for the others."""

import struct
import time
from typing import NamedTuple

import torch

from potluck.data.callback import Callback
from potluck.data.loader_pass import LoaderPass
from potluck.data.loop_tracker import LoopTracker
from potluck.distributed.communicator import Communicator
from potluck.hardware.headroom import Headroom

TIMING = struct.Struct("<IIIffff")


class StepTiming(NamedTuple):
    #: Samples that this rank computed, fillers included, and samples in the whole step. Zero: nothing was measured.
    size: int = 0
    total: int = 0
    #: The most samples that its memory would hold. Zero: the loop has no prepared loader, and so no shares.
    limit: int = 0
    #: Seconds in loading, forward and backward, which grow with the share.
    scaling: float = 0.0
    #: Seconds in the rest of the loop's body, such as the optimizer.
    fixed: float = 0.0
    #: Seconds in shrinking and expanding messages.
    coding: float = 0.0
    waited: float = 0.0

    @property
    def busy(self) -> float:
        return self.scaling + self.fixed + self.coding


class StepTimer(Callback):
    def __init__(
        self, loop_tracker: LoopTracker, comm: Communicator, device: torch.device, headroom: Headroom, syncs: bool
    ) -> None:
        """`syncs`: wait for the device before reading the clock. That keeps the CPU from running ahead of it."""
        self._loop_tracker = loop_tracker
        self._comm, self._stats = comm, comm.stats
        self._device = device
        self._headroom = headroom
        self._syncs = syncs
        self._latest = StepTiming()
        self._is_warm = False
        self._to_latest_backward = 0.0
        self._reset()

    def _reset(self) -> None:
        self._mark = self._working_time()
        self._began = self._mark, self._stats.waited, self._stats.coding
        self._size = self._total = self._batches = self._largest = 0
        self._scaling, self._has_batch, self._ends_step = 0.0, False, False

    @property
    def seconds_so_far(self) -> float:
        """In the latest step, up to the end of its latest backward."""
        return self._to_latest_backward

    def take(self) -> StepTiming:
        """The last finished step, once."""
        timing, self._latest = self._latest, StepTiming()
        return timing

    def backward_ended(self, ends_step: bool, always_syncs: bool = False) -> None:
        if self._stats.pace is not None:
            self._stats.pace()
        self._wait_for_device(always_syncs)
        now = self._working_time()
        self._scaling, self._mark = self._scaling + now - self._mark, now
        self._to_latest_backward = self._scaling
        self._has_batch, self._ends_step = True, ends_step
        if not self._loop_tracker.open:
            # Each rank brings its own batch, and a step lasts from one backward to the next.
            self._end_batch(1, self._comm.size, has_shares=False)

    def sum_ended(self) -> None:
        """NCCL waits on the device, where no clock of ours sees it."""
        started = time.perf_counter()
        self._wait_for_device()
        self._stats.waited += time.perf_counter() - started

    def on_pass_start(self, loop: LoaderPass) -> None:
        if not self._loop_tracker.open:
            self._reset()

    def on_regroup(self, state: None) -> None:
        self._latest, self._is_warm = StepTiming(), False
        self._reset()

    def on_batch_end(self, loop: LoaderPass) -> None:
        if self._has_batch and loop.share is not None:
            self._end_batch(max(loop.share.size, 1), loop.share.total, has_shares=True)

    def _end_batch(self, size: int, total: int, has_shares: bool) -> None:
        self._size, self._total, self._batches = self._size + size, self._total + total, self._batches + 1
        self._has_batch, self._largest = False, max(self._largest, size)
        if not self._ends_step:
            return
        if has_shares:
            self._wait_for_device()
        began, waited, coding = self._began
        if self._is_warm:
            self._latest = StepTiming(
                self._size,
                self._total,
                self._headroom.most_samples(self._largest) * self._batches if has_shares else 0,
                self._scaling,
                max(0.0, self._working_time() - began - self._scaling),
                self._stats.coding - coding,
                self._stats.waited - waited,
            )
        # The first step allocates, and may compile.
        self._is_warm = True
        self._reset()

    def _working_time(self) -> float:
        return time.perf_counter() - self._stats.waited - self._stats.coding - self._stats.saving

    def _wait_for_device(self, always: bool = False) -> None:
        if not (self._syncs or always) or self._device.type in ("cpu", "xla"):
            return
        if self._device.type == "mps":
            torch.mps.synchronize()
        else:
            # Not the whole device, which would wait for NCCL's stream too.
            torch.get_device_module(self._device).current_stream().synchronize()
