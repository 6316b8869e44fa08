"""Decides when a run saves: between steps, as the next batch is asked for, and between epochs."""

import os
from typing import Any

from potluck.data import randomness
from potluck.data.loader import LoaderContext
from potluck.data.loop_tracker import Callback, LoaderPass
from potluck.distributed import launcher_client
from potluck.distributed.stop_signal import Stopped, StopSignal
from potluck.training.checkpoint.checkpointer import Checkpointer, NotSavedError
from potluck.training.step import StepEngine
from potluck.utils.errors import say

_LABEL = "a checkpoint"


class CheckpointCallback(Callback):
    def __init__(
        self,
        checkpointer: Checkpointer,
        context: LoaderContext,
        engine: StepEngine,
        stop_signal: StopSignal,
        folder: str,
        every: int | None,
        is_joiner: bool,
    ) -> None:
        """On a pool's guest, Ctrl-C only takes that machine out."""
        self._checkpointer = checkpointer
        self._context = context
        self._engine = engine
        self._stop_signal = stop_signal
        self._folder = os.path.abspath(folder)
        self._every = every
        self._random: dict[str, Any] | None = None
        checkpointer.require_writable(self._folder)
        if path := checkpointer.load(self._folder, "potluck.Run()'s checkpoint", at_start=True):
            context.notes.once(f"resuming from {path}: step {engine.step}, epoch {context.epoch_tracker.epoch}.")
        self._saved_step = engine.step
        if not is_joiner and not stop_signal.listen(self._is_training, alone=context.comm.size == 1):
            context.notes.once("Ctrl-C will not save: only a Run that is made on the main thread can hear it.")

    def on_batch_end(self, loop: LoaderPass) -> None:
        if loop.has_trained and self._engine.is_between_steps and self._is_due():
            # Now, since loading may draw from them. The save waits until it is known that the epoch goes on.
            self._random = randomness.capture_rank(self._context.device)

    def on_batch_start(self, loop: LoaderPass) -> None:
        if self._random is not None:
            self._save()

    def on_pass_end(self, loop: LoaderPass) -> None:
        self._random = None
        if (
            self._context.epoch_tracker.epochs is None
            and loop.is_finished
            and loop.has_trained
            and not self._context.loop_tracker.open
        ):
            self.on_epoch_end(was_last=False)

    def on_epoch_end(self, was_last: bool) -> None:
        self._stop_signal.agreed = max(
            self._context.comm.all_gather_json("the end of an epoch", self._stop_signal.asked)
        )
        if was_last or self._every is None or self._is_due():
            self._save()

    def _is_training(self) -> bool:
        return self._context.epoch_tracker.epochs is not None or any(
            loop.has_trained for loop in self._context.loop_tracker.open
        )

    def _is_due(self) -> bool:
        every = self._every
        return bool(self._stop_signal.agreed) or (
            every is not None and self._engine.step // every != self._saved_step // every
        )

    def _save(self) -> None:
        random, self._random, self._saved_step = self._random, None, self._engine.step
        try:
            path = self._checkpointer.save(self._folder, _LABEL, random)
        except NotSavedError as error:
            if self._stop_signal.agreed:
                raise
            # Stopping would lose the steps since the last checkpoint, and space may come free.
            if self._context.comm.rank == 0:
                say(f"{error} Training goes on, and will try again at the next checkpoint.")
            return
        if self._stop_signal.agreed:
            message = f"stopped on request, and saved step {self._engine.step} as {path}. Run it again to resume."
            if not launcher_client.is_connected():
                self._context.notes.once(message)
            number, self._stop_signal.asked, self._stop_signal.agreed = self._stop_signal.agreed, 0, 0
            raise Stopped(number, message)
