"""Decides when a run saves: between steps, as the next batch is asked for, and between epochs."""

import os
from typing import Any

from potluck.data import randomness
from potluck.data.loader import Table
from potluck.data.loop_tracker import Pass, Watcher
from potluck.distributed import launcher_client
from potluck.distributed.stop_signal import Halt, Stopped
from potluck.training.checkpoint.checkpointer import Archive, NotSavedError
from potluck.training.step import Stepper
from potluck.utils.errors import say

_LABEL = "a checkpoint"


class Keeper(Watcher):
    def __init__(
        self,
        archive: Archive,
        table: Table,
        stepper: Stepper,
        halt: Halt,
        folder: str,
        every: int | None,
        is_guest: bool,
    ) -> None:
        """On a pool's guest, Ctrl-C only takes that machine out."""
        self._archive = archive
        self._table = table
        self._stepper = stepper
        self._halt = halt
        self._folder = os.path.abspath(folder)
        self._every = every
        self._random: dict[str, Any] | None = None
        archive.require_writable(self._folder)
        if path := archive.load(self._folder, "potluck.Run()'s checkpoint", at_start=True):
            table.notes.once(f"resuming from {path}: step {stepper.step}, epoch {table.course.epoch}.")
        self._saved_step = stepper.step
        if not is_guest and not halt.listen(self._is_training, alone=table.group.size == 1):
            table.notes.once("Ctrl-C will not save: only a Run that is made on the main thread can hear it.")

    def batch_wanted(self, loop: Pass) -> None:
        if loop.has_trained and self._stepper.is_between_steps and self._is_due():
            # Now, since loading may draw from them. The save waits until it is known that the epoch goes on.
            self._random = randomness.capture_rank(self._table.device)

    def batch_loaded(self, loop: Pass) -> None:
        if self._random is not None:
            self._save()

    def pass_ended(self, loop: Pass) -> None:
        self._random = None
        if self._table.course.epochs is None and loop.is_finished and loop.has_trained and not self._table.cursor.open:
            self.epoch_ended(was_last=False)

    def epoch_ended(self, was_last: bool) -> None:
        self._halt.agreed = max(self._table.group.meet_json("the end of an epoch", self._halt.asked))
        if was_last or self._every is None or self._is_due():
            self._save()

    def _is_training(self) -> bool:
        return self._table.course.epochs is not None or any(loop.has_trained for loop in self._table.cursor.open)

    def _is_due(self) -> bool:
        every = self._every
        return bool(self._halt.agreed) or (
            every is not None and self._stepper.step // every != self._saved_step // every
        )

    def _save(self) -> None:
        random, self._random, self._saved_step = self._random, None, self._stepper.step
        try:
            path = self._archive.save(self._folder, _LABEL, random)
        except NotSavedError as error:
            if self._halt.agreed:
                raise
            # Stopping would lose the steps since the last checkpoint, and space may come free.
            if self._table.group.rank == 0:
                say(f"{error} Training goes on, and will try again at the next checkpoint.")
            return
        if self._halt.agreed:
            message = f"stopped on request, and saved step {self._stepper.step} as {path}. Run it again to resume."
            if not launcher_client.is_held():
                self._table.notes.once(message)
            number, self._halt.asked, self._halt.agreed = self._halt.agreed, 0, 0
            raise Stopped(number, message)
