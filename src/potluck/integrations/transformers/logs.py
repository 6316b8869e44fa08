"""Trainer's log lines under local sync, which are written a few steps late so that no rank waits for them."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from potluck.integrations.runtime import IntegrationRuntime
from potluck.training.report.metric_logger import PendingMeans
from potluck.utils.compat import transformers_compat


class _Line(NamedTuple):
    #: The same step on all ranks, so that callbacks decide alike.
    due: int
    step: int
    epoch: float
    steps: int
    means: PendingMeans
    others: dict[str, Any]
    start_time: float


class LateLogs:
    def __init__(self, trainer: Any, runtime: IntegrationRuntime) -> None:
        self._trainer = trainer
        self._runtime = runtime
        self._lines: deque[_Line] = deque()

    def step_ended(self, loss: Tensor, norm: Any, start_time: float, learning_rate: float | None) -> None:
        """Takes over this step's line, unless the ranks are about to synchronise anyway."""
        trainer, reducer = self._trainer, self._runtime.reducer
        control, state = trainer.control, trainer.state
        synchronises = (
            control.should_evaluate
            or control.should_save
            or control.should_training_stop
            or not reducer.method.has_diverged
        )
        # Trainer's own way to average the loss would not outlive a lost machine.
        takes_over = not synchronises or self._runtime.comm.stats.tolerates_loss
        if control.should_log and takes_over and (steps := transformers_compat.steps_since_log(trainer)) > 0:
            numbers = {"loss": loss.item(), "flos": float(trainer.current_flos)}
            means = PendingMeans(self._runtime.comm, "Trainer's log", [(numbers, 1.0)])
            others = {} if norm is None else {"grad_norm": float(norm)}
            others["learning_rate"] = (
                transformers_compat.learning_rate(trainer) if learning_rate is None else learning_rate
            )
            due = state.global_step + reducer.method.lead
            self._lines.append(_Line(due, state.global_step, state.epoch, steps, means, others, start_time))
            loss.zero_()
            control.should_log, trainer.current_flos = False, 0
            transformers_compat.mark_logged(trainer)
        self.write(until=None if synchronises else state.global_step)

    def write(self, until: int | None = None) -> None:
        trainer, state = self._trainer, self._trainer.state
        while self._lines and (until is None or self._lines[0].due <= until):
            line = self._lines.popleft()
            (means,) = line.means.wait()
            transformers_compat.add_to_total_loss(trainer, means["loss"])
            state.total_flos += means["flos"] * self._runtime.comm.size
            now = state.global_step, state.epoch, trainer.control.should_log
            state.global_step, state.epoch = line.step, line.epoch
            try:
                trainer.log({"loss": means["loss"] / line.steps, **line.others}, line.start_time)
            finally:
                state.global_step, state.epoch, trainer.control.should_log = now
