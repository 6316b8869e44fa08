"""A callback that acts between two steps, where a checkpoint can be taken."""

from typing import Any

from potluck.data import randomness
from potluck.data.callback import Callback
from potluck.data.loader import LoaderContext
from potluck.data.loader_pass import LoaderPass
from potluck.training.step import StepEngine


class StepCallback(Callback):
    """It acts in two stages. Loading a batch may draw random numbers, so the generators are captured before that.
    The action waits until the batch is there, since after an epoch's last step it belongs at the end of the epoch.
    """

    def __init__(self, context: LoaderContext, engine: StepEngine) -> None:
        self._context = context
        self._engine = engine
        self._random: dict[str, Any] | None = None

    def on_step_end(self, loop: LoaderPass) -> bool:
        """The loop's body has ended a step, update included. Return True to have `between_steps` called."""
        raise NotImplementedError

    def between_steps(self, loop: LoaderPass, random: dict[str, Any]) -> None:
        """The epoch goes on. `random` holds this rank's generators as they were at the end of the step."""
        raise NotImplementedError

    def on_batch_end(self, loop: LoaderPass) -> None:
        if loop.has_trained and self._engine.is_between_steps and self.on_step_end(loop):
            self._random = randomness.capture_rank(self._context.device)

    def on_batch_start(self, loop: LoaderPass) -> None:
        if self._random is not None:
            random, self._random = self._random, None
            self.between_steps(loop, random)

    def on_pass_end(self, loop: LoaderPass) -> None:
        self._random = None
