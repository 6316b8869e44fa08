"""Where in Trainer's loop a pool's members change, and how a step that has lost one is run again."""

import contextlib
from collections.abc import Callable
from typing import Any

import accelerate.state
from torch import Tensor

from potluck.integrations.accelerate.loader import AccelerateLoader
from potluck.integrations.regrouper import LibraryRegrouper
from potluck.integrations.runtime import IntegrationRuntime
from potluck.training.pool.buffers import BufferCopies
from potluck.utils.compat import accelerate_compat

#: Gives a step's batches, and the count that Trainer passes with each.
_Draw = Callable[[], tuple[list[Any], Any]]


class TrainerMembers:
    def __init__(self, trainer: Any, runtime: IntegrationRuntime) -> None:
        self.regrouper = LibraryRegrouper(runtime)
        self.can_change = False
        #: Trainer's sum of this rank's losses since its last log line.
        self.unlogged_loss: Tensor | None = None
        self._trainer = trainer
        self._runtime = runtime
        self._buffers = BufferCopies()
        self._draw: _Draw = lambda: ([], None)
        #: Those of the step's batches so far.
        self._losses: list[Tensor] = []
        self.regrouper.on_change = self._show_the_ranks

    def train_on(self, loader: Any) -> None:
        is_resumable = not self._trainer.args.ignore_data_skip
        self.can_change = isinstance(loader, AccelerateLoader) and loader.can_open_again and is_resumable

    def begin_step(self, draw: _Draw) -> tuple[list[Any], Any]:
        runtime, comm = self._runtime, self._runtime.comm
        if self.regrouper.enter():
            runtime.batches_to_repeat = 0
        elif comm.stats.tolerates_loss and (comm.lost or runtime.stop_signal.restart_agreed):
            self._regroup(admits=True, batches_to_repeat=0)
        self._draw, self._losses = draw, []
        may_be_run_again = comm.stats.tolerates_loss and comm.size > 1 and runtime.reducer.method.global_gradients
        self._buffers.take(runtime.micro_batches.models if may_be_run_again else ())
        return draw()

    def run_batch(self, once: Callable[[Any, Any], Tensor], inputs: Any, count: Any) -> Tensor:
        """Gives what Trainer must add to its sum of losses."""
        with self.regrouper.in_a_step():
            loss = once(inputs, count)
            while self._trainer.accelerator.sync_gradients and self.regrouper.is_step_incomplete:
                loss = self._run_step_again(once) - sum(self._losses)
        self._losses.append(loss)
        return loss

    def _run_step_again(self, once: Callable[[Any, Any], Tensor]) -> Any:
        accelerator = self._trainer.accelerator
        self._runtime.ddp.forget_step()
        self._buffers.put_back()
        self._regroup(admits=False, batches_to_repeat=len(self._losses) + 1)
        batches, count = self._draw()
        losses = []
        for number, inputs in enumerate(batches, start=1):
            accelerator.sync_gradients = is_last = number == len(batches)
            with contextlib.nullcontext() if is_last else accelerator.no_sync(self._trainer.model):
                losses.append(once(inputs, count))
        return sum(losses)

    def _regroup(self, admits: bool, batches_to_repeat: int) -> None:
        """The log shows the ranks' mean of `unlogged_loss`, which must stay what it is."""
        comm, loss = self._runtime.comm, self.unlogged_loss
        sums = comm.all_gather_json("a change of members", 0.0 if loss is None else loss.item())
        mean = sum(sums) / comm.size
        newcomers = self.regrouper.regroup(admits)
        self._runtime.batches_to_repeat = batches_to_repeat
        if loss is not None:
            loss.fill_(mean * comm.size / (comm.size - newcomers))

    def _show_the_ranks(self) -> None:
        comm = self._runtime.comm
        accelerate_compat.set_ranks(accelerate.state.PartialState, comm.rank, comm.size)
