"""When replicas that took local steps must agree again: before evaluation, and when training stops."""

import contextlib
import sys

from potluck.data.epoch_tracker import Course
from potluck.data.loop_tracker import Pass, Watcher
from potluck.distributed import launcher_client
from potluck.distributed.communicator import LEAVING
from potluck.parallel.reducer import Replicas
from potluck.utils.errors import PotluckError


class Reunion(Watcher):
    def __init__(self, replicas: Replicas, course: Course) -> None:
        self._replicas = replicas
        self._course = course

    def pass_began(self, loop: Pass) -> None:
        self._replicas.agree("the start of a loader", thorough=False)

    def batch_wanted(self, loop: Pass) -> None:
        self._replicas.between_batches(loop)

    def pass_ended(self, loop: Pass) -> None:
        if not loop.has_trained:
            return
        is_last = self._course.epochs is None or self._course.epoch + 1 >= self._course.epochs
        if loop.is_finished:
            self._replicas.agree("the end of a loader", thorough=is_last)
        else:
            self._leave(thorough=is_last)

    def epoch_ended(self, was_last: bool) -> None:
        self._replicas.agree("the end of an epoch", thorough=was_last)

    def epochs_ended(self, finished: bool) -> None:
        if not finished:
            self._leave(thorough=True)

    def _leave(self, thorough: bool) -> None:
        """A `break` on all ranks looks the same from here as an exception on this one, which must not be hidden."""
        if not sys.is_finalizing() and getattr(sys, "last_value", None) is None:
            with contextlib.suppress(PotluckError, launcher_client.Regrouping):
                self._replicas.agree(LEAVING, thorough)
