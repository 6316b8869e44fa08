"""How a step of Lightning's loop that has lost one of a pool's members is run again."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from potluck.data.loader import length_of
from potluck.integrations.lightning.loader import LightningLoader
from potluck.integrations.regrouper import LibraryRegrouper
from potluck.integrations.runtime import IntegrationRuntime
from potluck.utils.compat import lightning_compat


class LightningMembers:
    def __init__(self, strategy: Any, runtime: IntegrationRuntime) -> None:
        self.regrouper = LibraryRegrouper(runtime)
        #: A step is being run again, and this is not its last batch.
        self.repeats_an_earlier_batch = False
        self._strategy = strategy
        self._runtime = runtime
        #: For each of the step's batches so far, the other arguments of `training_step`.
        self._calls: list[tuple[Sequence[Any], Mapping[str, Any]]] = []

    def can_change(self) -> bool:
        """Lightning reads a loader of unknown length ahead, and only its own closure can be repeated."""
        module = self._strategy.lightning_module
        trainer, loader = module.trainer, module.trainer.train_dataloader
        return (
            isinstance(loader, LightningLoader)
            and min(length_of(loader) or 0, trainer.num_training_batches) > trainer.accumulate_grad_batches
            and module.automatic_optimization
            and "dataloader_iter" not in inspect.signature(module.training_step).parameters
            and not any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in trainer.optimizers)
        )

    def note_batch(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._calls = [*([] if self.regrouper.is_between_steps else self._calls), (args, kwargs)]
        self.regrouper.is_between_steps = False

    def complete_step(self, optimizer: Optimizer, loaders: Sequence[LightningLoader]) -> None:
        """After its last backward."""
        module = self._strategy.lightning_module
        while self.regrouper.is_step_incomplete:
            self.regrouper.set_the_pass_back()
            self.regrouper.is_between_steps = True
            # The first try's values have been logged.
            log, module.log = module.log, lambda *_, **__: None
            try:
                calls = self._calls
                for number, (args, kwargs) in enumerate(calls, start=1):
                    self.repeats_an_earlier_batch = number < len(calls)
                    batch = lightning_compat.moved_to_the_device(module, loaders[-1].next_again())
                    self._backward(self._strategy.training_step(batch, *args, **kwargs), optimizer)
            finally:
                module.log, self.repeats_an_earlier_batch = log, False

    def _backward(self, output: Any, optimizer: Optimizer) -> None:
        if (loss := output.get("loss") if isinstance(output, Mapping) else output) is not None:
            self._strategy.backward(loss / self._strategy.lightning_module.trainer.accumulate_grad_batches, optimizer)
