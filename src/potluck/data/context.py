"""What all of a run's loaders have in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from potluck.data import micro
from potluck.data.epoch_tracker import EpochTracker
from potluck.data.loader_pass import LoaderPass
from potluck.data.loop_tracker import LoopTracker
from potluck.data.members import Members
from potluck.data.shares import Proportions
from potluck.distributed.communicator import Communicator
from potluck.distributed.stop_signal import StopSignal
from potluck.utils.log import Notes


@dataclass(frozen=True)
class LoaderContext:
    comm: Communicator
    device: torch.device
    proportions: Proportions
    loop_tracker: LoopTracker
    epoch_tracker: EpochTracker
    notes: Notes
    #: Accumulation must know which batch is the last before the loop asks for another.
    marks_last: bool
    micro_batches: micro.MicroBatches
    #: Puts a batch on the device.
    batch_to_device: Callable[[Any, LoaderPass], Any]
    stop_signal: StopSignal
    #: Set in a pool whose members can change without a restart.
    members: Callable[[], Members] | None = None
