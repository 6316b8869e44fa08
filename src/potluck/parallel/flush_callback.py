"""When replicas that took local steps must agree again: before evaluation, and when training stops."""

import contextlib

from potluck.data.callback import Callback
from potluck.data.epoch_tracker import EpochTracker
from potluck.data.loader_pass import LoaderPass
from potluck.distributed import launcher_client
from potluck.distributed.communicator import LEAVING
from potluck.parallel.reducer import GradientReducer
from potluck.utils.crash import has_crashed
from potluck.utils.errors import PotluckError


class FlushCallback(Callback):
    def __init__(self, reducer: GradientReducer, epoch_tracker: EpochTracker) -> None:
        self._reducer = reducer
        self._epoch_tracker = epoch_tracker

    def on_pass_start(self, loop: LoaderPass) -> None:
        self._reducer.flush("the start of a loader", complete=False)

    def on_batch_end(self, loop: LoaderPass) -> None:
        self._reducer.between_batches(loop)

    def on_pass_end(self, loop: LoaderPass) -> None:
        if not loop.has_trained:
            return
        is_last = self._epoch_tracker.epochs is None or self._epoch_tracker.epoch + 1 >= self._epoch_tracker.epochs
        if loop.is_finished:
            self._reducer.flush("the end of a loader", complete=is_last)
        else:
            self._leave(complete=is_last)

    def on_epoch_end(self, was_last: bool) -> None:
        self._reducer.flush("the end of an epoch", complete=was_last)

    def on_train_end(self, finished: bool) -> None:
        if not finished:
            self._leave(complete=True)

    def _leave(self, complete: bool) -> None:
        """A `break` on all ranks looks the same from here as an exception on this one, which must not be hidden."""
        if not has_crashed():
            with contextlib.suppress(PotluckError, launcher_client.RestartRequested):
                self._reducer.flush(LEAVING, complete)
