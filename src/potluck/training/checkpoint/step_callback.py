"""A callback that acts between two steps, where a checkpoint can be taken."""

from typing import Any

from potluck.data import randomness
from potluck.data.callback import Callback
from potluck.data.context import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.training.checkpoint.state_registry import StateRegistry
from potluck.training.step import StepEngine

OWN_COUNTERS = "The script's own counters start anew; run.step goes on."
_MOST_BATCHES_WAITED = 256


class StepCallback(Callback):
    """It acts in two stages. Loading a batch may draw random numbers, so the generators are captured before that.
    The action waits until the batch is there, since after an epoch's last step it belongs at the end of the epoch.
    """

    def __init__(self, context: LoaderContext, engine: StepEngine, states: StateRegistry) -> None:
        self._context = context
        self._engine = engine
        self._states = states
        self._batches_without_update = 0
        self._accumulates_by_hand = False
        self._random: dict[str, Any] | None = None

    def on_step_end(self, loop: LoaderPass) -> bool:
        """The loop's body has ended a step, update included. Return True to have `between_steps` called."""
        raise NotImplementedError

    def between_steps(self, loop: LoaderPass, random: dict[str, Any]) -> None:
        """The epoch goes on. `random` holds this rank's generators as they were at the end of the step."""
        raise NotImplementedError

    def on_batch_end(self, loop: LoaderPass) -> None:
        if not loop.has_trained or not self._engine.is_between_steps:
            return
        # A script that accumulates by hand counts its batches, and a resumed one would count from 0 again.
        is_pending = self._engine.stepped and self._states.is_update_pending
        self._batches_without_update = self._batches_without_update + 1 if is_pending else 0
        self._accumulates_by_hand |= is_pending
        if not 0 < self._batches_without_update <= _MOST_BATCHES_WAITED and self.on_step_end(loop):
            self._random = randomness.capture_rank(self._context.device)

    def on_batch_start(self, loop: LoaderPass) -> None:
        if self._random is not None:
            random, self._random = self._random, None
            self.between_steps(loop, random)

    def on_pass_end(self, loop: LoaderPass) -> None:
        self._random = None
