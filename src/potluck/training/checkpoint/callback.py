"""Decides when a run saves: between steps, as the next batch is asked for, and between epochs."""

import os
from typing import Any

from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.distributed.stop_signal import StopSignal
from potluck.training.checkpoint import folder_lock
from potluck.training.checkpoint.checkpointer import Checkpointer, NotSavedError
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.checkpoint.step_callback import OWN_COUNTERS, StepCallback
from potluck.training.step import StepEngine
from potluck.utils.log import say

_LABEL = "a checkpoint"


class CheckpointCallback(StepCallback):
    def __init__(
        self,
        checkpointer: Checkpointer,
        context: LoaderContext,
        engine: StepEngine,
        states: StateRegistry,
        stop_signal: StopSignal,
        folder: str,
        every: int | None,
        is_joiner: bool,
    ) -> None:
        """On a joiner, Ctrl-C only takes that machine out of the pool."""
        super().__init__(context, engine, states)
        self._checkpointer = checkpointer
        self._stop_signal = stop_signal
        self._folder = os.path.abspath(folder)
        self._every = every
        if not context.comm.is_loading:
            self._resume()
        self._saved_step = engine.step
        if not is_joiner and not stop_signal.listen(self._is_training, lambda: context.comm.size == 1):
            context.notes.once("Ctrl-C will not save: only a Run that is made on the main thread can hear it.")

    def _resume(self) -> None:
        self._checkpointer.require_writable(self._folder)
        if path := self._checkpointer.load(self._folder, "potluck.Run()'s checkpoint", at_start=True):
            where = f"step {self._engine.step}, epoch {self._context.epoch_tracker.epoch}"
            self._context.notes.once(f"resuming from {path}: {where}. {OWN_COUNTERS}")

    def shared_state(self) -> int:
        return self._saved_step

    def on_regroup(self, state: int) -> None:
        self._saved_step = state

    def on_pass_start(self, loop: LoaderPass) -> None:
        """Only while it trains, since a notebook's run lives on after its cell."""
        comm = self._context.comm
        if comm.rank == 0 and not comm.is_loading and self._context.epoch_tracker.epochs is not None:
            folder_lock.acquire(self._folder)

    def on_train_end(self, finished: bool) -> None:
        folder_lock.release(self._folder)

    def on_step_end(self, loop: LoaderPass) -> bool:
        return self._is_due()

    def between_steps(self, loop: LoaderPass, random: dict[str, Any]) -> None:
        self._save(random)

    def on_pass_end(self, loop: LoaderPass) -> None:
        super().on_pass_end(loop)
        # In a script without `run.epochs`, each outermost training loop counts as an epoch.
        is_outermost = self._context.epoch_tracker.epochs is None and not self._context.loop_tracker.open
        if is_outermost and loop.is_finished and loop.has_trained:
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

    def _save(self, random: dict[str, Any] | None = None) -> None:
        if self._context.comm.is_loading:
            return
        self._saved_step = self._engine.step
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
            self._stop_signal.stop(message, self._context.notes)
